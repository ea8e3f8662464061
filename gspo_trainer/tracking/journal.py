"""All that happens between two steps: logging, evaluating and saving, in the order that survives a crash."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.tracking.samples import held_out_rows, training_rows
from gspo_trainer.types import Metrics, Progress, Step, Tracker


@dataclass
class Journal:
    """Keeps the record of a run. All ranks call each method together."""

    trackers: Sequence[Tracker]  # empty except on rank 0
    evaluator: Evaluator
    checkpoints: Checkpoints
    steps: int
    minibatches: int
    _progress: Progress

    @property
    def step(self) -> int:
        """The last whole step."""
        return self._progress.step

    def log(self, step: Step) -> None:
        """Write the step's samples, evaluate if it is time to, and write the step's row."""
        for tracker in self.trackers:
            tracker.log_samples(step.number, training_rows(step, self.minibatches))
        self._progress = Progress(step.number, unlogged=step.metrics)
        self._write_row(step.metrics)

    def catch_up(self) -> None:
        """Write the row that is still owed: step 0's, or that of a step whose evaluation was cut short."""
        if self._progress.unlogged is not None:
            self._write_row(self._progress.unlogged)
            self.save_if_due()

    def save_if_due(self) -> None:
        """Save a checkpoint every `checkpoint.every` steps."""
        if self.checkpoints.is_due(self.step):
            self.checkpoints.save(self._progress)

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Save when the context ends, or when it is stopped while the weights are those of a whole step."""
        try:
            yield
        except (Interrupted, StepFailed):
            self._save_last()
            raise
        self._save_last()

    def _save_last(self) -> None:
        self.evaluator.sampler.unload()
        self.checkpoints.save(self._progress)

    def _write_row(self, metrics: Metrics) -> None:
        if self.evaluator.is_due(self.step, self.steps):
            metrics = metrics | self._evaluate()
        if metrics:
            for tracker in self.trackers:
                tracker.log_metrics(self.step, metrics)
        self._progress = Progress(self.step, unlogged=None)

    def _evaluate(self) -> Metrics:
        if self.checkpoints.is_due(self.step) or self.step == self.steps:
            self.checkpoints.save(self._progress)  # first, so that a crash in the evaluation costs no training
        evaluation = self.evaluator.evaluate(self.step)
        for tracker in self.trackers:
            tracker.log_held_out(self.step, held_out_rows(evaluation.groups))
        return evaluation.metrics
