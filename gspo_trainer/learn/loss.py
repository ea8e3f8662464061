"""The loss of one pass: the objective of `gspo.py`, and the terms that a config adds to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import OBJECTIVES, Clip, importance_weights, kl_penalty
from gspo_trainer.learn.tally import Tally, objective_tally
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.routers import Routing, balance_loss
from gspo_trainer.types import MicroBatch


@dataclass(frozen=True)
class PassLoss:
    """A pass's loss, summed over its responses, each weighted by its share of its episode."""

    surrogate: Tensor  # it has the loss's gradient, though not its value
    has_gradient: bool  # false if every response is clipped, so that there is nothing to do in a backward pass
    tally: Tally


def pass_loss(config: GspoConfig, batch: MicroBatch, logprobs: Tensor, routings: Sequence[Routing]) -> PassLoss:
    """The loss for a batch that has its old log-probs, from the policy's log-probs and its routers' work."""
    shares = logprobs.new_tensor(batch.shares)
    slope, tally = _slope(config, batch, logprobs, shares)
    surrogate = (slope * logprobs).sum()
    if not config.router_coef:
        return PassLoss(surrogate, bool(slope.ne(0).any()), tally)
    balance = (shares * balance_loss(routings, batch.responses)).sum()
    router_term = config.router_coef * balance
    return PassLoss(surrogate + router_term, True, tally + Tally.of(router_loss=balance, loss=router_term))


def _slope(config: GspoConfig, batch: MicroBatch, logprobs: Tensor, shares: Tensor) -> tuple[Tensor, Tally]:
    """d loss / d logprobs."""
    logprobs = logprobs.detach().requires_grad_()  # or FSDP would take this for the model's backward pass
    device = logprobs.device
    mask = response_mask(batch.responses, device)
    old_logprobs = sampler_logprobs(batch.responses, device) if config.old_logprobs == "engine" else batch.old_logprobs
    assert old_logprobs is not None
    advantages = logprobs.new_tensor(batch.advantages)

    objective = OBJECTIVES[config.objective]
    terms = objective(logprobs, old_logprobs, advantages, mask, Clip(*config.clip_range()))
    loss = -(shares * terms.objective).sum()
    tally = Tally()
    if batch.reference_logprobs is not None:
        kl = (shares * kl_penalty(logprobs, batch.reference_logprobs, mask)).sum()
        loss = loss + config.kl_coef * kl
        tally += Tally.of(kl=kl)
    tally += objective_tally(loss, terms, logprobs - old_logprobs, mask, shares)

    (slope,) = torch.autograd.grad(loss, logprobs)
    if config.importance_cap:
        weights = importance_weights(old_logprobs, sampler_logprobs(batch.responses, device), config.importance_cap)
        slope = slope * weights
        tally += Tally.of(capped_tokens=(weights.eq(config.importance_cap) & mask).sum())
    return slope, tally
