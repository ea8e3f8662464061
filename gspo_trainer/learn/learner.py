"""The updates of one step: old and reference log-probs first, then one optimizer step a minibatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.errors import RunError, StepFailed, UserError
from gspo_trainer.gspo import OBJECTIVES, Clip, importance_weights, kl_penalty
from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.learn.optimizer import Optimizer, learning_rate
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.reference import Reference
from gspo_trainer.learn.tally import UpdateTally
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.routers import balance_loss, find_routers, routed_forward
from gspo_trainer.runtime.out_of_memory import OutOfMemory
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.types import Group, Metrics, MicroBatch


@dataclass
class Learner:
    """All ranks build it together, and call `update` together."""

    config: GspoConfig
    policy: Policy
    reference: Reference | None
    optimizer: Optimizer
    passes: PassRunner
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
        updates_before = self.optimizer.counters.updates
        try:
            return self._update(step, groups, advantages, on_update)
        except OutOfMemory as error:
            if self.optimizer.counters.updates == updates_before:
                raise StepFailed(str(error)) from None
            raise RunError(f"{error}\nThe weights are midway through step {step}, so they were not saved.") from None

    def _update(
        self,
        step: int,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float]],
        on_update: Callable[[int], None],
    ) -> Metrics:
        minibatches = self.passes.batcher.plan(groups, advantages)
        updates = minibatches * self.config.epochs
        self._fix_logprobs(minibatches)
        # Churn costs a pass, so it is measured once: in the last update, the farthest from the old policy.
        if self.routers and len(updates) > 1:
            self.passes.run(updates[-1], self._fix_expert_choices)
        lr = learning_rate(self.optimizer.config, step, self.steps)
        tally, norms = UpdateTally(), []
        for number, minibatch in enumerate(updates, 1):
            attempts: list[UpdateTally] = []  # a minibatch is repeated if it overflows fp16 or the memory
            accumulate = partial(self._accumulate, minibatch, attempts, with_churn=number == len(updates))
            norms.append(self.optimizer.step(accumulate, lr))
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

        def fix_old(batch: MicroBatch) -> None:
            if self.recompute_old_logprobs:
                batch.old_logprobs = self.policy(batch.subgroups, self.temperature)
            else:
                batch.old_logprobs = sampler_logprobs(batch.responses, self.policy.device)

        def fix_reference(batch: MicroBatch) -> None:
            batch.reference_logprobs = self.policy(batch.subgroups, self.temperature)

        for minibatch in minibatches[1:]:
            self.passes.run(minibatch, fix_old)
        if self.reference:
            with self.reference.swapped_in():
                for minibatch in minibatches:
                    self.passes.run(minibatch, fix_reference)

    @torch.no_grad()
    def _fix_expert_choices(self, batch: MicroBatch) -> None:
        _, routings = routed_forward(self.policy, self.routers, batch.subgroups, 1.0)
        batch.old_choices = [routing.choices.short() for routing in routings]

    def _accumulate(
        self, minibatch: Minibatch, attempts: list[UpdateTally], loss_scale: float, with_churn: bool
    ) -> None:
        """Add this rank's part of the minibatch's gradient to the weights' `grad`."""
        is_old_policy = all(batch.old_logprobs is None for batch in minibatch.micro_batches)

        def start_over() -> None:
            self.policy.zero_grad()
            attempts.append(UpdateTally())
            if is_old_policy:  # smaller passes round differently, and the ratio must still be exactly 1
                for batch in minibatch.micro_batches:
                    batch.old_logprobs = None

        def run_pass(batch: MicroBatch) -> None:
            self.train_on(batch, loss_scale / minibatch.size, attempts[-1], with_churn)

        attempts.append(UpdateTally())
        self.passes.run(minibatch, run_pass, start_over)

    def train_on(self, batch: MicroBatch, weight: float, tally: UpdateTally, with_churn: bool = False) -> None:
        """One forward and backward pass, which adds `weight` times the gradient of the batch's summed loss."""
        logprobs, routings = routed_forward(self.policy, self.routers, batch.subgroups, self.temperature)
        if batch.filler:
            self.policy.backward(logprobs.sum() * 0, batch.subgroups, [True])
            return
        if with_churn and batch.old_choices:
            tally.add_churn(routings, batch.old_choices)
        slope = self._slope(batch, logprobs, tally)
        loss = (slope * logprobs).sum()
        live = slope.ne(0).any(dim=1).tolist()  # false for a clipped response: C_i = 0
        if self.config.router_coef:
            balance = balance_loss(routings, batch.responses).sum()
            tally.add(router_loss=balance, loss=self.config.router_coef * balance)
            loss, live = loss + self.config.router_coef * balance, [True] * len(live)
        if any(live) or self.ranks.sharded:
            self.policy.backward(loss * weight, batch.subgroups, live)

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
