"""The loss of one pass: the objective of `gspo.py`, and the terms that a config adds to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Clip, Objective, importance_weights, kl_penalty, teacher_advantages, token_mean
from gspo_trainer.learn.metrics import MetricSums, objective_sums
from gspo_trainer.model.packing import by_response, response_mask, sampler_logprobs
from gspo_trainer.model.routers import Forward, balance_loss
from gspo_trainer.types import MicroBatch, TeacherScores


class PassLoss(NamedTuple):
    """A pass's loss, summed over its responses, each times its weight."""

    surrogate: Tensor  # it has the loss's gradient, though not its value
    has_gradient: bool  # false if every response is clipped, so that there is nothing to do in a backward pass
    sums: MetricSums


def pass_loss(config: GspoConfig, objective: Objective, batch: MicroBatch, forward: Forward) -> PassLoss:
    """The loss for a batch that has its old log-probs, from what the policy's forward pass gave."""
    logprobs = forward.logprobs
    gradient, sums = _gradient(config, objective, batch, logprobs)
    surrogate = (gradient * logprobs).sum()
    if not (config.router_coef or config.entropy_coef):
        return PassLoss(surrogate, bool(gradient.ne(0).any()), sums)
    if config.router_coef:
        balance = (logprobs.new_tensor(batch.shares) * balance_loss(forward.routings, batch.responses)).sum()
        surrogate = surrogate + config.router_coef * balance
        sums += MetricSums.of(router_loss=balance, loss=config.router_coef * balance)
    if forward.entropies is not None:
        entropies = token_mean(forward.entropies, response_mask(batch.responses, logprobs.device))
        bonus = config.entropy_coef * (logprobs.new_tensor(batch.weights) * entropies).sum()
        surrogate = surrogate - bonus
        sums += MetricSums.of(loss=-bonus)
    return PassLoss(surrogate, True, sums)


def _gradient(
    config: GspoConfig, objective: Objective, batch: MicroBatch, logprobs: Tensor
) -> tuple[Tensor, MetricSums]:
    """d loss / d logprobs."""
    logprobs = logprobs.detach().requires_grad_()  # or FSDP would take this for the model's backward pass
    device = logprobs.device
    mask = response_mask(batch.responses, device)
    old_logprobs = batch.per_token["old_logprobs"]
    if config.old_logprobs == "engine":
        old_logprobs = sampler_logprobs(batch.responses, device)
    advantages = logprobs.new_tensor(batch.advantages)
    shares = logprobs.new_tensor(batch.shares)
    weights = logprobs.new_tensor(batch.weights)
    sums = MetricSums()
    if any(response.teacher for response in batch.responses):
        scores = [each.teacher or TeacherScores([0.0] * each.sampled_count, 0.0) for each in batch.responses]
        teacher = by_response(logprobs.new_tensor([each for own in scores for each in own.logprobs]), batch.responses)
        coef = logprobs.new_tensor([own.coef for own in scores])
        advantages = teacher_advantages(advantages, teacher, old_logprobs, coef)
        taught = mask & (coef != 0)[:, None]
        sums += MetricSums.of(teacher_kl=((old_logprobs - teacher) * taught).sum(), teacher_tokens=taught.sum())

    terms = objective(logprobs, old_logprobs, advantages, mask, Clip(*config.clip_range()))
    loss = -(weights * terms.objective).sum()
    if "reference_logprobs" in batch.per_token:
        kl = kl_penalty(logprobs, batch.per_token["reference_logprobs"], mask)
        loss = loss + config.kl_coef * (weights * kl).sum()
        sums += MetricSums.of(kl=(shares * kl).sum())
    sums += objective_sums(loss, terms, logprobs - old_logprobs, mask, shares)

    (gradient,) = torch.autograd.grad(loss, logprobs)
    if config.importance_cap:
        factors = importance_weights(old_logprobs, sampler_logprobs(batch.responses, device), config.importance_cap)
        gradient = gradient * factors
        sums += MetricSums.of(capped_tokens=(factors.eq(config.importance_cap) & mask).sum())
    return gradient, sums
