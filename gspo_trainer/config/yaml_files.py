"""Reads and writes configs as YAML."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError
from yaml.reader import ReaderError

from gspo_trainer.config.schema import Config
from gspo_trainer.config.secrets import masked, with_references_as_text
from gspo_trainer.config.validation import escaped, explain, parse_config
from gspo_trainer.config.yaml_checks import check_yaml
from gspo_trainer.errors import UserError


def to_yaml(config: Config) -> str:
    """Write a config as YAML text that `from_yaml` reads back unchanged, but with references in place of any keys."""
    return OmegaConf.to_yaml(OmegaConf.create(masked(escaped(asdict(config)))))


def load_yaml(path: Path) -> dict[Any, Any] | list[Any]:
    """Read the mapping or list in a file, and leave its interpolations as they are."""
    try:
        if not is_saved_by_a_run(path):  # whatever a run was started with, its own copy must open
            check_yaml(path)
        with path.open("rb") as file:  # YAML's reader knows UTF-8 and UTF-16
            values = OmegaConf.to_container(OmegaConf.load(file))
    except ReaderError:
        raise UserError(f"{path} is not UTF-8 text, or holds control characters. Save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot read {path}: {explain(error)}") from None
    except (OSError, YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        if "double-quoted scalar" in reason and "escape" in reason:
            reason += ". For a backslash, put the text in single quotes, or double the backslash."
        if "mapping values are not allowed" in reason:
            reason += (
                ". On that line or the one before, a value with ': ' lacks its quotes, the indentation is off, "
                "or a key's colon has no plain space after it. Pasted text may hold no-break spaces."
            )
        raise UserError(f"Cannot read {path}: {reason}") from None
    return cast(dict[Any, Any] | list[Any], values)


def is_saved_by_a_run(path: Path) -> bool:
    """Whether this is the config of a run or of a checkpoint, and not a file that the user wrote."""
    return path.name == "config.yaml" and any(path.with_name(marker).exists() for marker in ("run.json", "state.json"))


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a file that must hold keys with values."""
    values = load_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys with values, as in 'steps: 100', and not a list.")
    return values


def from_yaml(path: Path) -> Config:
    """Read and check a config that `to_yaml` wrote. References to keys stay as they are, so none need be set."""
    values = OmegaConf.to_container(OmegaConf.create(with_references_as_text(read_yaml(path))), resolve=True)
    return parse_config(cast(dict[str, Any], values))
