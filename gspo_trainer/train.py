"""The training loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from gspo_trainer.errors import StepFailed
from gspo_trainer.learn.advantages import advantages_of
from gspo_trainer.learn.learner import Learner
from gspo_trainer.rollout.collect import Collector, StartPhase
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.runtime.stopwatch import Stopwatch, peak_memory_gb
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.tracking.samples import held_out_rows, training_rows
from gspo_trainer.types import Metrics, Progress, ScoredGroup, Tracker


@dataclass
class Run:
    steps: int
    collector: Collector
    learner: Learner
    evaluator: Evaluator
    checkpoints: Checkpoints
    trackers: Sequence[Tracker]  # empty except on rank 0
    start_phase: StartPhase


def train(run: Run, progress: Progress) -> None:
    try:
        conclude_step(run, progress)  # step 0, or one whose evaluation was interrupted
        for step in range(progress.step + 1, run.steps + 1):
            groups, advantages, metrics = take_step(step, run.collector, run.learner, run.start_phase)
            for tracker in run.trackers:
                tracker.log_samples(step, training_rows(groups, advantages, run.learner.config.minibatches))
            progress.step, progress.unlogged = step, metrics
            conclude_step(run, progress)
    except (Interrupted, StepFailed):  # raised only while the weights are those of a whole step
        run.checkpoints.save(progress)
        raise
    run.checkpoints.save(progress)


def take_step(
    step: int, collector: Collector, learner: Learner, start_phase: StartPhase
) -> tuple[list[ScoredGroup], list[list[float]], Metrics]:
    ranks = learner.ranks
    clock = Stopwatch(ranks.device)
    groups, metrics, tokens = collector.collect(step, clock)  # snapshot, sample, score
    advantages = [advantages_of(group) for group in groups]
    with clock.phase("update"):
        on_update = start_phase("updating", learner.config.minibatches * learner.config.epochs)
        metrics |= learner.update(step, groups, advantages, on_update)
    metrics |= clock.metrics(tokens) | {"memory/peak_gb": max(ranks.gather(peak_memory_gb(ranks.device)))}
    return groups, advantages, metrics


def conclude_step(run: Run, progress: Progress) -> None:
    """Evaluate if it is time to, write the step's row, and save if it is time to."""
    step, metrics = progress.step, progress.unlogged
    if metrics is None:
        return
    if run.evaluator.is_due(step):
        if run.checkpoints.is_due(step) or step == run.steps:
            run.checkpoints.save(progress)  # first, so that a crash in the evaluation costs no training
        evaluation = run.evaluator.evaluate(step)
        metrics = metrics | evaluation.metrics
        for tracker in run.trackers:
            tracker.log_held_out(step, held_out_rows(evaluation.groups))
    for tracker in run.trackers if metrics else []:
        tracker.log_metrics(step, metrics)
    progress.unlogged = None
    if run.checkpoints.is_due(step):
        run.checkpoints.save(progress)
