"""A linear layer whose backward pass leaves out the tokens of clipped responses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.model.kernels import Kernels
from gspo_trainer.model.rounding import dithered, dithered_with_gradient
from gspo_trainer.model.wide import head_product
from gspo_trainer.runtime.cpu import product


def in_compute_type(x: Tensor) -> Tensor:
    """As autocast would pass it to a matrix product."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


@dataclass
class LiveTokens:
    """During a backward pass, the only tokens of a packed row of `total` that can have a gradient."""

    index: Tensor | None = None
    total: int = 0


class Linear(nn.Linear):
    """Takes over the class of a model's `nn.Linear` layers, and leaves their weights and names alone."""

    live: LiveTokens
    head_kernels: Kernels | None = None  # set on the head, whose result is in fp32
    frozen: Callable[[Tensor], Tensor] | None = None  # set while the layer is part of a snapshot

    def forward(self, x: Tensor) -> Tensor:
        x = in_compute_type(x)
        with torch.autocast(x.device.type, enabled=False):
            if torch.compiler.is_compiling():
                out = x @ dithered_with_gradient(self.weight, x.dtype).T
            else:
                out = self.frozen(x) if self.frozen else _Product.apply(x, self.weight, self.live, self.head_kernels)
        return out if self.bias is None else out + self.bias.to(out.dtype)


def adopt_linear_layers(model: nn.Module, live: LiveTokens) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
            vars(module)["live"] = live


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, live: LiveTokens, head_kernels: Kernels | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.live, ctx.dtype = live, x.dtype
        factor = dithered(weight, x.dtype).T
        if not head_kernels:
            return product(x, factor)
        # Detached, since autograd would forbid a model to change a view of ours in place.
        return head_product(factor, head_kernels)(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.to(ctx.dtype)
        # Any other shape means that the model has regrouped the tokens, as it does for experts.
        index = ctx.live.index if grad.shape[:-1] == (1, ctx.live.total) else None

        def live_rows(tensor: Tensor) -> Tensor:
            rows = tensor.reshape(-1, tensor.shape[-1])
            return rows if index is None else rows.index_select(0, index)

        grad_rows = live_rows(grad)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = product(grad_rows, weight.to(grad.dtype))
            if index is not None:
                grad_x = grad_x.new_zeros(ctx.live.total, weight.shape[1]).index_copy_(0, index, grad_x)
            grad_x = grad_x.view(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            grad_weight = product(grad_rows.T, live_rows(x)).to(weight.dtype)
        return grad_x, grad_weight, None, None
