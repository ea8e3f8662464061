"""The updates of one step: old and reference log-probs first, then one optimizer step per minibatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.distributed.data_parallel import DataParallelGroup
from gspo_trainer.errors import RunError, StepFailed, UserError
from gspo_trainer.gspo import Objective
from gspo_trainer.learn.algorithm import find_objective
from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.learn.loss import pass_loss
from gspo_trainer.learn.metrics import MetricSums, churn_sums, gap_sums, total, update_metrics
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.step_size import Aim, KlProbe, adjusted, schedule_factor, target_for
from gspo_trainer.learn.teacher import Teacher
from gspo_trainer.learn.weight_copies import PreviousWeights, Reference
from gspo_trainer.model.packing import by_response, sampler_logprobs
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.routers import find_routers, routed_forward
from gspo_trainer.runtime.cpu import return_freed_memory_if_tight
from gspo_trainer.runtime.out_of_memory import OutOfMemory
from gspo_trainer.types import Group, Metrics, MicroBatch, StartPhase

# What is left of a training pass: its batch, with the old log-probs if the pass gave them, and its metrics.
TrainedPass = tuple[MicroBatch, MetricSums]


@dataclass
class Learner:
    """Turns scored groups into new weights. All ranks build it together, and call `update` together."""

    config: GspoConfig
    policy: Policy
    reference: Reference | None
    optimizer: Optimizer
    passes: PassRunner
    ranks: DataParallelGroup
    temperature: float
    steps: int
    # Only the native sampler in fp32 agrees with the trainer to well within the clip range.
    recompute_old_logprobs: bool
    start_phase: StartPhase
    previous: PreviousWeights | None = None
    holds_whole_gradients: bool = False  # under FSDP, from a minibatch's first pass to its last
    teachers: Sequence[Teacher] = ()
    routers: list[nn.Module] = field(init=False)
    objective: Objective = field(init=False)

    def __post_init__(self) -> None:
        self.objective = find_objective(self.config.objective)
        self.routers = find_routers(self.policy)
        if self.config.router_coef and not self.routers:
            raise UserError(
                "gspo.router_coef needs a mixture-of-experts model, and no module of this one returns a choice of "
                "experts. Leave gspo.router_coef out."
            )

    def update(self, step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> Metrics:
        """Make all of a step's updates, and return their metrics. Only the first rank needs whole groups."""
        updates_before = self.optimizer.counters.updates
        try:
            weights_before = self.previous.copy() if self.previous else {}
            metrics = self._update(step, groups, advantages)
        except OutOfMemory as error:
            if self.optimizer.counters.updates == updates_before:
                raise StepFailed(str(error)) from None
            raise RunError(f"{error}\nThe weights are midway through step {step}, so they were not saved.") from None
        if self.previous:  # only now: after a failure, the checkpoint that follows needs the older copy
            self.previous.step, self.previous.rows = step - 1, weights_before
        return metrics

    def _update(self, step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> Metrics:
        updates = self.config.minibatches * self.config.epochs
        advance = self.start_phase("updating", updates)
        for teacher in self.teachers:
            groups = teacher.scored(groups, self.temperature)
        minibatches = self._with_constants(self.passes.planned(groups, advantages))
        probe = KlProbe(self.policy, self.passes, self.temperature, groups)
        factor = schedule_factor(self.optimizer.config, step, self.steps)
        length = sum(each.tokens for each in minibatches) / sum(each.size for each in minibatches)
        aim = Aim(target_for(self.optimizer.config, length), updates, probe.kl)
        sums = MetricSums()
        norms = []
        for number in range(updates):
            index = number % len(minibatches)
            accumulate = partial(self.accumulate, minibatches[index], with_churn=number == updates - 1)
            norm, trained = self.optimizer.step(accumulate, factor, aim)
            minibatches[index] = replace(minibatches[index], micro_batches=[batch for batch, _ in trained])
            sums += total(of_pass for _, of_pass in trained)
            norms.append(norm)
            advance(1)
        # The sampler is compared only with old log-probs that are the trainer's own.
        compared = minibatches if self.recompute_old_logprobs else minibatches[:1]
        sums += total(gap_sums(batch) for minibatch in compared for batch in minibatch.micro_batches)
        sums = total(self.ranks.all_gather(sums))
        metrics = update_metrics(sums, minibatches, self.config, norms, bool(self.routers))
        optimizer = self.optimizer
        kl = probe.kl()
        metrics |= {"optim/lr": optimizer.peak_lr * factor, "optim/loss_scale": optimizer.counters.loss_scale}
        if optimizer.auto_rate:
            live_share = sum(map(bool, norms)) / updates
            optimizer.auto_rate = adjusted(optimizer.auto_rate, kl, aim.target_kl, factor, live_share)
            metrics["optim/target_kl"] = aim.target_kl
        return metrics | {"update/kl": kl}

    @torch.no_grad()
    def _with_constants(self, planned: Sequence[Minibatch]) -> list[Minibatch]:
        """The minibatches with all that the loss holds constant, computed before any weight moves."""
        # The first needs no pass for its old log-probs: its own training pass gives them.
        with self.policy.rounded.unchanged():
            minibatches = [planned[0], *(self._map(self._with_old_logprobs, each) for each in planned[1:])]
        if self.reference:
            with self.reference.swapped_in(), self.policy.rounded.unchanged():
                minibatches = [self._map(self._with_reference_logprobs, each) for each in minibatches]
        # Which experts changed (the churn) costs a pass, so it is measured only in the last update.
        if self.routers and len(minibatches) * self.config.epochs > 1:
            minibatches[-1] = self._map(self._with_old_choices, minibatches[-1])
        return minibatches

    def _map(self, add_to: Callable[[MicroBatch], MicroBatch], minibatch: Minibatch) -> Minibatch:
        return replace(minibatch, micro_batches=self.passes.run(minibatch, add_to))

    def _with_old_logprobs(self, batch: MicroBatch) -> MicroBatch:
        if self.recompute_old_logprobs:
            return batch.holding(old_logprobs=self.policy(batch.subgroups, self.temperature))
        return batch.holding(old_logprobs=sampler_logprobs(batch.responses, self.policy.device))

    def _with_reference_logprobs(self, batch: MicroBatch) -> MicroBatch:
        return batch.holding(reference_logprobs=self.policy(batch.subgroups, self.temperature))

    def _with_old_choices(self, batch: MicroBatch) -> MicroBatch:
        routings = routed_forward(self.policy, self.routers, batch.subgroups, 1.0).routings
        choices = [by_response(routing.choices.short(), batch.responses) for routing in routings]
        return batch.holding(**{f"old_experts/{router}": each for router, each in enumerate(choices)})

    def accumulate(self, minibatch: Minibatch, loss_scale: float, with_churn: bool) -> list[TrainedPass]:
        """Add this rank's part of the minibatch's gradient to the weights' `grad`."""
        return_freed_memory_if_tight(self.ranks.device)
        passes_left = len(minibatch.micro_batches)

        def one_pass(batch: MicroBatch) -> TrainedPass:
            nonlocal passes_left
            passes_left -= 1
            is_last = passes_left <= 0
            self.ranks.sum_in_next_pass(self.policy, is_last or not self.holds_whole_gradients, is_last)
            return self.train_on(batch, loss_scale / minibatch.size, with_churn)

        with self.policy.rounded.unchanged():
            return self.passes.run(minibatch, one_pass, start_over=self.policy.zero_grad)

    def train_on(self, batch: MicroBatch, weight: float, with_churn: bool = False) -> TrainedPass:
        """One forward and backward pass, which adds `weight` times the gradient of the batch's summed loss."""
        with_entropy = bool(self.config.entropy_coef) and not batch.filler
        forward = routed_forward(self.policy, self.routers, batch.subgroups, self.temperature, with_entropy)
        logprobs = forward.logprobs
        if batch.filler:
            (logprobs.sum() * 0).backward()
            return batch, MetricSums()
        if "old_logprobs" not in batch.per_token:
            batch = batch.holding(old_logprobs=logprobs.detach())
        surrogate, has_gradient, sums = pass_loss(self.config, self.objective, batch, forward)
        if with_churn and "old_experts/0" in batch.per_token:
            sums += churn_sums(forward.routings, batch)
        if has_gradient or self.ranks.sharded:  # under FSDP the other ranks wait for this one's part
            (surrogate * weight).backward()
        return batch, sums
