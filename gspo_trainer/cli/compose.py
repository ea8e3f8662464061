"""Turns files, settings and overrides into checked configs, one for each job, through Hydra."""

import argparse
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.cli.files import BASE, Layer, Stack, anchor_paths, config_folders, no_such_config
from gspo_trainer.cli.loader import FILE_NAME, FolderSource, Loader, file_of, hydra_name, named_file
from gspo_trainer.config.rewards import BUILTIN_REWARDS
from gspo_trainer.config.schema import CODE_KEYS, REPLACED_BY, Config
from gspo_trainer.config.secrets import register_secrets
from gspo_trainer.config.tasks import check_task_key
from gspo_trainer.config.validation import (
    KEYS,
    OPEN_KEYS,
    PATH_LISTS,
    SECTIONS,
    check_every_key,
    check_key,
    check_keys,
    escaped,
    explain,
    parse_config,
    require_one_of_each_pair,
    writable_schema,
)
from gspo_trainer.errors import UserError, suggestion

# Reserved names, which no user's file shares.
PRIMARY = "_gspo_job"
SCHEMA = "_gspo_schema"
INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
PLACE = re.compile(r"In '?(.+?)'?: ")  # how Hydra starts a message about one config

Choices = dict[str, str]  # the option of each config group


class Job(NamedTuple):
    """A checked config, and the options of config groups that its job of a sweep was given."""

    config: Config
    choices: str


def hydra_flags() -> argparse.ArgumentParser:
    """The parser of the flags that say what Hydra is to do."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep, as in -m optim.lr=1e-6,3e-6")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    parser.add_argument("--package", "-p", metavar="SECTION", help="with --cfg, print only this section")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=INFO_TOPICS, help="print how Hydra composed it")
    return parser


def compose(stack: Stack, overrides: Sequence[str], flags: Sequence[str], folders: Sequence[Path] = ()) -> list[Config]:
    """The configs alone, of `compose_jobs`."""
    return [job.config for job in compose_jobs(stack, overrides, hydra_flags().parse_args(flags), folders)]


def compose_jobs(stack: Stack, words: Sequence[str], flags: argparse.Namespace, folders: Sequence[Path]) -> list[Job]:
    """Return every job, with the `key=value` words applied. Flags that print, such as `--cfg=job`, give no job.

    `stack` holds files and mappings of settings, and the later one wins. Config groups are looked up beside
    those files, then in `folders`, and then among the bundled ones.
    """
    if flags.resolve and not flags.cfg:
        raise UserError("--resolve needs --cfg, as in --cfg job --resolve.")
    if sum(map(bool, [flags.multirun, flags.cfg, flags.info])) > 1:
        raise UserError("Give only one of --multirun, --cfg and --info.")
    version.setbase("1.3")
    beside = [folder for layer in reversed(stack) if isinstance(layer, Path) for folder in config_folders(layer)]
    loader = Loader([*beside, *folders])
    composed = []
    try:
        _store_primary(stack)
        overrides = _hydra_overrides(words, loader, flags.multirun)
        if flags.cfg:
            loader.hydra.show_cfg(PRIMARY, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            loader.hydra.show_info(flags.info, PRIMARY, overrides)
        else:
            composed = _collect_jobs(loader, overrides, flags.multirun)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise _explained(error, loader) from None
    jobs = []
    for settings, own in composed:
        swept = [group for group in own if any(other.get(group) != own[group] for _, other in composed)]
        jobs.append(Job(parse_config(settings), " ".join(f"{group}={own[group]}" for group in swept)))
    return jobs


def _store_primary(stack: Stack) -> None:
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


def _collect_jobs(loader: Loader, overrides: list[str], sweep: bool) -> list[tuple[Layer, Choices]]:
    """Hydra runs a function that only notes each job's settings, so all are checked before the first one starts."""
    jobs = []

    def collect(composed: DictConfig) -> None:
        settings = cast(Layer, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        register_secrets(settings, cast(Layer, OmegaConf.to_container(composed)))
        anchor_paths(settings, [Path()], resolved=True)
        jobs.append((settings, dict(HydraConfig.get().runtime.choices)))

    if not sweep:
        try:
            loader.hydra.run(PRIMARY, collect, overrides)
            return jobs
        except (HydraException, AssertionError):
            # `hydra.mode` asks for a sweep too. Looking at it first would compose every config twice.
            if loader.hydra.get_mode(PRIMARY, overrides) != RunMode.MULTIRUN:
                raise
    with tempfile.TemporaryDirectory() as scratch:
        loader.hydra.multirun(PRIMARY, collect, [*overrides, "hydra.mode=MULTIRUN", f"hydra.sweep.dir='{scratch}'"])
    return jobs


def _hydra_overrides(words: Sequence[str], loader: Loader, sweep: bool) -> list[str]:
    """Return the overrides in Hydra's grammar, and tell the loader which keys they replace."""
    # The bundled `algorithm` group needs no plus sign, whether or not the user's file lists it.
    if any(word.startswith("algorithm=") for word in words) and "algorithm" not in _listed_groups(loader, []):
        words = [f"+{word}" if word.startswith("algorithm=") else word for word in words]
    choices = _group_choices(words, loader)
    plain = [word for word in words if word not in choices and not word.startswith(("~", "hydra"))]
    if len(plain) > 1:
        check_every_key([key for word in plain if "." in (key := _split(word)[0]) or not word.startswith("+")])
    require_one_of_each_pair({key: value != "null" for key, value in map(_split, plain)})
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


def _split(word: str) -> tuple[str, str]:
    """Return an override's key, without a leading `+` or `~`, and its value."""
    target, _, value = word.partition("=")
    return target.lstrip("+~"), value


def _listed_groups(loader: Loader, choices: list[str]) -> set[str]:
    """The config groups in the defaults lists, once these options are chosen."""
    return set(loader.compute_defaults_list(PRIMARY, choices, RunMode.MULTIRUN).overrides.known_choices)


def _group_choices(words: Sequence[str], loader: Loader) -> list[str]:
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
    listed = _listed_groups(loader, choices)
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
    try:
        check_key(key)
    except UserError as error:
        if word.startswith("+") and "." not in key:
            raise UserError(f"{error} A config group is a folder beside your file, or in --config-dir.") from None
        raise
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
    if isinstance(parsed._value, QuotedString) or (sweep and parsed.is_sweep_override()):
        return False
    return is_text


def _explained(error: Exception, loader: Loader) -> UserError:
    """An error that Hydra raised while composing, as one line that names the file and the cause."""
    place = PLACE.match(str(error))
    reason = _reason(error, str(error)[place.end() if place else 0 :], loader)
    path = file_of(place[1], loader.repository) if place else None
    return UserError(f"{path}: {reason}" if path else reason)


def _reason(error: Exception, message: str, loader: Loader) -> str:
    if isinstance(error, MissingConfigException):
        return _missing(error, loader)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OmegaConfBaseException):
            return str(explain(cause))
        cause = cause.__cause__ or cause.__context__
    if "Ambiguous value" in message:
        return f"{message.splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b]."
    if "hydra.searchpath is only supported" in message:
        return "hydra.searchpath cannot be set in a file. Give the folder with --config-dir."
    for name in FILE_NAME.finditer(message):
        if (path := named_file(name[0])) and path.is_file():
            message = message.replace(name[0], str(path))
    return " ".join(message.split())


def _missing(error: MissingConfigException, loader: Loader) -> str:
    name = str(error.missing_cfg_file)
    group, _, option = name.rpartition("/")
    options = error.options
    if group and not options:
        options = loader.get_group_options(group)
    if options:
        hint = suggestion(option, options)
        return f"The config group '{group}' has no option '{option}'.{hint} Its options are {', '.join(options)}."
    if error.options is None:
        return no_such_config(name)
    folders = [source.path for source in loader.get_sources() if isinstance(source, FolderSource)]
    return f"There is no config group '{group}': {name}.yaml is not in {' or '.join(folders)}."
