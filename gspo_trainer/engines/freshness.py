"""Stops a run whose engine samples from other weights than the trainer's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gspo_trainer.engines.generation import generate
from gspo_trainer.errors import StepFailed
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.holders import Holders
from gspo_trainer.types import Request, Sampling, Sequences, Subgroup, responses_in

# The largest mean gap a token that two implementations' rounding explains, at temperature 1.
STALE_GAPS = {"fp32": 0.005, "fp16": 0.03, "bf16": 0.15}
TRIAL_RESPONSES, TRIAL_TOKENS = 8, 32  # on each rank


@dataclass
class FreshnessCheck:
    """Compares an outside engine's log-probs with the trainer's, whenever the engine has been given new weights.

    It has responses of its own: a step's may be truncated by `top_p`, or be scored after the policy has moved on.
    """

    policy: Policy
    ranks: Holders
    limit: float

    def try_engine(self, engine: Sequences, prompt_ids: list[int], temperature: float) -> None:
        """Sample a few short responses, and check them. All ranks call this together."""
        request = Request(prompt_ids, seeds=list(range(TRIAL_RESPONSES)))
        (responses,) = generate(engine, [request], Sampling(TRIAL_TOKENS, temperature, stop_ids=frozenset()))
        self([Subgroup(prompt_ids, responses)], temperature)

    @torch.no_grad()
    def __call__(self, subgroups: Sequence[Subgroup], temperature: float) -> None:
        """Raise if the responses are not the policy's. All ranks call this together, each with its own engine's."""
        responses = responses_in(subgroups)
        gaps = self.policy(subgroups, temperature) - sampler_logprobs(responses, self.policy.device)
        own_gap = gaps[response_mask(responses, gaps.device)].abs().mean().nan_to_num(torch.inf).item()
        gap = max(self.ranks.gather(own_gap))
        limit = self.limit / min(temperature, 1.0)
        if gap > limit:
            raise StepFailed(
                f"vLLM's log-probs differ from the trainer's by {gap:.2g} per token, and rounding explains "
                f"{limit:.2g}: its weights are stale, or it computes this model differently. "
                "Nothing was trained on its responses. "
                "Set rollout.engine=native, or raise vllm.max_gap to accept the gap."
            )
