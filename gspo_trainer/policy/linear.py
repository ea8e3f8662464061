"""A linear layer whose backward pass leaves out the tokens of clipped responses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.policy.cpu import product


@dataclass
class LiveTokens:
    """During a backward pass, the only tokens of a packed row of `total` that can have a gradient."""

    index: Tensor | None = None
    total: int = 0


class Linear(nn.Linear):
    """Takes over the class of a model's `nn.Linear` layers, and leaves their weights and names alone."""

    live: LiveTokens
    in_fp32 = False  # ignore autocast
    frozen: Callable[[Tensor], Tensor] | None = None  # set while the layer is part of a snapshot

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if self.in_fp32:
            x = x.float()
        elif torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            if torch.compiler.is_compiling():
                out = x @ self.weight.to(x.dtype).T
            else:
                out = self.frozen(x) if self.frozen else _Product.apply(x, self.weight, self.live)
        return out if self.bias is None else out + self.bias.to(out.dtype)


def adopt_linear_layers(model: nn.Module, live: LiveTokens) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
            vars(module)["live"] = live


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, live: LiveTokens) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.live = live
        return product(x, weight.to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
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
        return grad_x, grad_weight, None
