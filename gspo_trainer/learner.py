"""The updates of one step: old and reference log-probs first, then one optimizer step a minibatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from gspo_trainer.batching import Batcher, Minibatch
from gspo_trainer.config import GspoConfig
from gspo_trainer.distributed import Ranks
from gspo_trainer.errors import UserError
from gspo_trainer.gspo import OBJECTIVES, Clip, importance_weights, kl_penalty
from gspo_trainer.metrics import UpdateTally
from gspo_trainer.optimizer import Optimizer, learning_rate
from gspo_trainer.policy.experts import balance_loss, find_routers, routed_forward
from gspo_trainer.policy.packing import response_mask, sampler_logprobs
from gspo_trainer.policy.policy import Policy
from gspo_trainer.policy.reference import Reference
from gspo_trainer.types import Group, Metrics, MicroBatch


@dataclass
class Learner:
    """All ranks build it together, and call `update` together."""

    config: GspoConfig
    policy: Policy
    reference: Reference | None
    optimizer: Optimizer
    batcher: Batcher
    ranks: Ranks
    temperature: float
    steps: int
    # Only the native sampler in fp32 agrees with the trainer to well within the clip range.
    recompute_old_logprobs: bool
    routers: list[nn.Module] = field(init=False)

    def __post_init__(self) -> None:
        self.routers = find_routers(self.policy)
        if self.config.router_coef and not self.routers:
            raise UserError(
                "gspo.router_coef needs a mixture-of-experts model, and no module of this one returns a choice of "
                "experts. Leave gspo.router_coef out."
            )

    def update(
        self,
        step: int,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float]],
        on_update: Callable[[int], None] = lambda count: None,
    ) -> Metrics:
        minibatches = self.batcher.plan(groups, advantages)
        updates = minibatches * self.config.epochs
        self._fix_logprobs(minibatches)
        # Churn costs a pass, so it is measured once: in the last update, the farthest from the old policy.
        old_choices = self._expert_choices(updates[-1]) if self.routers and len(updates) > 1 else None
        lr = learning_rate(self.optimizer.config, step, self.steps)
        tally, norms = UpdateTally(), []
        for number, minibatch in enumerate(updates, 1):
            attempts: list[UpdateTally] = []  # fp16 repeats a minibatch whose scaled gradient overflows
            compared = old_choices if number == len(updates) else None
            norms.append(self.optimizer.step(partial(self.accumulate, minibatch, attempts, old_choices=compared), lr))
            tally.merge(attempts[-1])
            on_update(1)
        for minibatch in minibatches if self.recompute_old_logprobs else minibatches[:1]:
            for batch in minibatch.micro_batches:
                tally.add_sampler_gap(batch)
        metrics = UpdateTally.total(self.ranks.gather(tally)).metrics(groups, self.config, norms, bool(self.routers))
        return metrics | {"optim/lr": lr, "optim/loss_scale": self.optimizer.counters.loss_scale}

    @torch.no_grad()
    def _fix_logprobs(self, minibatches: Sequence[Minibatch]) -> None:
        """All that the loss holds constant, before any weight moves.

        The first minibatch needs no pass for its old log-probs: its own forward pass gives them.
        """
        for minibatch in minibatches[1:]:
            for batch in minibatch.micro_batches:
                if self.recompute_old_logprobs:
                    batch.old_logprobs = self.policy(batch.pieces, self.temperature)
                else:
                    batch.old_logprobs = sampler_logprobs(batch.responses, self.policy.device)
        if self.reference:
            with self.reference.swapped_in():
                for minibatch in minibatches:
                    for batch in minibatch.micro_batches:
                        batch.reference_logprobs = self.policy(batch.pieces, self.temperature)

    @torch.no_grad()
    def _expert_choices(self, minibatch: Minibatch) -> list[list[Tensor]]:
        """By micro-batch and router."""
        passes = (routed_forward(self.policy, self.routers, batch.pieces, 1.0) for batch in minibatch.micro_batches)
        return [[routing.choices.short() for routing in routings] for _, routings in passes]

    def accumulate(
        self,
        minibatch: Minibatch,
        attempts: list[UpdateTally],
        loss_scale: float,
        old_choices: list[list[Tensor]] | None = None,
    ) -> None:
        """Add this rank's part of the minibatch's gradient to the weights' `grad`."""
        attempts.append(UpdateTally())
        for index, batch in enumerate(minibatch.micro_batches):
            self._train_on(batch, loss_scale / minibatch.size, attempts[-1], old_choices[index] if old_choices else [])

    def _train_on(self, batch: MicroBatch, weight: float, tally: UpdateTally, old_choices: list[Tensor]) -> None:
        logprobs, routings = routed_forward(self.policy, self.routers, batch.pieces, self.temperature)
        if batch.filler:
            self.policy.backward(logprobs.sum() * 0, batch.pieces, [True])
            return
        if old_choices:
            tally.add_churn(routings, old_choices)
        slope = self._slope(batch, logprobs, tally)
        loss = (slope * logprobs).sum()
        live = slope.ne(0).any(dim=1).tolist()  # false for a clipped response: C_i = 0
        if self.config.router_coef:
            balance = balance_loss(routings, batch.responses).sum()
            tally.add(router_loss=balance, loss=self.config.router_coef * balance)
            loss, live = loss + self.config.router_coef * balance, [True] * len(live)
        if any(live) or self.ranks.sharded:
            self.policy.backward(loss * weight, batch.pieces, live)

    def _slope(self, batch: MicroBatch, logprobs: Tensor, tally: UpdateTally) -> Tensor:
        """d loss / d logprobs, for the loss summed over the batch's responses."""
        logprobs = logprobs.detach().requires_grad_()  # or FSDP would take this for the model's backward pass
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        mask = response_mask(batch.responses, logprobs.device)
        objective, clip = OBJECTIVES[self.config.objective], Clip(*self.config.clip_range())
        sampled = partial(sampler_logprobs, batch.responses, logprobs.device)
        old_logprobs = sampled() if self.config.old_logprobs == "engine" else batch.old_logprobs
        terms = objective(logprobs, old_logprobs, logprobs.new_tensor(batch.advantages), mask, clip)
        loss = -terms.objective.sum()
        if batch.reference_logprobs is not None:
            kl = kl_penalty(logprobs, batch.reference_logprobs, mask).sum()
            loss = loss + self.config.kl_coef * kl
            tally.add(kl=kl)
        tally.add_pass(loss, terms, logprobs - old_logprobs, mask)
        slope = torch.autograd.grad(loss, logprobs)[0]
        if cap := self.config.importance_cap:
            weights = importance_weights(old_logprobs, sampled(), cap)
            tally.add(capped_tokens=(weights.eq(cap) & mask).sum())
            slope *= weights
        return slope
