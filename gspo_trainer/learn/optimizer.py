"""One optimizer step: sum over ranks, loss scaling, gradient clipping, schedule, AdamW or SGD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gspo_trainer.config.schema import OptimConfig
from gspo_trainer.errors import RunError
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.sharding import local_part

INITIAL_LOSS_SCALE = 2.0**14
LOSS_SCALE_GROWTH_INTERVAL = 200
MAX_SKIPS_IN_A_ROW = 8


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate for all updates of `step`, counted from 1. A decay would reach 0 one step after the last."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - config.warmup_steps - 1) / (steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * factors[config.schedule]


@dataclass
class OptimizerCounters:
    updates: int = 0
    skipped_in_a_row: int = 0
    scales_loss: bool = False
    loss_scale: float = 1.0
    updates_at_this_scale: int = 0


class Optimizer:
    def __init__(self, config: OptimConfig, weights: dict[str, nn.Parameter], ranks: Ranks, scale_loss: bool) -> None:
        self.config = config
        self.weights = weights
        self.counters = OptimizerCounters(scales_loss=scale_loss, loss_scale=INITIAL_LOSS_SCALE if scale_loss else 1.0)
        self._ranks = ranks
        kinds = ("exp_avg", "exp_avg_sq") if config.name == "adamw" else ()
        # Allocated now, so that a model that is too large fails before the first rollout.
        self.moments = {kind: {name: torch.zeros_like(w) for name, w in weights.items()} for kind in kinds}

    def resume(self, counters: OptimizerCounters) -> None:
        """After a change to or from fp16, the loss scale starts afresh."""
        same_kind = counters.scales_loss == self.counters.scales_loss
        self.counters = counters if same_kind else replace(self.counters, updates=counters.updates)

    def step(self, accumulate: Callable[[float], None], lr: float) -> float | None:
        """Update with the gradient that `accumulate(loss_scale)` leaves, and return its norm; None if skipped."""
        counters = self.counters
        while True:
            accumulate(counters.loss_scale * self._ranks.gradient_divisor)
            gradients = self._take_gradients()
            norm = self._ranks.norm(gradients) / counters.loss_scale
            if math.isfinite(norm) or counters.loss_scale <= 1:
                break
            # An overflow caused by the scale is no reason to lose the minibatch.
            del gradients
            counters.loss_scale /= 2
            counters.updates_at_this_scale = 0
        if not math.isfinite(norm):
            self._count_skip()
            return None
        limit = self.config.max_grad_norm
        self._apply(gradients, (limit / norm if 0 < limit < norm else 1.0) / counters.loss_scale, lr)
        self._count_update(had_gradient=norm > 0)
        return norm

    def _take_gradients(self) -> list[Tensor]:
        """A weight with no gradient gets zeros: an all-flat minibatch still steps the optimizer."""
        gradients = [local_part(torch.zeros_like(w) if w.grad is None else w.grad) for w in self.weights.values()]
        for weight in self.weights.values():
            weight.grad = None
        self._ranks.sum_gradients(gradients)
        return gradients

    def _apply(self, gradients: list[Tensor], factor: float, lr: float) -> None:
        """torch's fused kernels, on this rank's part of each weight."""
        config = self.config
        weights = [local_part(weight) for weight in self.weights.values()]
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.contiguous()
        optimizer: torch.optim.Optimizer
        if config.name == "sgd":
            optimizer = torch.optim.SGD(weights, lr, weight_decay=config.weight_decay)
        else:
            betas = config.beta1, config.beta2
            optimizer = torch.optim.AdamW(weights, lr, betas, config.eps, config.weight_decay, fused=True)
            steps = torch.full((len(weights),), float(self.counters.updates), device=self._ranks.device)
            for name, weight, step in zip(self.weights, weights, steps, strict=True):
                state = {kind: local_part(moments[name]) for kind, moments in self.moments.items()}
                optimizer.state[weight] = {"step": step, **state}
        optimizer.step()
        optimizer.zero_grad()

    def _count_update(self, had_gradient: bool) -> None:
        counters = self.counters
        counters.updates += 1
        if had_gradient:  # an all-flat minibatch says nothing about overflow
            counters.skipped_in_a_row = 0
            counters.updates_at_this_scale += 1
        if counters.scales_loss and counters.updates_at_this_scale >= LOSS_SCALE_GROWTH_INTERVAL:
            counters.loss_scale *= 2
            counters.updates_at_this_scale = 0

    def _count_skip(self) -> None:
        counters = self.counters
        counters.skipped_in_a_row += 1
        if counters.scales_loss:
            counters.loss_scale = INITIAL_LOSS_SCALE  # the scale was not the cause
        if counters.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            advice = "The model overflows fp16: set model.precision=bf16" if counters.scales_loss else "Lower optim.lr"
            raise RunError(f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. {advice}.")
