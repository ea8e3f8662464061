"""Training from Python, as in a notebook."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gspo_trainer.cli.commands import train_jobs
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import Layer, find_config, layers
from gspo_trainer.config.rewards import GIVEN_REWARD
from gspo_trainer.config.validation import check_keys, escaped
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tasks.rewards.loading import given_rewards


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path  # opens with `from_pretrained`
    report: Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl

    def __repr__(self) -> str:
        return f"Result(folder={str(self.folder)!r})"


def run(*configs: str | os.PathLike[str] | Mapping[str, Any], rewards: Any = None) -> Result:
    """Train or resume, as `gspo-train` does, and raise a `RunError` where that would exit with a message.

    Each of `configs` is a recipe, a YAML file, a run folder or a mapping of settings; the later one wins.
    `rewards` replaces theirs. Wherever it names a function, it may hold the function itself.
    """
    stack: list[Layer] = []
    for each in [*configs, *([] if rewards is None else [{"rewards": rewards}])]:
        stack += [_layer(each)] if isinstance(each, Mapping) else layers(find_config(os.fspath(each)))
    try:
        for layer in stack:
            check_keys({name: value for name, value in layer.items() if name != "hydra"})
            if "rewards" in layer:
                layer["rewards"] = _by_name(layer["rewards"])
        (config,) = compose(stack, [], [])
        adopt_launcher_settings(config)
        if "WORLD_SIZE" not in os.environ:
            if config.distributed.processes == "auto":
                config.distributed.processes = 1
            if config.distributed.processes > 1 and GIVEN_REWARD in str(config.rewards):
                raise UserError("A function cannot reach other ranks. Name the reward as file.py:function.")
        train_jobs([config], next((Path(each).stem for each in configs if not isinstance(each, Mapping)), "run"))
    finally:
        given_rewards.clear()
    folder = RunFolder(str(config.output_dir))
    return Result(folder.path, folder.final, folder.report, list(folder.rows(METRICS)))


def _layer(settings: Mapping[str, Any]) -> Layer:
    """With dotted keys nested."""
    layer: Layer = {}
    for name, value in settings.items():
        section, _, key = name.partition(".")
        if key or (isinstance(value, Mapping) and name != "rewards"):
            layer[section] = layer.get(section, {}) | _layer({key: value} if key else value)
        else:
            layer[name] = escaped(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return layer


def _by_name(reward: Any) -> Any:
    """A config is saved as text, so a function waits outside it, under a name."""
    if isinstance(reward, list | tuple):
        return list(map(_by_name, reward))
    if isinstance(reward, Mapping) and "fn" in reward:
        return {**reward, "fn": _by_name(reward["fn"])}
    if not callable(reward):
        return reward
    function = getattr(reward, "func", reward)  # of a `functools.partial`
    name = f"{GIVEN_REWARD}{len(given_rewards)}:{getattr(function, '__name__', type(function).__name__).strip('<>')}"
    given_rewards[name] = reward
    return name
