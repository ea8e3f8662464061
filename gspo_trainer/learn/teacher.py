"""A frozen model that gives its log-prob to each token that the policy has sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.runtime.out_of_memory import OutOfMemory
from gspo_trainer.types import Episode, Group, MicroBatch, ModelInput, Segment, TeacherScores

# For a token that the teacher cannot write, as where the policy's vocabulary has more padding than its own.
IMPOSSIBLE = -30.0


@dataclass
class Teacher:
    """It has passes of its own, because its fast paths may differ from the policy's. All trainers call it together."""

    passes: PassRunner
    coefs: Mapping[str, float]  # by the name of each task that it teaches
    _parked: dict[Tensor, Tensor] = field(default_factory=dict)  # each weight's values, on the host

    def park(self) -> None:
        """Keep the weights on the host from now on, except while it scores."""
        for weight in self.passes.policy.parameters():
            if weight not in self._parked:
                self._parked[weight] = weight.data.cpu()
            weight.data = self._parked[weight]

    @torch.no_grad()
    def scored(self, groups: Sequence[Group], temperature: float) -> list[Group]:
        """The groups, with its scores on the responses of its tasks. Only the first rank needs whole groups."""
        own = [group for group in groups if group.prompt.task in self.coefs]
        segments = [(group.prompt, each) for group in own for episode in group.episodes for each in episode.segments]
        singles = [Group(prompt, [Episode([self._readable(each)], "", False)]) for prompt, each in segments]
        if not self.passes.ranks.broadcast_object(bool(singles)):
            return list(groups)
        try:
            self._fetch()
            with self.passes.policy.rounded.unchanged():
                passes = self.passes.run(self.passes.planned_as_one(singles), partial(self._logprobs, temperature))
        finally:
            if self._parked:
                self.park()
        by_number = dict(chain(*self.passes.ranks.gather(list(chain(*passes)))))
        rows = (by_number[number] for number in range(len(singles)))

        scored = []
        for group in groups:
            if coef := self.coefs.get(group.prompt.task):
                episodes = [
                    replace(episode, segments=[self._with_scores(each, next(rows), coef) for each in episode.segments])
                    for episode in group.episodes
                ]
                group = replace(group, episodes=episodes)
            scored.append(group)
        return scored

    @property
    def _vocabulary(self) -> int:
        return len(self.passes.policy.head.weight)

    def _fetch(self) -> None:
        fits = True
        try:
            for weight, values in self._parked.items():
                weight.data = values.to(self.passes.policy.device)
        except torch.OutOfMemoryError:
            fits = False
        if not all(self.passes.ranks.all_gather(fits)):
            raise OutOfMemory("Out of memory for the teacher. Set distributed.strategy=fsdp, which shards it too.")

    def _readable(self, segment: Segment) -> Segment:
        """With token 0 for any that the teacher lacks."""
        limit = self._vocabulary
        prompt, ids = ([each if each < limit else 0 for each in own.ids] for own in (segment.prompt, segment.response))
        return Segment(ModelInput(prompt), replace(segment.response, ids=ids))

    def _logprobs(self, temperature: float, batch: MicroBatch) -> list[tuple[int, list[float]]]:
        rows = self.passes.policy(batch.subgroups, temperature).nan_to_num(torch.nan, neginf=IMPOSSIBLE).tolist()
        return [] if batch.filler else list(zip(map(int, batch.advantages), rows, strict=True))

    def _with_scores(self, segment: Segment, row: list[float], coef: float) -> Segment:
        limit, response = self._vocabulary, segment.response
        logprobs = [row[place] if token < limit else IMPOSSIBLE for place, token in enumerate(response.sampled_ids)]
        return replace(segment, response=replace(response, teacher=TeacherScores(logprobs, coef)))
