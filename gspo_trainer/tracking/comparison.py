"""Several models on the same prompts: how far each is from the first, and which settings differ. Imports no torch."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.config.secrets import masked
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.results import evaluations, held_out_rewards
from gspo_trainer.tracking.text import with_error
from gspo_trainer.types import Metrics, mean, standard_error

NOT_WORTH_SHOWING = ("output_dir", "eval.output", "wandb.name", "distributed.processes")
HEADINGS = ("model", "task", "held-out reward", "against the first, paired", "prompts")


class Difference(NamedTuple):
    """The mean over the prompts that two evaluations share, of the second's reward less the first's."""

    mean: float | None
    stderr: float | None
    prompts: int

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        if self.stderr is None:
            return f"{self.mean:+.3f}"
        return f"{self.mean:+.3f} +/- {self.stderr:.3f}"


def paired_difference(first: Mapping[str, float], second: Mapping[str, float], task: str = "") -> Difference:
    """How hard a prompt is cancels in its difference, so this error is smaller than that of either mean suggests."""
    shared = [key for key in first if key in second and task in ("", key.partition(":")[0])]
    differences = [second[key] - first[key] for key in shared]
    return Difference(mean(differences), standard_error(differences), len(shared))


@dataclass(frozen=True)
class Contender:
    """One model of a comparison."""

    name: str
    config: Config  # what it was trained with, or else what it was scored with
    metrics: Metrics
    rewards: dict[str, float]  # by prompt
    run: RunFolder | None  # which has its curves

    @classmethod
    def at_the_end_of(cls, run: RunFolder, name: str) -> "Contender":
        """A run as its own last evaluation found it."""
        last = [{"step": 0}, *evaluations(run)][-1]
        return cls(name, from_yaml(run.config_file), last, held_out_rewards(run, last["step"]), run)


def score_rows(contenders: Sequence[Contender]) -> Iterator[tuple[str, ...]]:
    """Under `HEADINGS`, a row for each model, and then the same for each task of a mixture."""
    first = contenders[0]
    tasks = {key.partition(":")[0] for each in contenders for key in each.rewards}
    for task in ["", *sorted(tasks)] if len(tasks) > 1 else [""]:
        metric = f"eval/{task}/reward" if task else "eval/reward"
        for each in contenders:
            difference = paired_difference(first.rewards, each.rewards, task)
            shown = "" if each is first else str(difference)
            yield each.name, task or "all", with_error(each.metrics, metric), shown, f"{difference.prompts:,}"


def score_table(contenders: Sequence[Contender]) -> list[tuple[str, ...]]:
    """The headings and the rows, without the column of tasks unless there are several."""
    rows = [HEADINGS, *score_rows(contenders)]
    if len(rows) > len(contenders) + 1:
        return rows
    return [(name, *figures) for name, _, *figures in rows]


def differing_settings(configs: Sequence[Config]) -> dict[str, list[str]]:
    """Each config's value, as text, for every key in which some differ."""
    flat = [dict(_leaves(masked(asdict(config)))) for config in configs]
    differing = {}
    for name in dict.fromkeys(name for each in flat for name in each):
        values = [each.get(name, "null") for each in flat]
        if len(set(values)) > 1 and name not in NOT_WORTH_SHOWING:
            differing[name] = values
    return differing


def setting_lines(names: Sequence[str], configs: Sequence[Config]) -> list[str]:
    """Each name with its values of the keys that differ."""
    differing = differing_settings(configs)
    rows = []
    for index, name in enumerate(names):
        rows.append((name, " ".join(f"{key}={values[index]}" for key, values in differing.items())))
    return aligned(rows) if differing else []


def short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folders that all of them share."""
    if not all(map(os.path.isabs, paths)):
        return list(paths)
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}".removeprefix("."))
    elif isinstance(value, str):
        yield name, value
    else:
        yield name, json.dumps(value, ensure_ascii=False)
