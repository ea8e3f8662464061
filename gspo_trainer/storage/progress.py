"""How far a run is, as its checkpoints record it. Imports no torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gspo_trainer.config.tasks import drawn_before, task_shares, task_weights
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.formats import CHECKPOINT_STATE, read_record
from gspo_trainer.types import Best, Metrics


@dataclass(frozen=True)
class Progress:
    """Every random number follows from the step."""

    step: int = 0
    # The step's metrics, until its evaluation is over and its row is written.
    unlogged: Metrics | None = field(default_factory=dict)
    best: Best | None = None
    drawn: dict[str, int] = field(default_factory=dict)  # each task's place in its data
    kept: list[int] = field(default_factory=list)  # the steps of checkpoints that earlier settings kept


def checkpoint_progress(checkpoint: Path) -> Progress:
    """Before format 3 the place in the data was one number, under the checkpoint's settings."""
    values = read_record(checkpoint / CHECKPOINT_STATE)["progress"]
    if "drawn" not in values:
        config = from_yaml(checkpoint / "config.yaml")
        position = values.pop("data_offset", 0) + values["step"] * config.rollout.prompts
        values["drawn"] = drawn_before(task_shares(task_weights(config)), position)
    progress = Progress(**values)
    return replace(progress, best=Best(*progress.best)) if progress.best else progress
