"""Tensors that FSDP may have spread over the ranks. Each function also takes a plain tensor."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local_rows(tensor: Tensor) -> slice:
    """The rows of a tensor that this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh
    across_shards = mesh.ndim - 1
    rows_per_rank = math.ceil(len(tensor) / mesh.size(across_shards))
    start = min(mesh.get_local_rank(across_shards) * rows_per_rank, len(tensor))
    return slice(start, start + len(tensor.to_local()))


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, detached. It shares the tensor's memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The unsharded tensor, without a copy where possible. All ranks call this together."""
    tensor = tensor.detach().to(dtype or tensor.dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def joined_parts(part: Tensor, like: Tensor) -> Tensor:
    """The whole tensor of which each rank has a `part`, split as `like` is. All ranks call this together."""
    if not isinstance(like, DTensor):
        return part
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(part, like.device_mesh, like.placements, **layout).full_tensor()
