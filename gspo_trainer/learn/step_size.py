"""The size of a step: the KL from the old policy to the new one, per sampled token, on a few of the step's responses.

Whole distributions are compared. The sampled tokens alone would give a far noisier estimate, and a biased one, because
the step has trained on them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.model.packing import shared_opening
from gspo_trainer.model.policy import Policy
from gspo_trainer.types import Episode, Group, MicroBatch, Segment

SHARE_OF_TOKENS = 1 / 12  # of the step's, that the probe's passes take
MOST_RESPONSES = 16
MOST_POSITIONS = 512  # each has a whole vocabulary of logits
LIKELIEST = 256  # tokens that are compared one by one. The others count as one token


class KlProbe:
    """Made before a step's updates, it remembers the old policy. All ranks make it, and measure, together."""

    @torch.no_grad()
    def __init__(self, policy: Policy, passes: PassRunner, temperature: float, groups: Sequence[Group]) -> None:
        self._policy = policy
        self._passes = passes
        self._temperature = temperature
        self._minibatch = passes.planned_as_one(probe_groups(groups) if passes.ranks.is_main else [])
        self._likeliest: list[Tensor] = []  # for each of this rank's positions
        self._old: list[Tensor] = []
        for likeliest, old in passes.run(self._minibatch, self._old_distributions):
            self._likeliest += likeliest
            self._old += old

    @torch.no_grad()
    def kl(self) -> float:
        """From the old policy to the weights as they are now. It is infinite if they are broken."""
        by_position: list[float] = []

        def compare(batch: MicroBatch) -> None:
            new = self._distributions(batch)
            if len(new):
                own = slice(len(by_position), len(by_position) + len(new))
                new = _coarse(new, torch.stack(self._likeliest[own]))
                by_position.extend(divergence(torch.stack(self._old[own]), new).tolist())

        self._passes.run(self._minibatch, compare, start_over=by_position.clear)
        values = [value for own in self._passes.ranks.gather(by_position) for value in own]
        kl = math.fsum(values) / max(len(values), 1)
        return math.inf if math.isnan(kl) else kl

    def _old_distributions(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        distributions = self._distributions(batch)
        likeliest = distributions.topk(min(LIKELIEST, distributions.shape[1] - 1)).indices
        return likeliest, _coarse(distributions, likeliest)

    def _distributions(self, batch: MicroBatch) -> Tensor:
        distributions = self._policy.distributions(batch.subgroups, self._temperature)
        return distributions[:0] if batch.filler else distributions


def divergence(old: Tensor, new: Tensor) -> Tensor:
    """KL(old || new) for each row of log-probs, as a sum of terms that are not negative and so cannot cancel."""
    old, new = old.double(), new.double()
    terms = new.exp() - old.exp() * (1 + new - old)
    return torch.where(old.isneginf(), new.exp(), terms).clamp(min=0).sum(-1)


def _coarse(distributions: Tensor, likeliest: Tensor) -> Tensor:
    others = distributions.scatter(1, likeliest, -math.inf).logsumexp(1, keepdim=True)
    return torch.cat([distributions.gather(1, likeliest), others], 1)


def probe_groups(groups: Sequence[Group]) -> list[Group]:
    """One response each from groups all over the step, flat or not, with only the positions to compare as sampled."""
    firsts = [group.episodes[0].segments[0] for group in groups]
    opening = shared_opening(firsts[0].prompt_ids, firsts[-1].prompt_ids)  # which a pass computes once
    prompt_tokens = sum(max(len(first.prompt_ids) - opening, 1) for first in firsts)
    step_tokens = prompt_tokens + sum(len(response.ids) for group in groups for response in group.responses)
    tokens_each = (prompt_tokens + sum(len(first.response.ids) for first in firsts)) / len(groups)
    wanted = min(math.ceil((SHARE_OF_TOKENS * step_tokens + opening) / tokens_each), MOST_RESPONSES, len(groups))
    chosen = [number * len(groups) // wanted for number in range(wanted)]

    stride = math.ceil(sum(firsts[index].response.sampled_count for index in chosen) / MOST_POSITIONS)
    position = count()
    probe = []
    for index in chosen:
        response = firsts[index].response
        response = replace(response, sampled=[each and next(position) % stride == 0 for each in response.sampled])
        if response.sampled_count:
            episode = Episode([Segment(firsts[index].prompt_ids, response)], "", False)
            probe.append(Group(groups[index].prompt, [episode]))
    return probe
