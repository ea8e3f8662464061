"""All that happens between two steps: logging, evaluating and saving, in the order that survives a crash."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from gspo_trainer.errors import CallbackFailed, ScoringFailed, StepFailed, UserError, suggestion
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.runtime.signals import Interrupted, breaking_off
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.formats import Progress
from gspo_trainer.tracking.logs import held_out_rows, rewards_by_prompt, training_rows
from gspo_trainer.types import Best, Metrics, OnStep, Step, Tracker
from gspo_trainer.user_code import users_traceback


@dataclass
class Journal:
    """Keeps the record of a run. All ranks call each method together."""

    trackers: Sequence[Tracker]  # empty except on rank 0
    evaluator: Evaluator
    checkpoints: Checkpoints
    steps: int
    minibatches: int
    drawn_after: Callable[[int], dict[str, int]]
    warn: Callable[[str], None]
    _progress: Progress
    on_step: OnStep | None = None
    is_asked_to_stop: bool = False  # by `on_step`

    @property
    def step(self) -> int:
        """The last whole step."""
        return self._progress.step

    @property
    def best(self) -> Best | None:
        """The best step so far in the metric that `checkpoint.best` names now."""
        best = self._progress.best
        return best if best and best.metric == self.checkpoints.config.best_metric else None

    def log(self, step: Step) -> None:
        """Write the step's samples, evaluate if it is time to, and write the step's row."""
        drawn = self.drawn_after(step.number)
        self._progress = replace(self._progress, step=step.number, unlogged=step.metrics, drawn=drawn)
        self._tell(lambda tracker: tracker.log_samples(step.number, training_rows(step, self.minibatches)))
        self._write_row(step.metrics)

    def catch_up(self) -> None:
        """Write the row that is still owed: step 0's, or that of a step whose evaluation was cut short."""
        if self._progress.unlogged is not None:
            self._write_row(self._progress.unlogged)
            self.save_if_due()

    def save_if_due(self) -> None:
        """Save a checkpoint every `checkpoint.every` steps, and of each step that is the best so far."""
        self.checkpoints.check()
        if self.checkpoints.is_due(self.step) or (self.best and self.best.step == self.step):
            self.checkpoints.save(self._progress)

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Save when the context ends, or when it is stopped while the weights are those of a whole step."""
        try:
            yield
        except (Interrupted, StepFailed):
            self._save_last()
            raise
        except Exception:
            with suppress(Exception):  # a checkpoint that is on its way may still arrive
                self.checkpoints.check(wait=True)
            raise
        self._save_last()

    def _tell(self, log: Callable[[Tracker], None]) -> None:
        for tracker in self.trackers:
            try:
                log(tracker)
            except Exception as error:  # no log is worth a step
                self.warn(f"{type(tracker).__name__} failed to log, and the run goes on: {error!r}")

    def _save_last(self) -> None:
        self.evaluator.sampler.unload()
        self.checkpoints.save(self._progress)
        self.checkpoints.check(wait=True)
        self.evaluator.exchange.ranks.barrier()  # a launcher kills the other ranks once one has ended with an error

    def _write_row(self, metrics: Metrics) -> None:
        best = self.best
        if self.evaluator.is_due(self.step, self.steps):
            metrics = metrics | self._evaluate()
            best = self._best_after(metrics)
        if metrics:
            self._tell(lambda tracker: tracker.log_metrics(self.step, metrics))
        self._progress = replace(self._progress, unlogged=None, best=best)
        if self.on_step and self.step:
            self._call_back(self.on_step, metrics)

    def _evaluate(self) -> Metrics:
        if self.checkpoints.is_due(self.step) or self.step == self.steps:
            self.checkpoints.save(self._progress)  # first, so that a crash in the evaluation costs no training
            self.checkpoints.check(wait=self.step == self.steps)
        evaluation = self.evaluator.evaluate(self.step)
        self._tell(lambda tracker: tracker.log_held_out(self.step, held_out_rows(evaluation.prompts)))
        self._tell(lambda tracker: tracker.log_held_out_rewards(self.step, rewards_by_prompt(evaluation.prompts)))
        return evaluation.metrics

    def _best_after(self, metrics: Metrics) -> Best | None:
        """The starting model competes too, as step 0, though it has no checkpoint."""
        wanted = self.checkpoints.config.best_metric
        if not wanted:
            return None
        name = wanted.removeprefix("-")
        if name not in metrics and not self.best:
            known = [each for each in metrics if f"{each}/stderr" in metrics]
            failure = ScoringFailed if self.step else UserError  # the first saves the steps so far
            raise failure(
                f"checkpoint.best: there is no '{name}'.{suggestion(name, known)} There are {', '.join(known)}."
            )
        value = metrics.get(name)
        if value is not None and Best(wanted, self.step, value).beats(self.best):
            return Best(wanted, self.step, value)
        return self.best

    def _call_back(self, on_step: OnStep, metrics: Metrics) -> None:
        exchange = self.evaluator.exchange
        answer = None
        with exchange.stopping_together(), breaking_off(exchange.stop.interruption):
            try:
                if exchange.ranks.is_main:
                    answer = on_step({"step": self.step, **metrics})
            except Exception as error:
                raise CallbackFailed(f"on_step raised:\n{users_traceback(error)}") from None
        self.is_asked_to_stop = any(exchange.ranks.gather(bool(answer)))
