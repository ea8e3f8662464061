"""Turns files, settings and overrides into checked configs, one for each job, through Hydra."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.cli.files import BASE, Layer, anchor_paths, config_folders
from gspo_trainer.cli.loader import Loader, explain_hydra_error, hydra_name
from gspo_trainer.config.rewards import BUILTIN_REWARDS
from gspo_trainer.config.schema import CODE_KEYS, REPLACED_BY, Config
from gspo_trainer.config.secrets import register_secrets
from gspo_trainer.config.tasks import check_task_key
from gspo_trainer.config.validation import (
    KEYS,
    OPEN_KEYS,
    PATH_LISTS,
    SECTIONS,
    TOP_LEVEL_KEYS,
    check_key,
    check_keys,
    escaped,
    parse_config,
    writable_schema,
)
from gspo_trainer.errors import UserError

# Reserved names, which no user's file shares.
PRIMARY = "_gspo_job"
SCHEMA = "_gspo_schema"

Choices = dict[str, str]  # the option of each config group


class Job(NamedTuple):
    """A checked config, and the options of config groups that its job of a sweep was given."""

    config: Config
    choices: str


def compose(
    stack: Sequence[Path | Layer], overrides: Sequence[str], flags: Sequence[str], folders: Sequence[Path] = ()
) -> list[Config]:
    """The configs alone, of `compose_jobs`."""
    return [job.config for job in compose_jobs(stack, overrides, flags, folders)]


def compose_jobs(
    stack: Sequence[Path | Layer], overrides: Sequence[str], flags: Sequence[str], folders: Sequence[Path] = ()
) -> list[Job]:
    """Return every job. Flags that print, such as `--cfg=job`, give no job.

    `stack` holds files and mappings of settings, and the later one wins. Config groups are looked up beside
    those files, then in `folders`, and then among the bundled ones.
    """
    options = _parse_flags(flags)
    version.setbase("1.3")
    loader = Loader([*_folders_of(stack), *folders])
    hydra = Hydra("gspo-train", loader)
    jobs = []
    try:
        _store_primary(stack)
        arguments = hydra_overrides(overrides, loader, PRIMARY, options.multirun)
        if options.cfg:
            hydra.show_cfg(PRIMARY, arguments, options.cfg, options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, PRIMARY, arguments)
        else:
            jobs = _collect_jobs(hydra, arguments, options.multirun)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise explain_hydra_error(error, loader) from None
    return [Job(parse_config(settings), _swept(choices, [each for _, each in jobs])) for settings, choices in jobs]


def _swept(own: Choices, of_all_jobs: Sequence[Choices]) -> str:
    swept = [group for group, option in own.items() if any(other.get(group) != option for other in of_all_jobs)]
    return " ".join(f"{group}={own[group]}" for group in swept)


def _parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    options = get_args_parser().parse_args(flags)
    if options.resolve and not options.cfg:
        raise UserError("--resolve needs --cfg, as in --cfg job --resolve.")
    if sum(map(bool, [options.multirun, options.cfg, options.info])) > 1:
        raise UserError("Give only one of --multirun, --cfg and --info.")
    return options


def _folders_of(stack: Sequence[Path | Layer]) -> list[Path]:
    folders = []
    for layer in reversed(stack):
        if isinstance(layer, Path):
            folders += config_folders(layer)
    return folders


def _store_primary(stack: Sequence[Path | Layer]) -> None:
    """Hydra's primary config only lists the schema, the base and the stack, so a user's file need not name them."""
    store = ConfigStore.instance()
    store.store(SCHEMA, writable_schema())
    defaults = [SCHEMA, hydra_name(BASE)]
    for index, layer in enumerate(stack):
        if isinstance(layer, Path):
            name = hydra_name(layer)
        else:
            name = f"_gspo_settings_{index}"
            store.store(name, layer)
        defaults.append(name)
    store.store(PRIMARY, {"defaults": [*defaults, "_self_"]})


def _collect_jobs(hydra: Hydra, arguments: list[str], sweep: bool) -> list[tuple[Layer, Choices]]:
    """Hydra runs a function that only notes each job's settings, so all are checked before the first one starts."""
    jobs = []

    def collect(composed: DictConfig) -> None:
        settings = cast(Layer, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        register_secrets(settings, cast(Layer, OmegaConf.to_container(composed)))
        anchor_paths(settings, [Path()], resolved=True)
        jobs.append((settings, dict(HydraConfig.get().runtime.choices)))

    if not sweep:
        try:
            hydra.run(PRIMARY, collect, arguments)
            return jobs
        except (HydraException, AssertionError):
            # `hydra.mode` asks for a sweep too. Looking at it first would compose every config twice.
            if hydra.get_mode(PRIMARY, arguments) != RunMode.MULTIRUN:
                raise
    with tempfile.TemporaryDirectory() as scratch:
        hydra.multirun(PRIMARY, collect, [*arguments, "hydra.mode=MULTIRUN", f"hydra.sweep.dir='{scratch}'"])
    return jobs


# MERGED: Checks the `key=value` words of a command line, and writes them as Hydra needs them.
def hydra_overrides(words: Sequence[str], loader: Loader, config_name: str, sweep: bool) -> list[str]:
    """Return the overrides in Hydra's grammar, and tell the loader which keys they replace."""
    words = [_with_algorithm_added(word, loader, config_name) for word in words]
    choices = _group_choices(words, loader, config_name)
    overrides = []
    for word in words:
        if word in choices:
            overrides.append(word)
            continue
        overrides.append(_key_override(word, sweep))
        key, value = _split(word)
        if not value.startswith("{"):  # Hydra never takes a mapping for an option
            loader.repository.plain_keys.add(key)
        if key == "rewards" and not word.startswith("~"):
            loader.rewards_overridden = True
    keys = [_split(word)[0] for word in words]
    return [f"{other}=null" for key, other in REPLACED_BY.items() if key in keys and other not in keys] + overrides


def _with_algorithm_added(word: str, loader: Loader, config_name: str) -> str:
    """The bundled `algorithm` group needs no plus sign, whether or not the user's file lists it."""
    if not word.startswith("algorithm="):
        return word
    listed = loader.compute_defaults_list(config_name, [], RunMode.MULTIRUN).overrides.known_choices
    return word if "algorithm" in listed else f"+{word}"


def _split(word: str) -> tuple[str, str]:
    """Return an override's key, without a leading `+` or `~`, and its value."""
    target, _, value = word.partition("=")
    return target.lstrip("+~"), value


def _group_choices(words: Sequence[str], loader: Loader, config_name: str) -> list[str]:
    """Return the overrides that choose, add or remove an option of a config group. The others set keys."""
    choices = []
    ambiguous = []  # `rewards=math` and `~lora` also have a meaning without a group
    for word in words:
        key, value = _split(word)
        group = key.partition("@")[0]
        if not group or value.startswith("{") or not loader.repository.group_exists(group):
            continue
        if key in KEYS or (key in SECTIONS and word.startswith("~")):
            ambiguous.append(word)
        else:
            choices.append(word)
    if not ambiguous:
        return choices
    listed = loader.compute_defaults_list(config_name, choices, RunMode.MULTIRUN).overrides.known_choices
    for word in ambiguous:
        key, value = _split(word)
        is_added = word.startswith(f"+{key}")
        if (key in listed or is_added) and _names_options(key, value, loader.get_group_options(key)):
            choices.append(word)
    return choices


def _names_options(key: str, value: str, options: Sequence[str]) -> bool:
    """A word that can be no reward counts as an option of `rewards`, so that the error lists the options."""
    for name in re.findall(r"[^\[\], '\"]+", value):
        may_be_value = key != "rewards" or name in BUILTIN_REWARDS or ":" in name
        if may_be_value and name not in options:
            return False
    return True


def _key_override(word: str, sweep: bool) -> str:
    """Check an override that sets a key, and return it in Hydra's grammar."""
    key, value = _split(word)
    if key.startswith("hydra") or word.startswith("~"):
        return word
    if word.startswith("+") and "." not in key and key not in TOP_LEVEL_KEYS:
        _check_key_or_group(key)
    check_key(key)
    stands_for = (key.startswith("tasks.") and check_task_key(key)) or key
    if stands_for in SECTIONS and not value.startswith("{"):
        check_keys({stands_for: value})
    if key in KEYS and KEYS[key].type == list[str] and not value.startswith("["):
        raise UserError(f"{key} takes a list, as in '{key}=[{value}]'.")
    if key == "rollout.stop":
        value = value.replace("\\n", "\n")  # a shell has no handy way to type a newline
    if _is_path_with_braces(stands_for, value):
        value = QuotedString(escaped(value), Quote.single).with_quotes()
    elif _needs_quotes(f"{stands_for}={value}", sweep):
        value = QuotedString(value, Quote.single).with_quotes()
    if key.startswith((*OPEN_KEYS, "tasks")):
        return f"++{key}={value}"
    return f"{key}={value}"


def _check_key_or_group(key: str) -> None:
    try:
        check_key(key)
    except UserError as error:
        raise UserError(f"{error} A config group is a folder beside your file, or in --config-dir.") from None


def _is_path_with_braces(key: str, value: str) -> bool:
    """A `${` in the name of a file or folder that exists is no interpolation."""
    if key not in (*PATH_LISTS, "model.name", "model.adapter", "output_dir", "score.output", *CODE_KEYS):
        return False
    path = Path(value)
    return any("${" in each.name and os.path.exists(each) for each in (path, *path.parents))


def _needs_quotes(word: str, sweep: bool) -> bool:
    """Without quotes, Hydra's grammar would reject some text, split it at commas or turn it into a number."""
    key, value = _split(word)
    is_text = key in KEYS and KEYS[key].type in (str, str | None) and value != "null"
    if key in PATH_LISTS:
        is_list = value.startswith("[") and value.endswith("]") and not os.path.exists(value)
        is_text = value != "null" and not is_list
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        if not is_text and value.startswith(("[", "{")):
            raise UserError(
                f"Cannot read {word}. Inside brackets, put text with special characters in quotes."
            ) from None
        return True
    if isinstance(parsed._value, QuotedString):
        return False
    if sweep and parsed.is_sweep_override():
        return False
    return is_text
