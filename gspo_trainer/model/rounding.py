"""Rounds trained weights to half precision so that a small update is seen.

A checkpoint saved in bf16 starts with every weight exactly on a half-precision value, so rounding to the nearest one
hides each update until it has grown to half a unit. Here a fixed dither is added to the bits that will be dropped, and
they are then cut off. A weight that is on a value stays there, and any other is right on average.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from gspo_trainer.distributed.data_parallel import joined_parts, local_part, local_rows

DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}
LONGEST_INDEX = 1 << 21  # the most that a weight's dimensions may add up to


def dithered(weight: Tensor, dtype: torch.dtype, first_row: int = 0) -> Tensor:
    """`weight.to(dtype)`, with no gradient. A shard that gives its first row rounds as the whole does."""
    weight = weight.detach()
    if weight.dtype != torch.float32 or dtype not in DROPPED_BITS:
        return weight.to(dtype)
    # Indexed by the sum of a weight's coordinates, so that it differs along every row and column and takes no memory.
    dither = _dither(dtype, weight.device)[first_row:].as_strided(weight.shape, [1] * weight.ndim)
    bits = weight.view(torch.int32) + dither
    return bits.bitwise_and_(-1 << DROPPED_BITS[dtype]).view(torch.float32).to(dtype)


class RoundedWeights:
    """`dithered`, with a memory: within `unchanged`, each weight is rounded once, however many passes use it."""

    def __init__(self) -> None:
        self._may_hold = True
        self._held: dict[Tensor, Tensor] | None = None

    def __call__(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if self._held is None or weight.dtype == dtype:
            return dithered(weight, dtype)
        if weight not in self._held or self._held[weight].dtype != dtype:
            self._held[weight] = dithered(weight, dtype)
        return self._held[weight]

    @property
    def holding(self) -> bool:
        """Whether copies are held just now, as they are in the passes of an update on unsharded weights."""
        return self._held is not None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """No weight may change inside this context. The copies are dropped at its end."""
        self._held = {} if self._may_hold else None
        try:
            yield
        finally:
            self._held = None

    def stop_holding(self) -> bool:
        """Round for each product from now on, to save memory. Returns whether any copy was held."""
        held_any = bool(self._held)
        self._may_hold = False
        self._held = None
        return held_any


def whole_and_dithered(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Each rank rounds its own shard, which halves what is sent. All ranks call this together."""
    return joined_parts(dithered(local_part(weight), dtype, local_rows(weight).start or 0), like=weight)


def dithered_with_gradient(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`dithered`, for code that leaves the backward pass to autograd."""
    if weight.dtype == dtype:
        return weight
    return (weight + (dithered(weight, dtype) - weight.detach())).to(dtype)


@cache
@torch.inference_mode(False)
def _dither(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Multiples of the golden ratio, which spread evenly over any run of indices."""
    fractions = torch.arange(LONGEST_INDEX, device=device) * 0x9E3779B9 & 0xFFFFFFFF
    return (fractions >> 32 - DROPPED_BITS[dtype]).int()
