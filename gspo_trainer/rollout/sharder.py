"""Who samples which responses of a draw, and where the ranks meet afterwards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from gspo_trainer.distributed.communicator import Team
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.schedule import Draw, GroupOrder
from gspo_trainer.runtime.signals import Interrupted, StoppedAtOnce, StopRequest
from gspo_trainer.types import Group, Prompt, ScoredGroup, episodes_in


@dataclass(frozen=True)
class Exchange:
    """Groups are dealt to the sampling ranks in turn, and each is scored whole by the rank that it was dealt to."""

    ranks: Ranks
    stop: StopRequest
    may_split_groups: bool = False

    def own_orders(self, draw: Draw) -> list[GroupOrder]:
        """What this rank samples. With fewer groups than ranks, each rank gets an equal run of the responses."""
        samplers = self.ranks.samplers
        if not samplers.is_member:
            return []
        if not self._splits(draw):
            return draw.orders[samplers.rank :: samplers.count]
        size = len(draw.orders[0].seeds)
        start, stop = (size * len(draw.orders) * rank // samplers.count for rank in (samplers.rank, samplers.rank + 1))
        pieces = []
        for index, order in enumerate(draw.orders):
            if seeds := order.seeds[max(start - index * size, 0) : max(stop - index * size, 0)]:
                pieces.append(replace(order, seeds=seeds))
        return pieces

    @contextmanager
    def sampling(self, draw: Draw) -> Iterator[None]:
        """Wrap the sampling of `own_orders`. If `whole_groups` must talk to other ranks, they fail together first."""
        if self._splits(draw):
            with self._together(self.ranks.samplers):
                yield
        else:
            yield

    def whole_groups(self, draw: Draw, sampled: list[Group]) -> list[Group]:
        """The groups for this rank to score. A batch reward may compare a group's responses, so it needs them all."""
        if not self._splits(draw):
            return sampled
        pieces = {order.position: piece for order, piece in zip(self.own_orders(draw), sampled, strict=True)}
        groups = []
        for scorer, order in enumerate(draw.orders):
            if received := list(filter(None, self.ranks.samplers.collect(pieces.get(order.position), scorer))):
                groups.append(Group(received[0].prompt, episodes_in(received)))
        return groups

    def stopping_together(self) -> AbstractContextManager[None]:
        """If one rank gets a signal or fails inside this context, all raise at its end, and so can save together."""
        return self._together(self.ranks)

    def failing_together(self) -> AbstractContextManager[None]:
        """The same for failures alone. A signal must wait until the step that has been trained is on record."""
        return self._together(self.ranks, heeds_signals=False)

    def gather(self, draw: Draw, own_groups: list[ScoredGroup]) -> list[ScoredGroup]:
        """Every rank's groups, in the draw's order. Only rank 0 gets their tokens; the others get their scores."""
        samplers = self.ranks.samplers
        shares = self.ranks.collect(own_groups)[samplers.members[0] :]
        groups = []
        for index in range(len(draw.orders) if self.ranks.is_main else 0):
            groups.append(shares[index % samplers.count][index // samplers.count])
        outlines = self.ranks.from_main(lambda: list(map(_outline, groups)))
        return groups or outlines

    def _splits(self, draw: Draw) -> bool:
        samplers = self.ranks.samplers
        return self.may_split_groups and samplers.is_member and len(draw.orders) < samplers.count

    @contextmanager
    def _together(self, team: Team, heeds_signals: bool = True) -> Iterator[None]:
        own_failure = None
        try:
            yield
        except StoppedAtOnce:
            raise
        except Interrupted:
            pass  # some rank's `stop` holds the signal
        except StepFailed as error:
            own_failure = error.with_traceback(None)  # which frees what the failed work held
            own_failure.__context__ = None
        outcomes = team.gather((self.stop.number if heeds_signals else 0, own_failure))
        if signal_number := max(number for number, _ in outcomes):
            raise Interrupted(signal_number)
        for _, failure in outcomes:
            if failure:
                raise failure


def _outline(group: ScoredGroup) -> ScoredGroup:
    return ScoredGroup(Prompt([], "", "", None, {}, task=group.prompt.task), [], group.scores)
