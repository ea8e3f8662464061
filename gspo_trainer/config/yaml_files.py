"""Reads and writes configs as YAML."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import escaped, parse_config
from gspo_trainer.errors import UserError


def to_yaml(config: Config) -> str:
    """Write a config as YAML text that `from_yaml` reads back unchanged."""
    return OmegaConf.to_yaml(OmegaConf.create(escaped(asdict(config))))


def load_yaml(path: Path) -> dict[Any, Any] | list[Any]:
    """Read the mapping or list in a file, and leave its interpolations as they are."""
    try:
        values = OmegaConf.to_container(OmegaConf.load(path))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, YAMLError, OmegaConfBaseException) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot read {path}: {reason}") from None
    return cast(dict[Any, Any] | list[Any], values)


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a file that must hold keys with values."""
    values = load_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys with values, as in 'steps: 100', and not a list.")
    return values


def from_yaml(path: Path) -> Config:
    """Read and check a config that `to_yaml` wrote."""
    values = OmegaConf.to_container(OmegaConf.create(read_yaml(path)), resolve=True)
    return parse_config(cast(dict[str, Any], values))
