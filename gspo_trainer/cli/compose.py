"""From a command line to checked configs, one for each job, through Hydra."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.cli.files import CONFIGS, Layer, anchor_paths
from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import KEYS, OPEN_KEYS, SECTIONS, check_key, check_keys, explain, parse_config
from gspo_trainer.errors import UserError

PRIMARY = "_gspo_job"


def compose(stack: Sequence[Layer], overrides: Sequence[str], flags: Sequence[str]) -> list[Config]:
    """Every job is checked before the first one starts. Flags such as `--cfg job` print, and give no job."""
    sweep = any(flag in ("-m", "--multirun") for flag in flags)
    overrides = [_override(text, sweep) for text in overrides]
    _register(stack, replace_rewards=any(text.startswith("++rewards=") for text in overrides))
    jobs: list[Layer] = []

    @hydra.main(config_path=str(CONFIGS), config_name=PRIMARY, version_base="1.3")
    def collect(composed: DictConfig) -> None:
        values = cast(Layer, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        anchor_paths(values, [Path()])
        jobs.append(values)

    with tempfile.TemporaryDirectory() as scratch, _command_line([*flags, *overrides, f"hydra.sweep.dir='{scratch}'"]):
        try:
            collect()
        except (HydraException, OmegaConfBaseException) as error:
            raise _explained(error) from None
    return [parse_config(values) for values in jobs]


def _register(stack: Sequence[Layer], replace_rewards: bool) -> None:
    """Under reserved names: found by its own name, a user's file could lose to a packaged one."""
    store = ConfigStore.instance()
    store.store("schema", Config)
    names = [f"_gspo_layer_{index}" for index in range(len(stack))]
    for name, layer in reversed(list(zip(names, stack, strict=True))):
        # Mappings merge, but one reward's arguments must not reach another.
        kept = {key: value for key, value in layer.items() if key != "rewards" or not replace_rewards}
        replace_rewards |= "rewards" in layer
        try:
            store.store(name, kept)
        except OmegaConfBaseException as error:
            raise explain(error) from None
    store.store(PRIMARY, {"defaults": ["base", *names, "_self_"]})


def _override(text: str, sweep: bool) -> str:
    """Checks the key, and quotes text that Hydra's grammar would reject, split at commas or turn into a number."""
    target, _, value = text.partition("=")
    key = target.lstrip("+~")
    if key.startswith("hydra") or target.startswith("~"):
        return text
    check_key(key)
    if key in SECTIONS and not value.startswith("{"):
        check_keys({key: value})
    if key in KEYS and KEYS[key].type == list[str] and not value.startswith("["):
        raise UserError(f"{key} takes a list, as in '{key}=[{value}]'.")
    target = f"++{key}" if key.startswith(OPEN_KEYS) else key
    is_text = key in KEYS and KEYS[key].type in (str, str | None) and value != "null"
    try:
        parsed = OverridesParser.create().parse_override(f"{target}={value}")
        if isinstance(parsed._value, QuotedString) or not is_text or (sweep and parsed.is_sweep_override()):
            return f"{target}={value}"
    except HydraException:
        if not is_text and value.startswith(("[", "{")):
            raise UserError(
                f"Cannot read {text}. Inside brackets, put text with special characters in quotes."
            ) from None
    return f"{target}={QuotedString(value, Quote.single).with_quotes()}"


def _explained(error: BaseException) -> UserError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OmegaConfBaseException):
            return explain(cause)
        cause = cause.__cause__ or cause.__context__
    if "Ambiguous value" in str(error):
        return UserError(f"{str(error).splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b].")
    return UserError(str(error))


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and hands errors over only when it is asked for full ones."""
    before: Any = sys.argv, os.environ.get("HYDRA_FULL_ERROR", "0")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [sys.argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = before
