"""The linear layer of the policy: it rounds its weights with a dither, and multiplies as suits the device.

A wide product has half-precision factors and an fp32 result. Logits and attention scores need one: both go into a
softmax, where a value in the tens or the thousands must keep its decimals.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.rounding import RoundedWeights, dithered_with_gradient
from gspo_trainer.runtime.cpu import frozen_product, product, rows_that_count

Product = Callable[[Tensor], Tensor]


class Linear(nn.Linear):
    """Takes over the class of a model's `nn.Linear` layers, and leaves their weights and names alone."""

    rounded: RoundedWeights
    kernels: Kernels
    is_head = False  # then its result is in fp32
    frozen: Callable[[Tensor], Tensor] | None = None  # the whole forward, while the layer is part of a snapshot

    def forward(self, x: Tensor) -> Tensor:
        compiling = torch.compiler.is_compiling()
        if not compiling and self.frozen:
            return self.frozen(x)
        x = in_compute_type(x)
        with torch.autocast(x.device.type, enabled=False):
            if compiling:
                out = x @ dithered_with_gradient(self.weight, x.dtype).T
            else:
                out = _Product.apply(x, self.weight, self)
        if self.bias is None:
            return out
        return out + self.bias.to(out.dtype)


def adopt_linear_layers(model: nn.Module, rounded: RoundedWeights, kernels: Kernels) -> None:
    """Make every plain `nn.Linear` of the model one of ours."""
    for module in model.modules():
        if type(module) in (nn.Linear, Linear):
            module.__class__ = Linear
            vars(module).update(rounded=rounded, kernels=kernels)


def compute_type(x: Tensor) -> torch.dtype:
    """The type in which autocast would pass the tensor to a matrix product."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def in_compute_type(x: Tensor) -> Tensor:
    """As autocast would pass it to a matrix product."""
    return x.to(compute_type(x))


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` on a GPU's half-precision units. `right` is a matrix, or has the batch dimensions of `left`."""
    if right.ndim == 2:
        return torch.mm(left.flatten(0, -2), right, out_dtype=torch.float32).unflatten(0, left.shape[:-1])
    return torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32).unflatten(0, left.shape[:-2])


def add_wide_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right` for matrices, in the same kernel."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def widened_product(left: Tensor, right: Tensor) -> Tensor:
    """The fallback of `wide_product`."""
    return product(left.float(), right.float())


def head_product(right: Tensor, kernels: Kernels) -> Product:
    """`left -> left @ right`, for a `left` of the same type. The result is in fp32 at least."""
    if right.dtype.itemsize > 2:
        return lambda left: product(left, right)
    if right.is_cpu:
        widened = right.float()
        return lambda left: product(left.float(), widened)
    return lambda left: kernels.run(
        Kernel.WIDE_HEAD, lambda: wide_product(left, right), lambda: widened_product(left, right)
    )


def frozen_head_product(weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Product:
    """`rows -> rows @ weight.T + bias` in fp32, from factors in the type of a weight that stays as it is."""
    dtype = weight.dtype
    multiply = frozen_product(weight.float()) if weight.is_cpu else head_product(weight.T, kernels)

    def logits(rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            products = multiply(rows.to(dtype))
        return products if bias is None else products.add_(bias)

    return logits


class _Product(torch.autograd.Function):
    """It keeps the weight itself for the backward pass, and not a rounded copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Linear) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.dtype = x.dtype
        ctx.layer = layer
        ctx.weight = weight
        factor = layer.rounded(weight, x.dtype).T
        if not layer.is_head:
            return product(x, factor)
        # Detached, since autograd would forbid a model to change a view of ours in place.
        return head_product(factor, layer.kernels)(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight = ctx.weight
        all_rows = grad.to(ctx.dtype).reshape(-1, grad.shape[-1])
        # The tokens of a clipped response have no gradient, in any layer.
        counting = rows_that_count(all_rows)
        grad_rows = _only(counting, all_rows)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = product(grad_rows, ctx.layer.rounded(weight, ctx.dtype))
            if counting is not None:
                grad_x = grad_x.new_zeros(len(all_rows), weight.shape[1]).index_copy_(0, counting, grad_x)
            grad_x = grad_x.view(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            grad_weight = _weight_gradient(ctx.layer, weight, grad_rows.T, _only(counting, x.reshape(-1, x.shape[-1])))
        return grad_x, grad_weight, None


def _weight_gradient(layer: Linear, weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """`left @ right`, or None if it has gone straight into the gradient of the minibatch's earlier passes."""

    def wide() -> Tensor | None:
        if weight.grad is None or not layer.rounded.holding:  # FSDP, for one, manages gradients itself
            return wide_product(left, right)
        add_wide_product(weight.grad, left, right)
        return None

    return layer.kernels.run(Kernel.WIDE_GRADIENT, wide, lambda: product(left, right))


def _only(index: Tensor | None, rows: Tensor) -> Tensor:
    return rows if index is None else rows.index_select(0, index)
