"""Training and evaluating from Python, as in a notebook."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import Layer, Stack, branch_at, stack_for_evaluation, stack_for_training
from gspo_trainer.cli.running import evaluate_jobs, is_main, train_jobs
from gspo_trainer.config.schema import CODE_KEYS, GIVEN, Config
from gspo_trainer.config.tasks import require_used
from gspo_trainer.config.validation import check_keys, escaped, require_one_of_each_pair
from gspo_trainer.config.yaml_files import swallowed_backslash
from gspo_trainer.data.sources.given_rows import holds_rows, saved_rows
from gspo_trainer.distributed.launcher import with_launcher_settings
from gspo_trainer.errors import UserError, explaining_system_errors
from gspo_trainer.storage.run_folder import METRICS, EvaluationFolder, RunFolder
from gspo_trainer.types import OnStep
from gspo_trainer.user_code import given_code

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


@dataclass(frozen=True)
class Scores:
    """A finished evaluation."""

    folder: Path
    metrics: dict[str, Any]  # what `gspo-eval --json` prints
    responses: list[dict[str, Any]]  # the rows of responses.jsonl

    def __repr__(self) -> str:
        return f"Scores(folder={str(self.folder)!r})"


def run(
    *configs: Source, rewards: Any = None, data: Any = None, eval_data: Any = None, on_step: OnStep | None = None
) -> Result:
    """Train or resume, as `gspo-train` does, and raise a `RunError` where that would exit with a message.

    Each of `configs` is a recipe, a YAML file, a run folder, a checkpoint or a mapping of settings; the later one wins.
    `rewards` replaces theirs. Wherever it or a mapping names a function or a class, it may hold the thing itself.
    `data` and `eval_data` are rows, such as a `Dataset`. `on_step` gets each step's metrics; True stops the run.
    """
    given = {"rewards": rewards, "data.path": data, "data.eval_path": eval_data}
    with _composed(configs, given, stack_for_training) as config:
        if on_step and config.distributed.processes not in ("auto", 1) and "WORLD_SIZE" not in os.environ:
            raise UserError("on_step cannot be sent to other ranks. Leave distributed.processes out, or use torchrun.")
        names = _names(configs)
        branch = branch_at(names[-1]) if names else None
        (config,) = train_jobs([config], Path(names[0]).stem if names else "run", branch, on_step)
    folder = RunFolder(str(config.output_dir))
    return Result(folder.path, folder.final, folder.report, list(folder.rows(METRICS)))


def evaluate(*configs: Source, rewards: Any = None, data: Any = None) -> Scores:
    """Score a model, a run or a checkpoint, as `gspo-eval` does. `data` replaces the held-out prompts."""
    names = _names(configs)
    if sum(map(os.path.isdir, names)) > 1:
        raise UserError("evaluate scores one model. Call it for each, or compare them with gspo-eval.")
    with _composed(configs, {"rewards": rewards, "data.eval_path": data}, stack_for_evaluation) as config:
        (config,) = evaluate_jobs([config], Path(names[0]).stem if names else "run", must_save=True)
    folder = EvaluationFolder(str(config.eval.output))
    if not is_main():
        return Scores(folder.path, {}, [])
    with folder.responses.open(encoding="utf-8") as lines:
        return Scores(folder.path, folder.metrics(), list(map(json.loads, lines)))


@contextmanager
def _composed(configs: Sequence[Source], given: Layer, stack_for: Callable[[str], Stack]) -> Iterator[Config]:
    """The config, with the functions that it names at hand until the block ends."""
    try:
        with explaining_system_errors():
            stack: Stack = []
            given = {key: value for key, value in given.items() if value is not None}
            for source in [*configs, given]:
                stack += [_layer(source)] if isinstance(source, Mapping) else stack_for(_name(source))
            (config,) = compose(stack, [], [])
            require_used(config, given)
            config = with_launcher_settings(config)
            if "WORLD_SIZE" not in os.environ:
                if config.distributed.processes == "auto":  # a run stays in this process unless it asks for more
                    config = config.changed({"distributed.processes": 1})
                has_functions = any(GIVEN in str(getattr(config, key)) for key in (*CODE_KEYS, "tasks", "data"))
                if config.distributed.processes > 1 and has_functions:
                    raise UserError("A function cannot be sent to other ranks. Name it as file.py:function.")
            yield config
    finally:
        given_code.clear()


def _layer(settings: Mapping[str, Any]) -> Layer:
    """Return a mapping's checked settings."""
    layer = _nested(settings)
    check_keys({name: value for name, value in layer.items() if name != "hydra"})
    require_one_of_each_pair(layer)
    for place in [layer, *layer.get("tasks", {}).values()]:
        for key in CODE_KEYS:
            if isinstance(place, dict) and key in place:
                place[key] = _by_name(place[key], key)
    return layer


def _name(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"A config is a name, a path or a mapping, not a {type(source).__name__}. Rows go in data=.")
    key, is_override, value = os.fspath(source).partition("=")
    if is_override and not os.path.exists(source):
        raise UserError(f"From Python, settings go in a mapping, as in {{'{key}': {value}}}.")
    return os.fspath(source)


def _names(sources: Sequence[Source]) -> list[str]:
    return [_name(source) for source in sources if not isinstance(source, Mapping)]


def _nested(settings: Mapping[str, Any]) -> Layer:
    """Turn dotted keys into sections, and paths and rows into text."""
    layer: Layer = {}
    for name, value in settings.items():
        section, _, key = str(name).partition(".")
        if key:
            layer[section] = _merged(layer.get(section, {}), _nested({key: value}))
        elif name in ("path", "eval_path") and callable(value):
            layer[name] = _by_name(value, name)
        elif name in ("path", "eval_path") and holds_rows(value):
            layer[name] = escaped(str(saved_rows(value)))
        elif isinstance(value, Mapping) and name not in CODE_KEYS:
            layer[section] = _merged(layer.get(section, {}), _nested(value))
        elif isinstance(value, os.PathLike):
            layer[name] = escaped(os.fspath(value))
        elif isinstance(value, str) and (command := swallowed_backslash(value)):
            raise UserError(f"{name}: Python reads the {command[:2]} of {command} as a control character. Use r'...'.")
        elif isinstance(value, list | tuple):
            layer[name] = escaped([os.fspath(item) if isinstance(item, os.PathLike) else item for item in value])
        else:
            layer[name] = escaped(value)
    return layer


def _merged(first: Layer, second: Layer) -> Layer:
    merged = first | second
    for name in first.keys() & second.keys():
        if isinstance(first[name], dict) and isinstance(second[name], dict) and name not in CODE_KEYS:
            merged[name] = _merged(first[name], second[name])
    return merged


def _by_name(code: Any, key: str) -> Any:
    """Replace each function with a name, and keep the function in `given_code`: a config is saved as text."""
    if (
        key == "tools"
        and isinstance(code, tuple)
        and len(code) == 2
        and isinstance(code[0], Mapping)
        and "fn" not in code[0]
    ):
        code = {"schema": code[0], "fn": code[1]}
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
