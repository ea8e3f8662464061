"""One optimizer step: sum over ranks, loss scaling, gradient clipping, AdamW or SGD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from gspo_trainer.config.schema import OptimConfig
from gspo_trainer.distributed.data_parallel import DataParallelGroup, local_part
from gspo_trainer.errors import RunError
from gspo_trainer.learn.step_size import Aim, AutoRate, search
from gspo_trainer.runtime.out_of_memory import OutOfMemory, out_of_memory_message

T = TypeVar("T")
INITIAL_LOSS_SCALE = 2.0**14
LOSS_SCALE_GROWTH_INTERVAL = 200
MAX_SKIPS_IN_A_ROW = 8


@dataclass
class OptimizerCounters:
    """The optimizer's state apart from its tensors. A checkpoint holds these fields by name."""

    updates: int = 0
    skipped_in_a_row: int = 0
    scales_loss: bool = False
    loss_scale: float = 1.0
    updates_at_this_scale: int = 0


class Optimizer:
    """Steps this rank's part of each trained weight. All ranks call `step` together."""

    def __init__(
        self, config: OptimConfig, weights: dict[str, nn.Parameter], ranks: DataParallelGroup, scale_loss: bool
    ) -> None:
        self.config = config
        self.weights = weights
        self.lr = config.lr  # a warm start has its own
        self.counters = OptimizerCounters(scales_loss=scale_loss, loss_scale=INITIAL_LOSS_SCALE if scale_loss else 1.0)
        self.auto_rate: AutoRate | None = None  # until the first gradient, and if `optim.lr` is a number
        self._ranks = ranks
        # Allocated now, so that a model that is too large fails before the first rollout.
        self.moments: dict[str, dict[str, Tensor]] = {}  # for this rank's rows, on the device unless they are parked
        self._on_host: dict[tuple[str, str], Tensor] = {}  # kept, since fresh pages are slow to fill
        if config.name == "adamw":
            for kind in ("exp_avg", "exp_avg_sq"):
                self.moments[kind] = {name: torch.zeros_like(local_part(weight)) for name, weight in weights.items()}

    def resume(self, counters: OptimizerCounters) -> None:
        """Take a checkpoint's counters, before the first step. After a change to or from fp16, scaling starts anew."""
        if counters.scales_loss == self.counters.scales_loss:
            self.counters = counters
        else:
            self.counters = replace(self.counters, updates=counters.updates)

    def start_over(self) -> None:
        """Forget a warm start: its moments and its rate are those of another loss."""
        vars(self).pop("_torch_optimizer", None)
        for moments in self.moments.values():
            torch._foreach_zero_(list(moments.values()))
        self.counters.updates = 0
        self.lr, self.auto_rate = self.config.lr, None

    def park_moments(self) -> None:
        """Move AdamW's moments to the host until the next `step`. It involves no other rank."""
        vars(self).pop("_torch_optimizer", None)  # which holds them too
        for kind, moments in self.moments.items():
            for name, moment in moments.items():
                if (kind, name) not in self._on_host:
                    self._on_host[kind, name] = torch.empty_like(moment, device="cpu")
                moments[name] = self._on_host[kind, name].copy_(moment)

    def _fetch_moments(self) -> None:
        """If they no longer fit on one rank, all raise, and so can save together."""
        if self._ranks.device.type != "cuda":  # then none is ever parked
            return
        fit = True
        try:
            for kind, name in self._on_host:
                self.moments[kind][name] = self.moments[kind][name].to(self._ranks.device)
        except torch.OutOfMemoryError:
            fit = False
        if not all(self._ranks.all_gather(fit)):
            raise OutOfMemory(out_of_memory_message("updating"))

    @property
    def peak_lr(self) -> float:
        """The rate before the schedule. With `auto` it is 0 until there is a gradient to try rates on."""
        if self.lr != "auto":
            return self.lr
        return self.auto_rate.lr if self.auto_rate else 0.0

    def step(self, accumulate: Callable[[float], T], factor: float, aim: Aim | None = None) -> tuple[float | None, T]:
        """Update with the gradient that `accumulate(loss_scale)` leaves in the weights, at `factor` times the rate.

        Returns the gradient's norm, or None if the update was skipped, and what `accumulate` last returned.
        """
        self._fetch_moments()
        counters = self.counters
        while True:
            result = accumulate(counters.loss_scale * self._ranks.gradient_divisor)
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
            return None, result
        limit = self.config.max_grad_norm
        clipping = limit / norm if 0 < limit < norm else 1.0
        self._apply(gradients, clipping / counters.loss_scale, self.peak_lr * factor)
        self._count_update(had_gradient=norm > 0)
        if aim and self.lr == "auto" and not self.auto_rate and norm > 0:
            self._find_rate(gradients, factor, aim)
        return norm, result

    def _take_gradients(self) -> list[Tensor]:
        gradients = []
        for weight in self.weights.values():
            if weight.grad is None:  # an all-flat minibatch still steps the optimizer
                weight.grad = torch.zeros_like(weight)
            gradients.append(local_part(weight.grad))
            weight.grad = None
        self._ranks.sum_gradients(gradients)
        return gradients

    def _apply(self, gradients: list[Tensor], factor: float, lr: float) -> None:
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        (group,) = self._torch_optimizer.param_groups
        group["lr"] = lr
        for weight, gradient in zip(group["params"], gradients, strict=True):
            weight.grad = gradient.contiguous()
        self._torch_optimizer.step()
        self._torch_optimizer.zero_grad()

    def _find_rate(self, gradients: list[Tensor], factor: float, aim: Aim) -> None:
        """The update was made at a rate of 0. Slide the weights along its direction, and leave them at the rate."""
        config = self.config
        directions = gradients  # the update at a rate of 1, without weight decay. In their place, to need no memory
        if self.moments:
            first_bias, second_bias = (1 - beta**self.counters.updates for beta in (config.beta1, config.beta2))
            for name, direction in zip(self.weights, directions, strict=True):
                first, second = (moments[name] for moments in self.moments.values())
                direction.copy_(first / first_bias / ((second / second_bias).sqrt_() + config.eps))
        parts = [local_part(weight) for weight in self.weights.values()]
        rms = self._ranks.norm(directions) / math.sqrt(sum(weight.numel() for weight in self.weights.values()))
        applied = 0.0

        def kl_at(lr: float) -> float:
            nonlocal applied
            torch._foreach_add_(parts, directions, alpha=applied - lr)
            applied = lr
            return aim.measure_kl()

        self.auto_rate = search(kl_at, rms, aim.target_kl, aim.updates)
        lr = self.auto_rate.lr * factor
        torch._foreach_add_(parts, directions, alpha=applied)
        torch._foreach_mul_(parts, 1 - lr * config.weight_decay)
        torch._foreach_add_(parts, directions, alpha=-lr)

    @cached_property
    def _torch_optimizer(self) -> torch.optim.Optimizer:
        """Built at the first update: by then any checkpoint is restored, and FSDP has settled where its shards lie."""
        config = self.config
        parts = [local_part(weight) for weight in self.weights.values()]
        if config.name == "sgd":
            return torch.optim.SGD(parts, self.peak_lr, weight_decay=config.weight_decay)
        betas = config.beta1, config.beta2
        optimizer = torch.optim.AdamW(parts, self.peak_lr, betas, config.eps, config.weight_decay, fused=True)
        steps = torch.full((len(parts),), float(self.counters.updates), device=self._ranks.device)
        for name, part, step in zip(self.weights, parts, steps, strict=True):
            optimizer.state[part]["step"] = step
            for kind, moments in self.moments.items():
                optimizer.state[part][kind] = moments[name]
        return optimizer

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
        advice = "Lower optim.lr."
        if counters.scales_loss:
            counters.loss_scale = INITIAL_LOSS_SCALE  # the scale was not the cause
            advice = "The model overflows fp16: set model.precision=bf16."
        if counters.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise RunError(f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row. {advice}")
