"""Products of half-precision factors with an fp32 result, for logits and attention scores.

Both go into a softmax, where a value in the tens or the thousands must keep its decimals.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.runtime.cpu import frozen_product, product

Product = Callable[[Tensor], Tensor]


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` on a GPU's half-precision units. `right` is a matrix, or has the batch dimensions of `left`."""
    if right.ndim == 2:
        return torch.mm(left.flatten(0, -2), right, out_dtype=torch.float32).unflatten(0, left.shape[:-1])
    return torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32).unflatten(0, left.shape[:-2])


def add_wide_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right` for matrices, in the same kernel."""
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def widened_product(left: Tensor, right: Tensor) -> Tensor:
    """The plain twin of `wide_product`."""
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
