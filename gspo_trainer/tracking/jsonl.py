"""The run folder's logs, one JSON object per line."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from gspo_trainer.config.secrets import without_secrets
from gspo_trainer.storage.run_folder import HELD_OUT, HELD_OUT_REWARDS, METRICS, SAMPLES, TRAINED, WARNINGS, RunFolder
from gspo_trainer.types import Metrics, SampleRow, Tracker


def logged_groups(step: int, rows: Sequence[SampleRow], sample_groups: int) -> list[SampleRow]:
    """Keep the rows of `sample_groups` groups, for which the tasks take turns. A negative number keeps them all."""
    if sample_groups < 0:
        return list(rows)
    by_task: dict[str, list[int]] = {}
    for group, task in {row["group"]: row.get("task", "") for row in rows}.items():
        by_task.setdefault(task, []).append(group)
    queues = deque(by_task[task] for task in sorted(by_task))
    queues.rotate(-(step - 1) * sample_groups)
    in_turn = [group for groups in zip_longest(*queues) for group in groups if group is not None]
    return [row for row in rows if row["group"] in in_turn[:sample_groups]]


@dataclass
class JsonlLogs(Tracker):
    """Appends each step's metrics, samples and held-out responses to the run folder's logs. A failure only warns."""

    folder: RunFolder
    sample_groups: int
    setup: str  # a digest of all that held-out figures depend on, apart from the weights
    marks_of: Callable[[Sequence[SampleRow]], list[int]]  # by which those prompts are known later
    warn: Callable[[str], None]
    _failed: set[str] = field(default_factory=set)

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(SAMPLES, step, logged_groups(step, rows, self.sample_groups))
        self._append(TRAINED, step, [{"marks": self.marks_of(rows)}])

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(HELD_OUT, step, rows)

    def log_held_out_rewards(self, step: int, rewards: dict[str, float]) -> None:
        self._append(HELD_OUT_REWARDS, step, [{"setup": self.setup, "rewards": rewards}])

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        finite = dict(metrics)
        for name, value in metrics.items():
            if value is not None and not math.isfinite(value):
                finite[name] = None  # JSON has no NaN or infinity
        self._append(METRICS, step, [finite])

    def log_warning(self, text: str) -> None:
        """Store a warning under the newest step that has a row. A resumed run does not repeat one."""
        if all(row.get("warning") != without_secrets(text) for row in self.folder.rows(WARNINGS)):
            step = max((row["step"] for row in self.folder.rows(METRICS)), default=0)
            self._append(WARNINGS, step, [{"warning": text}])

    def _append(self, log: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        path = self.folder.path / log
        try:
            with path.open("a", encoding="utf-8") as file:
                for row in rows:
                    line = json.dumps({"step": step, **row}, default=str)
                    file.write(without_secrets(line) + "\n")
        except OSError as error:
            if log not in self._failed:
                self._failed.add(log)
                self.warn(f"Cannot write {path}: {error.strerror}. The run goes on, and this log will lack rows.")
