"""The `tasks` setting: each task of a mixture as the settings of a run that has only that task."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from fractions import Fraction
from typing import Any

from gspo_trainer.config.schema import CODE_KEYS, Config, DataConfig
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.types import ONLY_TASK

TASK_KEYS = ("data", *CODE_KEYS, "env_args", "teacher", "rollout", "weight")
OWN_LIMITS = "max_new_tokens", "max_turns"  # a task's keys of `rollout`
SECTIONS = "data", "teacher", "rollout"
# These belong to one source of data, so a task that names its own source does not inherit them.
SOURCE_KEYS = ("path", "eval_path", "args", "subset", "revision", "split", "eval_split")
MAIN_TASK = "main"  # the top-level data, where every entry of `tasks` is only evaluated
HALF = Fraction(1, 2)
NAME = re.compile(r"[\w-]+")


Weight = float | Mapping[int, float]  # or its values at some steps


def task_weights(config: Config) -> dict[str, float]:
    """Every task of the run by its name, with its largest weight. One of weight 0 is only evaluated."""
    return {
        name: max(each.values()) if isinstance(each, Mapping) else each
        for name, each in weight_schedules(config).items()
    }


def weight_schedules(config: Config) -> dict[str, Weight]:
    """Every task's weight as it is given."""
    if not config.tasks:
        return {ONLY_TASK: 1.0}
    weights = {name: _weight(name, _entry(config, name).get("weight", 1)) for name in config.tasks}
    if not any(weights.values()) and (config.data.path or config.environment or config.agent):
        return {MAIN_TASK: 1.0, **weights}
    for step in {step for each in weights.values() if isinstance(each, Mapping) for step in each}:
        if not any(weight_at(each, step) for each in weights.values()):
            raise UserError(f"Every task has weight 0 at step {step}.")
    return weights


def weight_at(weight: Weight, step: int) -> float:
    """A schedule is linear between its steps, and level outside them."""
    if not isinstance(weight, Mapping):
        return weight
    before = max((each for each in weight if each <= step), default=min(weight))
    after = min((each for each in weight if each >= step), default=max(weight))
    return weight[before] + (weight[after] - weight[before]) * (step - before) / max(after - before, 1)


def task_shares(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Of the tasks that are trained on. They are exact, and by name, so that nothing else decides a tie."""
    exact = {name: Fraction(str(weights[name])) for name in sorted(weights) if weights[name]}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def place_in_a_task(shares: Mapping[str, Fraction], position: int) -> tuple[str, int]:
    """The task at a position of the mixture, and how many of its prompts came before."""
    drawn = _drawn(shares, position)
    task = _due_next(shares, drawn)
    return task, drawn[task]


def drawn_before(shares: Mapping[str, Fraction], position: int) -> dict[str, int]:
    """How many prompts of each task come before a position. A run's only task keeps its count if it gets company."""
    return {task or MAIN_TASK: count for task, count in _drawn(shares, position).items()}


def task_settings(config: Config, name: str) -> dict[str, Any]:
    """All the settings, with the task's own in place of the top-level ones."""
    entry = _entry(config, name)
    values: dict[str, Any] = asdict(config) | {"tasks": {}}
    own_data = entry.get("data") or {}
    if own_data.get("path") or (own_data.get("eval_path") and entry.get("weight") == 0):
        values["data"] |= {key: getattr(DataConfig(), key) for key in SOURCE_KEYS}
    values["data"] |= own_data
    own_teacher = entry.get("teacher") or {}
    values["teacher"] |= ({"revision": None} if "name" in own_teacher else {}) | own_teacher
    values["rollout"] |= entry.get("rollout") or {}
    if "environment" in entry or "agent" in entry:
        values["env_args"] = {}
    return values | {key: entry[key] for key in (*CODE_KEYS, "env_args") if key in entry}


def unused_keys(config: Config) -> dict[str, str]:
    """A top-level key is only a default for the tasks. For each one that is set and that no task takes, a message."""
    if not config.tasks:
        return {}
    tasks = [task_settings(config, name) for name in task_weights(config)]
    unused = []
    for key in ("path", "eval_path"):
        value = getattr(config.data, key)
        if value and all(task["data"][key] != value for task in tasks):
            unused.append(f"data.{key}")
    for key in CODE_KEYS:
        value = getattr(config, key)
        if value and all(task[key] != value for task in tasks):
            unused.append(key)
    return {key: f"Every task has its own, so {key} is not used. Set tasks.NAME.{key} instead." for key in unused}


def require_used(config: Config, keys: Collection[str]) -> None:
    """A file may build on one whose data it has no use for. A key that was typed for this command must count."""
    for key, message in unused_keys(config).items():
        if key in keys:
            raise UserError(f"{message} The tasks are {', '.join(config.tasks)}, and NAME may be a new one.")


@contextmanager
def naming_the_task(name: str) -> Iterator[None]:
    """Say which task a mistake inside this context is about."""
    try:
        yield
    except UserError as error:
        raise type(error)(about_task(name, str(error))) from None


def about_task(name: str, message: str) -> str:
    """The message, with the task's name if the run has several."""
    return f"tasks.{name}: {message}" if name else message


def check_task_key(key: str) -> str | None:
    """Refuse a wrong `tasks.NAME.KEY`. Returns the top-level key that it stands for, if there is one."""
    _, name, *inside = key.split(".")
    if name in TASK_KEYS or not NAME.fullmatch(name):
        raise UserError(
            f"'{name}' cannot name a task. Use letters, digits, _ and -, as in tasks.maths.data.path=maths.jsonl"
        )
    if inside and inside[0] not in TASK_KEYS:
        hint = suggestion(inside[0], TASK_KEYS)
        raise UserError(f"Unknown key '{key}'.{hint} A task has {', '.join(TASK_KEYS)}; all tasks share the others.")
    if inside[:1] == ["rollout"] and inside[1:] and inside[1] not in OWN_LIMITS:
        raise UserError(f"Unknown key '{key}'. Of rollout, a task has only {' and '.join(OWN_LIMITS)}.")
    return None if inside[:1] in ([], ["weight"]) else ".".join(inside)


def _entry(config: Config, name: str) -> Mapping[str, Any]:
    entry = config.tasks.get(name) or {}
    if not isinstance(entry, Mapping) or not all(isinstance(entry.get(key) or {}, Mapping) for key in SECTIONS):
        raise UserError(f"tasks.{name} must hold keys, as in tasks.{name}.data.path=prompts.jsonl, not {entry!r:.80}.")
    for key in entry.get("rollout") or {}:
        check_task_key(f"tasks.{name}.rollout.{key}")
    return entry


def _weight(name: str, given: Any) -> Weight:
    points = given if isinstance(given, Mapping) and given else {0: given}
    for step, weight in points.items():
        if not str(step).isdigit() or type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise UserError(
                f"tasks.{name}.weight must be a number of at least 0, or one for each of some steps as in "
                f"{{1: 3, 100: 0.5}}, not {given!r}."
            )
    schedule = {int(step): float(weight) for step, weight in points.items()}
    return schedule if len(set(schedule.values())) > 1 else max(schedule.values())


def _drawn(shares: Mapping[str, Fraction], position: int) -> dict[str, int]:
    shortly_before = max(position - len(shares), 0)
    drawn = {task: math.floor(shortly_before * share + HALF) for task, share in shares.items()}
    while sum(drawn.values()) < position:
        drawn[_due_next(shares, drawn)] += 1
    return drawn


def _due_next(shares: Mapping[str, Fraction], drawn: Mapping[str, int]) -> str:
    """A task's prompt number n is due at the time (n + 1/2) / share."""
    return min(shares, key=lambda name: (drawn[name] + HALF) / shares[name])
