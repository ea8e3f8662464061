"""Checks the `key=value` words of a command line, and writes them as Hydra needs them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode

from gspo_trainer.cli.loader import Loader
from gspo_trainer.config.rewards import BUILTIN_REWARDS
from gspo_trainer.config.schema import CODE_KEYS, REPLACED_BY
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
)
from gspo_trainer.errors import UserError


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
