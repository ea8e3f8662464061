"""The updates of one step: old and reference log-probs first, then one optimizer step a minibatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gspo_trainer.batching import Batcher, Minibatch
from gspo_trainer.config import GspoConfig
from gspo_trainer.distributed import Ranks
from gspo_trainer.gspo import OBJECTIVES, Clip, kl_penalty
from gspo_trainer.metrics import UpdateTally
from gspo_trainer.optimizer import Optimizer, learning_rate
from gspo_trainer.policy.packing import response_mask, sampler_logprobs
from gspo_trainer.policy.policy import Policy
from gspo_trainer.policy.reference import Reference
from gspo_trainer.types import Group, Metrics, MicroBatch


@dataclass
class Learner:
    config: GspoConfig
    policy: Policy
    reference: Reference | None
    optimizer: Optimizer
    batcher: Batcher
    ranks: Ranks
    temperature: float
    steps: int
    # Only in fp32 does the sampler agree with the trainer to well within the clip range.
    recompute_old_logprobs: bool

    def update(
        self,
        step: int,
        groups: Sequence[Group],
        advantages: Sequence[Sequence[float]],
        on_update: Callable[[int], None] = lambda count: None,
    ) -> Metrics:
        minibatches = self.batcher.plan(groups, advantages)
        tally = UpdateTally()
        self._fix_logprobs(minibatches, tally)
        lr = learning_rate(self.optimizer.config, step, self.steps)
        norms = []
        for minibatch in minibatches * self.config.epochs:
            attempts: list[UpdateTally] = []  # fp16 repeats a minibatch whose scaled gradient overflows
            norms.append(self.optimizer.step(partial(self.accumulate, minibatch, attempts), lr))
            tally.merge(attempts[-1])
            on_update(1)
        metrics = UpdateTally.total(self.ranks.gather(tally)).metrics(groups, self.config, norms)
        return metrics | {"optim/lr": lr, "optim/loss_scale": self.optimizer.counters.loss_scale}

    @torch.no_grad()
    def _fix_logprobs(self, minibatches: Sequence[Minibatch], tally: UpdateTally) -> None:
        """All that the loss holds constant, before any weight moves.

        The first minibatch needs no pass for its old log-probs: its own forward pass gives them.
        """
        for minibatch in minibatches[1:]:
            for batch in minibatch.micro_batches:
                if self.recompute_old_logprobs:
                    batch.old_logprobs = self.policy(batch.pieces, self.temperature)
                    tally.add_sampler_gap(batch, batch.old_logprobs)
                else:
                    batch.old_logprobs = sampler_logprobs(batch.responses, self.policy.device)
        if self.reference:
            with self.reference.swapped_in():
                for minibatch in minibatches:
                    for batch in minibatch.micro_batches:
                        batch.reference_logprobs = self.policy(batch.pieces, self.temperature)

    def accumulate(self, minibatch: Minibatch, attempts: list[UpdateTally], loss_scale: float) -> None:
        """Add this rank's part of the minibatch's gradient to the weights' `grad`."""
        tally = UpdateTally()
        attempts.append(tally)
        for batch in minibatch.micro_batches:
            logprobs = self.policy(batch.pieces, self.temperature)
            if batch.old_logprobs is None:
                batch.old_logprobs = logprobs.detach()
                tally.add_sampler_gap(batch, batch.old_logprobs)
            loss = self._loss(batch, logprobs, batch.old_logprobs, tally) * (loss_scale / minibatch.size)
            (slope,) = torch.autograd.grad(loss, logprobs, retain_graph=True)
            live = slope.ne(0).any(dim=1).tolist()  # false for a clipped response: C_i = 0
            if any(live) or self.ranks.sharded:
                self.policy.backward(loss, batch.pieces, live)
            del logprobs, loss  # a graph that got no backward pass would last through the next forward

    def _loss(self, batch: MicroBatch, logprobs: Tensor, old_logprobs: Tensor, tally: UpdateTally) -> Tensor:
        """Summed over the batch's responses."""
        if batch.filler:
            return logprobs.sum() * 0
        mask = response_mask(batch.responses, logprobs.device)
        objective, clip = OBJECTIVES[self.config.objective], Clip(*self.config.clip_range())
        terms = objective(logprobs, old_logprobs, logprobs.new_tensor(batch.advantages), mask, clip)
        loss = -terms.objective.sum()
        if batch.reference_logprobs is not None:
            kl = kl_penalty(logprobs, batch.reference_logprobs, mask).sum()
            loss = loss + self.config.kl_coef * kl
            tally.add(kl=kl)
        tally.add_pass(loss, terms, logprobs - old_logprobs, mask)
        return loss
