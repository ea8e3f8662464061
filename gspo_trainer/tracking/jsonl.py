"""The run folder's logs, one JSON object a line."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gspo_trainer.errors import RunError
from gspo_trainer.storage.run_folder import HELD_OUT, METRICS, SAMPLES, RunFolder
from gspo_trainer.types import Metrics, SampleRow, Tracker


def logged_groups(rows: Sequence[SampleRow], sample_groups: int) -> list[SampleRow]:
    return [row for row in rows if sample_groups < 0 or row["group"] < sample_groups]


@dataclass
class JsonlLogs(Tracker):
    folder: RunFolder
    sample_groups: int

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(SAMPLES, step, logged_groups(rows, self.sample_groups))

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._append(HELD_OUT, step, rows)

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN or infinity.
        finite = {
            name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
        }
        self._append(METRICS, step, [finite])

    def _append(self, log: str, step: int, rows: Iterable[dict[str, Any]]) -> None:
        path = self.folder.path / log
        try:
            with path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps({"step": step, **row}, default=str) + "\n" for row in rows)
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror}.") from None
