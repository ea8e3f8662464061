"""What a run has reached, read from its logs, so that it covers the whole of a resumed run."""

from typing import Any

from gspo_trainer.storage.run_folder import HELD_OUT, METRICS, RunFolder
from gspo_trainer.types import SampleRow


def evaluations(folder: RunFolder) -> list[dict[str, Any]]:
    return [row for row in folder.rows(METRICS) if "eval/reward" in row]


def before_and_after(folder: RunFolder) -> list[tuple[SampleRow, SampleRow | None]]:
    """Each logged held-out prompt's first response, and its response in the latest evaluation, if that is another."""
    rows = list(folder.rows(HELD_OUT))
    first = [row for row in rows if row["step"] == rows[0]["step"]]
    latest = {str(row["prompt"]): row for row in rows if rows[0]["step"] < row["step"] == rows[-1]["step"]}
    return [(row, latest.get(str(row["prompt"]))) for row in first]
