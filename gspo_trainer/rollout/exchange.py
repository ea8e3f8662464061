"""Where the ranks meet after a draw: to agree on whether to go on, and to give each other their groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.draws import Draw
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.signals import Interrupted, StopRequest
from gspo_trainer.types import ScoredGroup


@dataclass(frozen=True)
class Exchange:
    """All ranks call each method together."""

    ranks: Ranks
    stop: StopRequest

    @contextmanager
    def stopping_together(self) -> Iterator[None]:
        """If one rank gets a signal or fails inside this context, all raise at its end, and so can save together."""
        own_failure = None
        try:
            yield
        except Interrupted:
            pass  # `self.stop` holds the signal
        except StepFailed as error:
            own_failure = error.with_traceback(None)  # which frees what the failed work held
            own_failure.__context__ = None
        outcomes = self.ranks.gather((self.stop.number, own_failure))
        if signal_number := max(number for number, _ in outcomes):
            raise Interrupted(signal_number)
        for _, failure in outcomes:
            if failure:
                raise failure

    def gather(self, draw: Draw, own_groups: list[ScoredGroup]) -> list[ScoredGroup]:
        """Every rank's groups, in the draw's order."""
        return self.ranks.join_shares(own_groups)
