"""`rollout.lag=1`: makes a step's first draw while the step before it trains, and keeps it until it is needed."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.schedule import Draw
from gspo_trainer.runtime.device_lock import DeviceTurns
from gspo_trainer.runtime.signals import Interrupted
from gspo_trainer.runtime.timer import Stopwatch
from gspo_trainer.types import Metrics, ScoredGroup

SampleAndScore = Callable[[Draw, Stopwatch], list[ScoredGroup]]


class _Early(NamedTuple):
    groups: Future[list[ScoredGroup]]
    clock: Stopwatch


@dataclass
class Lookahead:
    """The user's code stays on the main thread, where it can be interrupted. The update goes to another.

    Meanwhile only the update talks to the ranks that train, so the two threads cannot confuse their messages.
    """

    sampler: Sampler
    turns: DeviceTurns
    _early: _Early | None = None

    def overlap(self, update: Callable[[], Metrics], draw: Draw, sample_and_score: SampleAndScore) -> Metrics:
        """The update's result. A failure of the draw belongs to the next step, so this one still ends whole."""
        self._early = groups, clock = _Early(Future(), Stopwatch(self.sampler.exchange.ranks))
        try:
            with clock.phase("sample"):
                self.sampler.load(draw)
        except StepFailed as error:
            groups.set_exception(error)
            return update()
        with self.turns.updating(update) as updated:
            try:
                groups.set_result(sample_and_score(draw, clock))
            except (Interrupted, StepFailed) as error:
                groups.set_exception(error)
        return updated.result()

    def groups_of(self, draw: Draw, clock: Stopwatch, sample_and_score: SampleAndScore) -> list[ScoredGroup]:
        """This rank's scored groups of the draw: those that were made early, or else new ones."""
        early, self._early = self._early, None
        if early is None:
            return sample_and_score(draw, clock)
        clock.seconds.update(early.clock.seconds)
        return early.groups.result()
