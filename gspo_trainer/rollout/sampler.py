"""From prompts to groups: which rank samples which responses of a request, and where the ranks meet afterwards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.weight_sync import WeightSync
from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.episodes import EpisodeRunner, run_episodes
from gspo_trainer.rollout.schedule import GroupRequest, RolloutRequest
from gspo_trainer.runtime.out_of_memory import OutOfMemory, is_out_of_memory, out_of_memory_message
from gspo_trainer.runtime.signals import Interrupted, StoppedAtOnce, StopRequest
from gspo_trainer.types import Engine, Group, ModelInput, Prompt, ScoredGroup, StartPhase, episodes_in

STOPS = (Interrupted, StepFailed)  # after these the weights are whole, so the ranks can agree to stop and save


@dataclass(frozen=True)
class Sampler:
    """Runs a request's episodes on the right version of the weights. All ranks call each method together."""

    engine: Engine | None  # None on a rank that only trains
    weights: WeightSync
    runners: Mapping[str, EpisodeRunner]  # by the name of the task
    sharder: RolloutSharder
    start_phase: StartPhase

    def sample(self, request: RolloutRequest) -> list[Group]:
        """The groups of the request that this rank is to score."""
        if not self.sharder.splits(request):
            return self._sample_own_groups(request)
        pieces, failure = [], None
        try:
            pieces = self._sample_own_groups(request)
        except STOPS as error:
            failure = error
        self.sharder.stop_together(failure, among=self.sharder.ranks.samplers)
        return self.sharder.whole_groups(request, pieces)

    def load(self, request: RolloutRequest) -> None:
        """Give the engine the request's weights, unless it has them already."""
        try:
            self.weights.push(request.weights_step)
        except (OutOfMemory, RuntimeError, MemoryError) as error:
            raise self._explained(error, request) from None

    def unload(self) -> None:
        """Free the engine's memory."""
        self.weights.release()

    def _sample_own_groups(self, request: RolloutRequest) -> list[Group]:
        share = self.sharder.own_groups(request)
        advance = self.start_phase(_phase(request), sum(len(group.seeds) for group in share))
        self.load(request)
        if self.engine is None:
            return []
        try:
            return run_episodes(self.runners, self.engine, share, request.sampling, advance, self.sharder.stop)
        except (OutOfMemory, RuntimeError, MemoryError) as error:
            raise self._explained(error, request) from None

    def _explained(self, error: Exception, request: RolloutRequest) -> Exception:
        """With several ranks, only an engine knows which of its work involves no other, and so lets the run save."""
        if isinstance(error, OutOfMemory) or (self.sharder.ranks.count == 1 and is_out_of_memory(error)):
            return StepFailed(out_of_memory_message(_phase(request)))
        return error


@dataclass(frozen=True)
class RolloutSharder:
    """Groups go to the sampling ranks in turn, and each is scored whole by the rank that it went to."""

    ranks: Ranks
    stop: StopRequest
    may_split_groups: bool = False

    def splits(self, request: RolloutRequest) -> bool:
        """With fewer groups than ranks, each rank samples an equal run of the responses."""
        samplers = self.ranks.samplers
        return self.may_split_groups and samplers.is_member and len(request.groups) < samplers.count

    def own_groups(self, request: RolloutRequest) -> list[GroupRequest]:
        """What this rank samples."""
        samplers = self.ranks.samplers
        if not samplers.is_member:
            return []
        if not self.splits(request):
            return request.groups[samplers.rank :: samplers.count]
        size = len(request.groups[0].seeds)
        responses = size * len(request.groups)
        start, stop = (responses * rank // samplers.count for rank in (samplers.rank, samplers.rank + 1))
        pieces = []
        for index, group in enumerate(request.groups):
            if seeds := group.seeds[max(start - index * size, 0) : max(stop - index * size, 0)]:
                pieces.append(replace(group, seeds=seeds, first_seed=group.group_seed))
        return pieces

    def whole_groups(self, request: RolloutRequest, sampled: list[Group]) -> list[Group]:
        """The split groups for this rank to score. A batch reward may compare a group's responses, so it needs all."""
        pieces = {asked.position: piece for asked, piece in zip(self.own_groups(request), sampled, strict=True)}
        groups = []
        for rank, asked in enumerate(request.groups):
            if received := list(filter(None, self.ranks.samplers.gather(pieces.get(asked.position), rank))):
                groups.append(Group(received[0].prompt, episodes_in(received)))
        return groups

    def gather(self, request: RolloutRequest, scored: list[ScoredGroup]) -> list[ScoredGroup]:
        """Every rank's groups, in the request's order. Only rank 0 gets their tokens; the others get their scores."""
        samplers = self.ranks.samplers
        shares = self.ranks.gather(scored)[samplers.members[0] :]
        groups = []
        for index in range(len(request.groups) if self.ranks.is_main else 0):
            groups.append(shares[index % samplers.count][index // samplers.count])
        outlines = self.ranks.broadcast_object(list(map(_outline, groups)))
        return groups or outlines

    def stop_together(
        self, failure: BaseException | None, heeds_signals: bool = True, among: Communicator | None = None
    ) -> None:
        """If any rank has failed or got a signal, all raise, and so can save together."""
        if isinstance(failure, StoppedAtOnce):
            raise failure
        if failure:
            failure.__traceback__ = failure.__context__ = None  # which frees what the failed work held
        if isinstance(failure, Interrupted):
            failure = None  # some rank's `stop` holds the signal
        outcomes = (among or self.ranks).all_gather((self.stop.number if heeds_signals else 0, failure))
        if signal_number := max(number for number, _ in outcomes):
            raise Interrupted(signal_number)
        for _, failure in outcomes:
            if failure:
                raise failure


def _outline(group: ScoredGroup) -> ScoredGroup:
    prompt = Prompt(ModelInput([]), "", "", None, {}, group.prompt.row_index, group.prompt.task)
    return ScoredGroup(prompt, [], group.scores)


def _phase(request: RolloutRequest) -> str:
    return "sampling" if request.training else "evaluating"
