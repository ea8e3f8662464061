"""Training from Python, as in a notebook."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gspo_trainer.cli.commands import train_jobs
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import Layer, find_config
from gspo_trainer.config.escapes import swallowed_backslash
from gspo_trainer.config.schema import CODE_KEYS, GIVEN, Config
from gspo_trainer.config.validation import check_keys, escaped
from gspo_trainer.errors import UserError, explaining_system_errors
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tasks.user_code import given_code

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    """A finished run: where its files are, and the metrics that it logged."""

    folder: Path
    model: Path  # opens with `from_pretrained`
    report: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl

    def __repr__(self) -> str:
        return f"Result(folder={str(self.folder)!r})"


def run(*configs: Source, rewards: Any = None) -> Result:
    """Train or resume, as `gspo-train` does, and raise a `RunError` where that would exit with a message.

    Each of `configs` is a recipe, a YAML file, a run folder or a mapping of settings; the later one wins.
    `rewards` replaces theirs. Wherever it or a mapping names a function or a class, it may hold the thing itself.
    """
    if rewards is not None:
        configs = (*configs, {"rewards": rewards})
    try:
        with explaining_system_errors():
            (config,) = compose([_layer(each) for each in configs], [], [])
            adopt_launcher_settings(config)
            if "WORLD_SIZE" not in os.environ:
                _choose_processes(config)
            train_jobs([config], _run_name(configs))
    finally:
        given_code.clear()
    folder = RunFolder(str(config.output_dir))
    return Result(folder.path, folder.final, folder.report, list(folder.rows(METRICS)))


def _layer(source: Source) -> Path | Layer:
    """Return the file that a name stands for, or a mapping's checked settings."""
    if not isinstance(source, Mapping):
        return find_config(os.fspath(source))
    layer = _nested(source)
    check_keys({name: value for name, value in layer.items() if name != "hydra"})
    for key in CODE_KEYS:
        if key in layer:
            layer[key] = _by_name(layer[key], key)
    return layer


def _choose_processes(config: Config) -> None:
    """From Python, a run stays in the calling process unless it asks for more."""
    if config.distributed.processes == "auto":
        config.distributed.processes = 1
    if config.distributed.processes > 1 and any(GIVEN in str(getattr(config, key)) for key in CODE_KEYS):
        raise UserError("A function cannot be sent to other ranks. Name it as file.py:function.")


def _run_name(sources: Sequence[Source]) -> str:
    for source in sources:
        if not isinstance(source, Mapping):
            return Path(source).stem
    return "run"


def _nested(settings: Mapping[str, Any]) -> Layer:
    """Turn dotted keys into sections, and paths into text."""
    layer: Layer = {}
    for name, value in settings.items():
        section, _, key = name.partition(".")
        if key:
            layer[section] = layer.get(section, {}) | _nested({key: value})
        elif isinstance(value, Mapping) and name not in CODE_KEYS:
            layer[section] = layer.get(section, {}) | _nested(value)
        elif isinstance(value, os.PathLike):
            layer[name] = escaped(os.fspath(value))
        elif isinstance(value, str) and (command := swallowed_backslash(value)):
            raise UserError(f"{name}: Python reads the {command[:2]} of {command} as a control character. Use r'...'.")
        elif isinstance(value, list | tuple):
            layer[name] = escaped([os.fspath(item) if isinstance(item, os.PathLike) else item for item in value])
        else:
            layer[name] = escaped(value)
    return layer


def _by_name(code: Any, key: str) -> Any:
    """Replace each function with a name, and keep the function in `given_code`: a config is saved as text."""
    if isinstance(code, list | tuple):
        return [_by_name(each, key) for each in code]
    if isinstance(code, Mapping) and "fn" in code:
        return {**code, "fn": _by_name(code["fn"], key)}
    is_dict_of_factories = key == "environment" and isinstance(code, Mapping)
    if not (callable(code) or is_dict_of_factories):
        if key == "environment" and not isinstance(code, str | None):
            raise UserError(f"environment takes a class or a factory, and not an instance of {type(code).__name__}.")
        return code
    function = getattr(code, "func", code)  # of a `functools.partial`
    own_name = getattr(function, "__name__", type(function).__name__).strip("<>")
    name = f"{GIVEN}{len(given_code)}:{own_name}"
    given_code[name] = code
    return name
