"""Supervised steps on demonstrations: the learner's own passes and optimizer, with the log-likelihood as objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Clip, Terms, token_mean
from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.metrics import total
from gspo_trainer.learn.step_size import MOST_TARGET, Aim, KlProbe
from gspo_trainer.types import Group, Metrics, MicroBatch

# AdamW's first update moves every weight by the whole rate. Later ones go less far, and so can have a higher one.
AUTO_RISE = 3  # times the first update's rate, over as many steps


@dataclass
class WarmStart(Learner):
    """Takes the steps up to 0, each of one update. Every token weighs the same, and the temperature is 1."""

    lr: float | str = "auto"

    @classmethod
    def before(cls, learner: Learner, steps: int, lr: float | str) -> "WarmStart":
        """One that trains the learner's weights for so many steps, and then hands over to it."""
        config = GspoConfig(minibatches=1, weighting="token")
        passes = replace(learner.passes, batcher=replace(learner.passes.batcher, minibatches=1, weighting="token"))
        shared = learner.policy, learner.reference, learner.optimizer, passes, learner.ranks
        warm_start = cls(config, *shared, 1.0, steps, False, learner.start_phase, lr=lr)
        warm_start.objective = _log_likelihood
        warm_start.holds_whole_gradients = learner.holds_whole_gradients
        return warm_start

    def _update(self, step: int, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> Metrics:
        self.start_phase("learning from demonstrations", 0)
        optimizer = self.optimizer
        optimizer.lr = self.lr
        (minibatch,) = self.passes.planned(groups, advantages)
        aim = None
        if self.lr == "auto" and not optimizer.auto_rate:
            # The loss is how far the policy is from the demonstrations, and so how far a step may take it.
            aim = Aim(
                max(self._loss(minibatch), MOST_TARGET),
                1,
                KlProbe(self.policy, self.passes, self.temperature, groups).kl,
            )
        factor = min((1 - step) / self.steps, 1.0)
        if self.lr == "auto":
            factor *= min(max(step + self.steps, 1), AUTO_RISE)
        norm, trained = optimizer.step(partial(self.accumulate, minibatch, with_churn=False), factor, aim)
        sums = total(self.ranks.all_gather(total(of_pass for _, of_pass in trained)))
        metrics: Metrics = {
            "warm_start/loss": sums["loss"] / minibatch.size,
            "warm_start/lr": optimizer.peak_lr * factor,
            "warm_start/grad_norm": norm,
            "warm_start/tokens": minibatch.tokens,
        }
        if step == 0:
            optimizer.start_over()
            if self.reference:
                self.reference.retake()
        return metrics

    @torch.no_grad()
    def _loss(self, minibatch: Minibatch) -> float:
        def summed(batch: MicroBatch) -> float:
            return self.policy(batch.subgroups, self.temperature).sum().item() * (not batch.filler)

        return -sum(self.ranks.all_gather(sum(self.passes.run(minibatch, summed)))) / minibatch.tokens


def _log_likelihood(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
    return Terms(token_mean(logprobs, mask), torch.zeros_like(mask), torch.zeros_like(mask))
