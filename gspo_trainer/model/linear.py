"""The linear layer of the policy: it rounds its weights with a dither, and multiplies as suits the device."""

from collections.abc import Callable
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


class Linear(nn.Linear):
    """Takes over the class of a model's `nn.Linear` layers, and leaves their weights and names alone."""

    head_kernels: Kernels | None = None  # set on the head, whose result is in fp32
    frozen: Callable[[Tensor], Tensor] | None = None  # set while the layer is part of a snapshot

    def forward(self, x: Tensor) -> Tensor:
        x = in_compute_type(x)
        with torch.autocast(x.device.type, enabled=False):
            if torch.compiler.is_compiling():
                out = x @ dithered_with_gradient(self.weight, x.dtype).T
            elif self.frozen:
                out = self.frozen(x)
            else:
                out = _Product.apply(x, self.weight, self.head_kernels)
        if self.bias is None:
            return out
        return out + self.bias.to(out.dtype)


def adopt_linear_layers(model: nn.Module) -> None:
    """Make every plain `nn.Linear` of the model one of ours."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _Product(torch.autograd.Function):
    """It keeps the weight itself for the backward pass, and not a rounded copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, head_kernels: Kernels | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.dtype = x.dtype
        factor = dithered(weight, x.dtype).T
        if head_kernels is None:
            return product(x, factor)
        # Detached, since autograd would forbid a model to change a view of ours in place.
        return head_product(factor, head_kernels)(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_rows = grad.to(ctx.dtype).reshape(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = product(grad_rows, weight.to(ctx.dtype)).view(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            grad_weight = product(grad_rows.T, x.reshape(-1, x.shape[-1])).to(weight.dtype)
        return grad_x, grad_weight, None
