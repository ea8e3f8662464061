"""Group Sequence Policy Optimization (Zheng et al. 2025, arXiv 2507.18071) as pure functions.

Shapes: N responses, padded to T tokens. `mask` [N, T] is true at sampled tokens; what stands at
the other positions is ignored. Each objective gives one term a response, and J is their mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

STD_EPSILON = 1e-6
# exp(20) dwarfs any clip range, and its square still fits the fp32 gradient norm.
MAX_LOG_RATIO = 20.0


class Clip(NamedTuple):
    """How far the ratio may fall below 1, and rise above it."""

    low: float
    high: float


class Terms(NamedTuple):
    """What an objective gives for each response."""

    objective: Tensor  # [N], to be maximised
    clipped_low: Tensor  # [N, T], tokens with A < 0 whose ratio fell below the range
    clipped_high: Tensor  # [N, T], tokens with A > 0 whose ratio rose above it


def group_advantages(rewards: Tensor) -> Tensor:
    """A_i = (r_i - mean r) / (std r + 1e-6) over one group's rewards [G]; NaN marks an unscored response."""
    scored = rewards[~rewards.isnan()]
    # The mean of equal floats can differ from them by rounding, so a flat group is found by comparing.
    if len(scored) < 2 or scored.min() == scored.max():
        return torch.zeros_like(rewards)
    return ((rewards - scored.mean()) / (scored.std() + STD_EPSILON)).nan_to_num(nan=0.0)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    """mean_t: the mean over each response's sampled tokens."""
    return torch.where(mask, values, 0).sum(-1) / mask.sum(-1)


def bounded_exp(log_ratio: Tensor) -> Tensor:
    """exp, with its value and gradient held at exp(MAX_LOG_RATIO) beyond that point."""
    fixed = log_ratio.detach()
    return (fixed.clamp(max=MAX_LOG_RATIO) + (log_ratio - fixed)).exp()


def sequence_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """s_i = exp(mean_t [log pi(y_it) - log pi_old(y_it)])."""
    return bounded_exp(token_mean(logprobs - old_logprobs, mask))


def token_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor) -> Tensor:
    """r_it = pi(y_it) / pi_old(y_it), which the baselines use in place of s_i."""
    return bounded_exp(torch.where(mask, logprobs - old_logprobs, 0))


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor, Tensor]:
    """min(s A, clip(s) A), and where it is clipped from below and from above.

    Written as a choice rather than with `minimum` and `clamp`, so that the subgradient on a
    boundary is A by construction and not by a library's way of breaking ties.
    """
    low = (advantages < 0) & (ratio < 1 - clip.low)
    high = (advantages > 0) & (ratio > 1 + clip.high)
    held = ratio.detach().clamp(1 - clip.low, 1 + clip.high)
    return torch.where(low | high, held, ratio) * advantages, low, high


def gspo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    """One ratio and one clip decision a response; `advantages` is [N]. With [N, T] this is the token form."""
    if advantages.ndim == 2:
        return gspo_token(logprobs, old_logprobs, advantages, mask, clip)
    objective, low, high = clipped_surrogate(sequence_ratio(logprobs, old_logprobs, mask), advantages, clip)
    return Terms(objective, low[:, None] & mask, high[:, None] & mask)


def gspo_token(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    """s_it = sg[s_i] pi(y_it) / sg[pi(y_it)]; `advantages` is [N] or [N, T]."""
    ratio = sequence_ratio(logprobs, old_logprobs, mask).detach()[:, None]
    return _token_terms(ratio * torch.where(mask, logprobs - logprobs.detach(), 0).exp(), advantages, mask, clip)


def grpo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    """The paper's baseline: one ratio and one clip decision a token."""
    return _token_terms(token_ratio(logprobs, old_logprobs, mask), advantages, mask, clip)


def _token_terms(ratio: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    objective, low, high = clipped_surrogate(ratio, advantages.reshape(len(mask), -1), clip)
    return Terms(token_mean(objective, mask), low & mask, high & mask)


def teacher_advantages(advantages: Tensor, teacher_logprobs: Tensor, old_logprobs: Tensor, coef: Tensor) -> Tensor:
    """A_it = A_i + coef sg[log pi_teacher(y_it) - log pi_old(y_it)], with a `coef` for each response."""
    return advantages[:, None] + coef[:, None] * (teacher_logprobs - old_logprobs).detach()


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """mean_t [q - log q - 1] with q = pi_ref / pi: a non-negative estimate of KL(pi || pi_ref) a token."""
    log_q = torch.where(mask, reference_logprobs - logprobs, 0)
    return token_mean(bounded_exp(log_q) - log_q - 1, mask)


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """w_it = min(pi_old(y_it) / pi_sampler(y_it), cap), for a sampler that only approximates the old policy."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)


Objective = Callable[[Tensor, Tensor, Tensor, Tensor, Clip], Terms]
OBJECTIVES: dict[str, Objective] = {"gspo": gspo, "gspo_token": gspo_token, "grpo": grpo}
