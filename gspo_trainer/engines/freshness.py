"""Stops a run whose engine samples from other weights than the trainer's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gspo_trainer.errors import StepFailed
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.types import Group, Subgroup, responses_in

# The largest mean gap a token that two implementations' rounding explains, at temperature 1.
STALE_GAPS = {"fp32": 0.005, "fp16": 0.03, "bf16": 0.15}
CHECKED_TOKENS = 256  # of responses, on each rank


@dataclass
class FreshnessCheck:
    """Compares an outside engine's log-probs with the trainer's, on a few tokens of every draw.

    It has a pass of its own, because garbled responses make flat groups, which training skips.
    """

    policy: Policy
    ranks: Ranks
    limit: float

    @torch.no_grad()
    def __call__(self, groups: Sequence[Group], temperature: float) -> None:
        """All ranks call this together, with all groups, and each looks at some that its own engine sampled."""
        temperature = temperature or 1.0  # greedy sampling reports the plain softmax
        subgroups = _openings(self.ranks.own_share(groups) or groups[:1])
        responses = responses_in(subgroups)
        gaps = self.policy(subgroups, temperature) - sampler_logprobs(responses, self.policy.device)
        own_gap = gaps[response_mask(responses, gaps.device)].abs().mean().nan_to_num(torch.inf).item()
        gap = max(self.ranks.gather(own_gap))
        limit = self.limit / min(temperature, 1.0)
        if gap > limit:
            raise StepFailed(
                f"vLLM's log-probs differ from the trainer's by {gap:.2g} per token, and rounding explains "
                f"{limit:.2g}: its weights are stale, or it computes this model differently. "
                "Nothing was trained on these responses. "
                "Set rollout.engine=native, or raise vllm.max_gap to accept the gap."
            )


def _openings(groups: Sequence[Group]) -> list[Subgroup]:
    """The start of one response a group, for up to four groups."""
    subgroups = []
    room = CHECKED_TOKENS
    for group in groups[:4]:
        firsts = [episode.segments[0] for episode in group.episodes]
        longest = max(firsts, key=lambda segment: len(segment.response.ids))
        if room > 0:
            subgroups.append(Subgroup(longest.prompt_ids, [longest.response.first(room)]))
        room -= len(longest.response.ids)
    return subgroups
