"""What researchers compare GSPO with: other objectives, advantages and weightings, as pure functions.

The three choices are independent, and the first entry of each table is the paper's. Shapes are those of `gspo.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from gspo_trainer import gspo
from gspo_trainer.gspo import STD_EPSILON, Clip, Terms, group_advantages, token_mean, token_ratio

SAPO_TAU_POSITIVE, SAPO_TAU_NEGATIVE = 1.0, 1.05


def cispo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    """sg[min(r_it, 1 + clip_high)] A log pi(y_it). A capped token counts as clipped, but keeps a gradient."""
    ratio = token_ratio(logprobs, old_logprobs, mask).detach()
    advantages = advantages.reshape(len(mask), -1)
    objective = ratio.clamp(max=1 + clip.high) * advantages * logprobs
    is_capped = (ratio > 1 + clip.high) & (advantages != 0) & mask
    return Terms(token_mean(objective, mask), torch.zeros_like(mask), is_capped)


def sapo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    """(4 / tau) sigmoid(tau (r_it - 1)) A: a smooth gate in place of the clip."""
    advantages = advantages.reshape(len(mask), -1)
    tau = torch.full_like(advantages, SAPO_TAU_NEGATIVE).masked_fill(advantages > 0, SAPO_TAU_POSITIVE)
    gate = 4 / tau * torch.sigmoid(tau * (token_ratio(logprobs, old_logprobs, mask) - 1))
    return Terms(token_mean(gate * advantages, mask), torch.zeros_like(mask), torch.zeros_like(mask))


OBJECTIVES: dict[str, gspo.Objective] = gspo.OBJECTIVES | {"cispo": cispo, "sapo": sapo}


# An advantage gets the step's rewards as [groups, G], where NaN is unscored, and each reward's unweighted values with
# its weight in each group. The values are NaN too for an unscored response, and in a task that lacks the reward.
Parts = Mapping[str, tuple[Tensor, Tensor | float]]


def standardised(rewards: Tensor, parts: Parts) -> Tensor:
    """(r - group mean) / (group std + 1e-6)."""
    return torch.stack(list(map(group_advantages, rewards)))


def centered(rewards: Tensor, parts: Parts) -> Tensor:
    """r - group mean (Dr. GRPO). As a mean of differences, it is exactly 0 in a flat group."""
    differences = rewards[:, :, None] - rewards[:, None, :]
    return differences.nanmean(-1).nan_to_num(nan=0.0)


def leave_one_out(rewards: Tensor, parts: Parts) -> Tensor:
    """r - the mean of the group's others (RLOO)."""
    scored = (~rewards.isnan()).sum(-1, keepdim=True)
    return centered(rewards, parts) * scored / (scored - 1).clamp(min=1)


def batch_scaled(rewards: Tensor, parts: Parts) -> Tensor:
    """(r - group mean) / (std of the step's rewards + 1e-6)."""
    return centered(rewards, parts) / (_spread(rewards[~rewards.isnan()]) + STD_EPSILON)


def per_reward(rewards: Tensor, parts: Parts) -> Tensor:
    """Standardise each reward in its group, take the weighted sum, and standardise that over the step (GDPO)."""
    summed = torch.zeros_like(rewards)
    for values, weight in parts.values():
        summed += weight * standardised(values, parts)
    # Its mean is 0 already. Subtracting the computed one would give flat groups a rounding error, and so a pass.
    return summed / (_spread(summed[~rewards.isnan()]) + STD_EPSILON)


def no_advantage(rewards: Tensor, parts: Parts) -> Tensor:
    """0, so that a teacher alone trains and the rewards only evaluate."""
    return torch.zeros_like(rewards)


def _spread(values: Tensor) -> Tensor | float:
    return values.std() if len(values) > 1 else 0.0


ADVANTAGES: dict[str, Callable[[Tensor, Parts], Tensor]] = {
    "group": standardised,
    "centered": centered,
    "leave_one_out": leave_one_out,
    "batch": batch_scaled,
    "per_reward": per_reward,
    "none": no_advantage,
}


def response_weights(weighting: str, lengths: Sequence[int], max_new_tokens: int) -> list[float]:
    """The weight of each response of a minibatch in mean_i, from their numbers of sampled tokens.

    A response's term is a mean over its tokens, so weighting it by its length makes all tokens weigh the same.
    """
    if weighting == "response":
        return [1.0] * len(lengths)
    unit = fmean(lengths) if weighting == "token" else max_new_tokens  # as in DAPO, or else Dr. GRPO
    return [length / unit for length in lengths]
