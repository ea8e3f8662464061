"""The loss of one pass: the objective of `gspo.py`, and the terms that a config adds to it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Clip, Objective, importance_weights, kl_penalty, token_mean
from gspo_trainer.learn.metrics import Tally, objective_tally
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.routers import Forward, balance_loss
from gspo_trainer.types import MicroBatch


@dataclass(frozen=True)
class PassLoss:
    """A pass's loss, summed over its responses, each times its weight."""

    surrogate: Tensor  # it has the loss's gradient, though not its value
    has_gradient: bool  # false if every response is clipped, so that there is nothing to do in a backward pass
    tally: Tally


def pass_loss(config: GspoConfig, objective: Objective, batch: MicroBatch, forward: Forward) -> PassLoss:
    """The loss for a batch that has its old log-probs, from what the policy's forward pass gave."""
    logprobs = forward.logprobs
    slope, tally = _slope(config, objective, batch, logprobs)
    surrogate = (slope * logprobs).sum()
    if not (config.router_coef or config.entropy_coef):
        return PassLoss(surrogate, bool(slope.ne(0).any()), tally)
    if config.router_coef:
        balance = (logprobs.new_tensor(batch.shares) * balance_loss(forward.routings, batch.responses)).sum()
        surrogate = surrogate + config.router_coef * balance
        tally += Tally.of(router_loss=balance, loss=config.router_coef * balance)
    if forward.entropies is not None:
        entropies = token_mean(forward.entropies, response_mask(batch.responses, logprobs.device))
        bonus = config.entropy_coef * (logprobs.new_tensor(batch.weights) * entropies).sum()
        surrogate = surrogate - bonus
        tally += Tally.of(loss=-bonus)
    return PassLoss(surrogate, True, tally)


def _slope(config: GspoConfig, objective: Objective, batch: MicroBatch, logprobs: Tensor) -> tuple[Tensor, Tally]:
    """d loss / d logprobs."""
    logprobs = logprobs.detach().requires_grad_()  # or FSDP would take this for the model's backward pass
    device = logprobs.device
    mask = response_mask(batch.responses, device)
    old_logprobs = sampler_logprobs(batch.responses, device) if config.old_logprobs == "engine" else batch.old_logprobs
    assert old_logprobs is not None
    advantages = logprobs.new_tensor(batch.advantages)
    shares = logprobs.new_tensor(batch.shares)
    weights = logprobs.new_tensor(batch.weights)

    terms = objective(logprobs, old_logprobs, advantages, mask, Clip(*config.clip_range()))
    loss = -(weights * terms.objective).sum()
    tally = Tally()
    if batch.reference_logprobs is not None:
        kl = kl_penalty(logprobs, batch.reference_logprobs, mask)
        loss = loss + config.kl_coef * (weights * kl).sum()
        tally += Tally.of(kl=(shares * kl).sum())
    tally += objective_tally(loss, terms, logprobs - old_logprobs, mask, shares)

    (slope,) = torch.autograd.grad(loss, logprobs)
    if config.importance_cap:
        factors = importance_weights(old_logprobs, sampler_logprobs(batch.responses, device), config.importance_cap)
        slope = slope * factors
        tally += Tally.of(capped_tokens=(factors.eq(config.importance_cap) & mask).sum())
    return slope, tally
