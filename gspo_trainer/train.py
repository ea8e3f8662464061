"""The training loop. A step samples, scores, computes advantages and updates. Then the run saves, evaluates and logs.

All ranks call every function here together.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.distributed.timer import Timer
from gspo_trainer.errors import CallbackFailed, ScoringFailed, StepFailed, UserError, suggestion
from gspo_trainer.learn.algorithm import Advantages
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.warm_start import WarmStart
from gspo_trainer.rollout.demonstrations import Demonstrations
from gspo_trainer.rollout.episodes import closing_environments
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.rollout.sampler import STOPS, RolloutSharder, Sampler
from gspo_trainer.rollout.schedule import PromptSchedule, Rollout, RolloutRequest
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.device_lock import DeviceLock
from gspo_trainer.runtime.signals import Interrupted, breaking_off
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.formats import Progress
from gspo_trainer.tracking.logs import held_out_rows, rewards_by_prompt, training_rows
from gspo_trainer.types import Best, Metrics, OnStep, ScoredGroup, Step, Tracker
from gspo_trainer.user_code import users_traceback


class RankResult(NamedTuple):
    """What came of one rank's part of a request."""

    groups: list[ScoredGroup]
    timer: Timer
    failure: BaseException | None = None


@dataclass
class Stages:
    """The parts that a step goes through. `jobs/build.py` makes them from a config."""

    ranks: Ranks
    schedule: PromptSchedule
    sharder: RolloutSharder
    sampler: Sampler
    scoring: Scoring
    advantages: Advantages
    learner: Learner | None  # None on a rank that only samples
    device_lock: DeviceLock
    demonstrations: Demonstrations | None = None
    warm_start: WarmStart | None = None  # which trains on those, on a rank that trains
    prefetched: RankResult | None = None  # with a lag, the next step's first request

    @property
    def first_step(self) -> int:
        """The starting model's step. A warm start's steps follow it up to 0, and sampling begins at step 1."""
        return -self.demonstrations.steps if self.demonstrations else 0


@dataclass
class Run:
    """A run's stages, all that keeps its record, and how far it is."""

    config: Config
    stages: Stages
    evaluator: Evaluator
    checkpoints: Checkpoints | None  # None on a rank that only samples
    trackers: Sequence[Tracker]  # empty except on rank 0
    warn: Callable[[str], None]
    on_step: OnStep | None
    progress: Progress


def train(run: Run) -> None:
    """Take the steps that the run has left."""
    try:
        # The starting model is evaluated too, and so is a step whose evaluation was cut short.
        stop = run.progress.unlogged is not None and finish_step(run)
        while run.progress.step < run.config.steps and not stop:
            number = run.progress.step + 1
            step = take_step(number, run.stages) if number > 0 else take_warm_step(number, run.stages)
            history = run.stages.schedule.history
            run.progress = replace(run.progress, step=step.number, unlogged=step.metrics, history=history)
            log(run, "log_trained", sorted({mark for group in step.groups for mark in group.prompt.marks}))
            if run.trackers and number > 0:
                log(run, "log_samples", training_rows(step, run.config.gspo.minibatches))
            stop = finish_step(run)
    except STOPS:  # the weights are those of a whole step
        save_last(run)
        raise
    except Exception:
        with suppress(Exception):  # a checkpoint that is on its way may still arrive
            save(run, is_due=False, wait=True)
        raise
    save_last(run)


def take_step(number: int, stages: Stages) -> Step:
    """One step of GSPO: a rollout from the old policy, and then the updates on it."""
    timer = Timer(stages.ranks)
    rollout = Rollout()
    # There is one request, and more only if flat or unscored groups are to be replaced.
    while request := stages.schedule.next_request(number, rollout):
        result = stages.prefetched or sample_and_score(request, stages, Timer(stages.ranks))
        stages.prefetched = None
        stages.sharder.stop_together(result.failure)
        timer.add(result.timer)
        rollout = rollout.extended(request, stages.sharder.gather(request, result.groups))
    stages.scoring.require_mostly_scored(rollout.groups)
    stages.scoring.report_unscored(rollout.every_group, f"in step {number}")
    stages.schedule = stages.schedule.after(number, rollout)

    step = Step(number, rollout.groups, stages.advantages.of(rollout.groups), metrics={})

    metrics, failure = {}, None
    try:
        if following := stages.schedule.request_during(number):
            metrics = update_and_prefetch(step, following, stages, timer)
        else:
            stages.sampler.unload()
            metrics = update(step, stages.learner, timer)
    except STOPS as error:
        failure = error
    stages.sharder.stop_together(failure, heeds_signals=False)  # a signal waits until this step is on record

    metrics |= timer.metrics(rollout.sampled_tokens)
    if stages.ranks.is_main:
        metrics = stages.schedule.metrics(rollout) | metrics
    return replace(step, metrics=stages.ranks.broadcast_object(metrics))


def take_warm_step(number: int, stages: Stages) -> Step:
    """One step of the warm start: an update on a batch of demonstrations."""
    assert stages.demonstrations
    stages.sharder.stop_together(None)  # at a signal
    stages.sampler.unload()
    timer = Timer(stages.ranks)
    groups = stages.demonstrations.batch(number) if stages.ranks.is_main else []
    step = Step(number, groups, [[1.0]] * len(groups), metrics={})
    metrics, failure = {}, None
    try:
        metrics = update(step, stages.warm_start, timer)
    except STOPS as error:
        failure = error
    stages.sharder.stop_together(failure, heeds_signals=False)
    metrics["time/warm_start"] = timer.seconds["update"]
    return replace(step, metrics=stages.ranks.broadcast_object(metrics))


def sample_and_score(request: RolloutRequest, stages: Stages, timer: Timer) -> RankResult:
    """A failure is returned, so that the ranks can stop together, and in the step that the request belongs to."""
    try:
        with closing_environments(stages.sampler.runners, stages.sharder.stop):
            with timer.phase("sample"):
                groups = stages.sampler.sample(request)
            with timer.phase("score"):
                return RankResult(stages.scoring.score(request, groups), timer)
    except STOPS as error:
        return RankResult([], timer, error)


def update(step: Step, learner: Learner | None, timer: Timer) -> Metrics:
    """The step's optimizer steps, on the ranks that train."""
    with timer.phase("update", leaves_work_queued=True):
        return learner.update(step.number, step.groups, step.advantages) if learner else {}


def update_and_prefetch(step: Step, following: RolloutRequest, stages: Stages, timer: Timer) -> Metrics:
    """`rollout.lag=1`: start the update on another thread, sample and score the next request, and wait.

    The user's code stays on the main thread, where it can be interrupted. Meanwhile only the update talks to the ranks
    that train, so the two threads cannot confuse their messages.
    """
    next_timer = Timer(stages.ranks)
    try:
        with next_timer.phase("sample"):
            stages.sampler.load(following)  # before the weights move
    except StepFailed as error:
        stages.prefetched = RankResult([], next_timer, error)
        return update(step, stages.learner, timer)
    updated = stages.device_lock.start_update(partial(update, step, stages.learner, timer))
    try:
        stages.prefetched = sample_and_score(following, stages, next_timer)
        stages.device_lock.wait_for_update()
    except BaseException:
        stages.device_lock.abandon_update()
        raise
    return updated.result()


def finish_step(run: Run) -> bool:
    """Save, evaluate and log, in the order that survives a crash. Returns whether `on_step` asks the run to stop."""
    step, metrics, best = run.progress.step, run.progress.unlogged or {}, run.progress.best
    is_first, is_last = step == run.stages.first_step, step == run.config.steps
    save_is_due = step == 0 or (run.config.checkpoint.every > 0 and step % run.config.checkpoint.every == 0)
    if run.evaluator.is_due(step, run.stages.first_step, run.config.steps):
        save(run, save_is_due or is_last, wait=is_last)  # first, so that a crash in the evaluation costs no training
        evaluation = run.evaluator.evaluate(step)
        if run.trackers:
            log(run, "log_held_out", held_out_rows(evaluation.prompts))
            log(run, "log_held_out_rewards", rewards_by_prompt(evaluation.prompts))
        metrics = metrics | evaluation.metrics
        best = _best_after(step, metrics, run.config.checkpoint.best_metric, best)
    if metrics:
        log(run, "log_metrics", metrics)
    run.progress = replace(run.progress, unlogged=None, best=best)
    stop = bool(not is_first and run.on_step and _call_back(run.on_step, {"step": step, **metrics}, run.stages.sharder))
    save(run, save_is_due or (best is not None and best.step == step))
    return stop


def log(run: Run, method: str, values: object) -> None:
    """Call that method of every `Tracker`."""
    for tracker in run.trackers:
        try:
            getattr(tracker, method)(run.progress.step, values)
        except Exception as error:  # no log is worth a step
            run.warn(f"{type(tracker).__name__} failed to log, and the run goes on: {error!r}")


def save(run: Run, is_due: bool, wait: bool = False) -> None:
    """Start a checkpoint if one is due, and raise if an earlier one could not be written."""
    if run.checkpoints:
        run.checkpoints.check()
        if is_due:
            run.checkpoints.save(run.progress)
        run.checkpoints.check(wait)


def save_last(run: Run) -> None:
    """Leave the run's newest step on the disk."""
    run.stages.sampler.unload()
    save(run, is_due=True, wait=True)
    run.stages.ranks.barrier()  # a launcher kills the other ranks once one has ended with an error


def _best_after(step: int, metrics: Metrics, wanted: str | None, best: Best | None) -> Best | None:
    """The starting model competes too, though it has no checkpoint."""
    if not wanted:
        return None
    name = wanted.removeprefix("-")
    if name not in metrics and not best:
        known = [each for each in metrics if f"{each}/stderr" in metrics]
        failure = ScoringFailed if step > 0 else UserError  # the first saves the steps so far
        raise failure(f"checkpoint.best: there is no '{name}'.{suggestion(name, known)} There are {', '.join(known)}.")
    value = metrics.get(name)
    if value is not None and Best(wanted, step, value).beats(best):
        return Best(wanted, step, value)
    return best


def _call_back(on_step: OnStep, row: Metrics, sharder: RolloutSharder) -> bool:
    answer = None
    failure: BaseException | None = None
    try:
        with breaking_off(sharder.stop.interruption):
            answer = on_step(row) if sharder.ranks.is_main else None
    except Interrupted as error:
        failure = error
    except Exception as error:
        failure = CallbackFailed(f"on_step raised:\n{users_traceback(error)}")
    sharder.stop_together(failure)
    return any(sharder.ranks.all_gather(bool(answer)))
