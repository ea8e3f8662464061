"""A config as a YAML file, and back."""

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
    return OmegaConf.to_yaml(OmegaConf.create(escaped(asdict(config))))


def read_yaml(path: Path) -> dict[Any, Any]:
    """The file's settings, with interpolations left as they are."""
    try:
        values = OmegaConf.to_container(OmegaConf.load(path))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys with values, as in 'steps: 100', and not a list.")
    return values


def from_yaml(path: Path) -> Config:
    """The inverse of `to_yaml`."""
    return parse_config(cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(read_yaml(path)), resolve=True)))
