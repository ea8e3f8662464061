"""What a run has reached, read from its logs, so that it covers the whole of a resumed run."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gspo_trainer.storage.run_folder import HELD_OUT, HELD_OUT_REWARDS, METRICS, RunFolder
from gspo_trainer.types import Best, SampleRow, mean, standard_error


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


def evaluations(folder: RunFolder, until: float = math.inf) -> list[dict[str, Any]]:
    """The rows of metrics that hold an evaluation, back to where the held-out prompts or their scoring last changed."""
    rows = [row for row in folder.rows(METRICS) if "eval/reward" in row and row["step"] <= until]
    setups = {row["step"]: row["setup"] for row in folder.rows(HELD_OUT_REWARDS) if row["step"] <= until}
    changed = [step for step, setup in setups.items() if setup != setups[max(setups)]]
    return [row for row in rows if row["step"] > max(changed, default=-math.inf)]


def held_out_rewards(folder: RunFolder, step: int) -> dict[str, float]:
    """Each held-out prompt's reward at one evaluation. A run of an earlier release has none."""
    for row in folder.rows(HELD_OUT_REWARDS):
        if row["step"] == step:
            return row["rewards"]
    return {}


def starting_score(folder: RunFolder, metric: str | None, setup: str) -> Best | None:
    """The starting model's entry for `checkpoint.best`, if it was evaluated as the run is evaluated now."""
    first = next(folder.rows(METRICS), {})
    first_setup = next(folder.rows(HELD_OUT_REWARDS), {}).get("setup", setup)
    if not metric or first.get("step") != folder.first_step or first_setup != setup:
        return None
    value = first.get(metric.removeprefix("-"))
    return None if value is None else Best(metric, first["step"], value)


def finished_line(folder: RunFolder) -> str:
    """What is said when there is nothing left to train."""
    return f"This run finished at step {folder.final_step}; a larger steps extends it. Model: {folder.final}"


def before_and_after(folder: RunFolder) -> list[tuple[SampleRow, SampleRow | None]]:
    """Pair each logged held-out prompt's first response with its latest one, or with None if it has no later one."""
    comparable = {row["step"] for row in evaluations(folder)}
    rows = [row for row in folder.rows(HELD_OUT) if row["step"] in comparable]
    if not rows:
        return []
    first_step, last_step = rows[0]["step"], rows[-1]["step"]
    latest = {_task_of(row): row for row in rows if row["step"] == last_step > first_step}
    return [(row, latest.get(_task_of(row))) for row in rows if row["step"] == first_step]


def reward_names(metrics: Collection[str], prefix: str = "") -> list[str]:
    """The rewards among the metrics under the prefix, without what else they report. One alone is only the total."""
    start = f"{prefix}rewards/"
    names = [name.removeprefix(start) for name in metrics if name.startswith(start)]
    names = [name for name in names if "/" not in name]
    return names if len(names) > 1 else []


def split_names(metrics: Collection[str], section: str) -> list[str]:
    """The tasks and the data sources under `task` or `eval`."""
    names = []
    for name in metrics:
        stem = name.removesuffix("/prompts")
        if name.startswith(f"{section}/") and stem != name and f"{stem}/reward" in metrics:
            names.append(stem.removeprefix(f"{section}/"))
    return names


def _task_of(row: SampleRow) -> str:
    """With an environment or an agent, rows that have one prompt may still be different tasks."""
    if "messages" in row:
        return f"{row['group']} {row['prompt']}"
    return f"{row.get('task')} {row['prompt']}"
