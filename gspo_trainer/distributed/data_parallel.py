"""The ranks that hold one model between them: each a whole copy (DDP), or a shard of one (FSDP).

The functions on tensors take one that FSDP has spread over the ranks, or a plain one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from gspo_trainer.distributed.communicator import Communicator, process_group

# Given a shard and the index of its first row, the shard in a narrower type.
Rounding = Callable[[Tensor, int], Tensor]


class DataParallelGroup(Communicator):
    """Each run of `shard_size` members holds one copy of the model."""

    mesh: DeviceMesh  # ("replicate", "shard"), if there are several members

    def __init__(
        self,
        members: Sequence[int],
        own_rank: int,
        device: torch.device,
        timeout: timedelta,
        shard_size: int,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__(members, own_rank, device, timeout)
        self.shard_size = shard_size
        self.sharded = shard_size > 1
        self.copies = self.count // shard_size
        self.tell = tell  # passes a notice to the user
        if self.count == 1:
            return
        # From our own groups, because those that a mesh makes itself have torch's short time limit.
        grid = torch.tensor(self.members).view(self.copies, shard_size)
        rows = [process_group(tuple(row), device.type, timeout, "") for row in grid.tolist()]
        columns = [process_group(tuple(column), device.type, timeout, "") for column in grid.T.tolist()]
        if not self.is_member:
            return
        groups = [columns[self.rank % shard_size], rows[self.rank // shard_size]]
        self.mesh = DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicate", "shard"))
        for group in groups:
            if group.size() > 1:  # NCCL takes its memory at first use, which would be at the peak of a pass
                dist.all_reduce(torch.zeros(1, device=device), group=group)

    def shard(self, module: nn.Module, roundings: Mapping[Tensor, Rounding], kept_whole: set[nn.Parameter]) -> None:
        """Under FSDP, spread over the ranks those of the module's weights that are not spread yet.

        A weight that has a rounding is sent rounded, so it must be one that only ever acts rounded.
        """
        if not self.sharded:
            return
        by_name = {name: roundings[weight] for name, weight in module.named_parameters() if weight in roundings}
        # The root too, or it would keep a stale whole copy after a pass without gradients.
        mesh = self.mesh if self.copies > 1 else self.mesh["shard"]
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=kept_whole)
        _send_rounded(module, {module.get_parameter(name): rounding for name, rounding in by_name.items()})

    def gather_weights_for(self, module: nn.Module, method: str) -> None:
        """Under FSDP, have another method of a sharded module get its whole weights, as `forward` does."""
        register_fsdp_forward_method(module, method)

    def sum_in_next_pass(self, model: nn.Module, within_a_copy: bool, across_copies: bool) -> None:
        """Under FSDP, say which sums of gradients the next backward pass makes. The others wait for a later one."""
        if isinstance(model, FSDPModule):
            model.set_requires_gradient_sync(within_a_copy)
            model.set_requires_all_reduce(across_copies)

    @property
    def gradient_divisor(self) -> int:
        """What to multiply a loss by: FSDP averages gradients over the ranks, where we want their sum."""
        return self.count if self.sharded else 1

    def sum_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Under DDP, one sum for each optimizer step; FSDP has summed during the backward passes.

        torch's DDP wrapper syncs inside a last backward pass, which a rank whose responses are all
        flat or clipped never runs.
        """
        if not self.sharded:
            self.all_reduce(gradients)

    def norm(self, tensors: Sequence[Tensor]) -> float:
        """The Euclidean norm of whole tensors, whether or not they are sharded."""
        square = torch.nn.utils.get_total_norm([local_part(tensor) for tensor in tensors]).double().square()
        if self.sharded:
            dist.all_reduce(square, group=self.mesh.get_group("shard"))
        return square.sqrt().item()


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


def _send_rounded(module: Any, roundings: Mapping[Tensor, Rounding]) -> None:
    """FSDP's own mixed precision rounds to the nearest value, and rounds the norms and the gradients too.

    So we use its all-gather extensions. It looks for them on each shard, which is meant to be of a tensor subclass.
    Plain attributes do as well, and leave the shards plain tensors for the optimizer.
    """
    for managed in module._get_fsdp_state()._fsdp_param_group.fsdp_params if roundings else []:
        if rounding := roundings.get(managed.sharded_param):
            sender = _RoundedSender(managed.sharded_param, managed.padded_sharded_param_size[0], rounding)
            shard = managed.sharded_param._local_tensor
            shard.fsdp_pre_all_gather = sender.before
            shard.fsdp_post_all_gather = sender.after
            managed._init_extensions()


class _RoundedSender:
    """The gathered weight is widened again, so that its gradient is in fp32. Rounding it once more changes nothing."""

    def __init__(self, weight: Tensor, padded_rows: int, rounding: Rounding) -> None:
        self._shard = local_part(weight)
        self._first_row = local_rows(weight).start
        self._padded_rows = padded_rows
        self._rounding = rounding

    def before(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[tuple[Tensor], None]:
        rounded = self._rounding(self._shard, self._first_row)
        if missing := self._padded_rows - len(rounded):
            rounded = F.pad(rounded, [0, 0] * (rounded.ndim - 1) + [0, missing])
        return (rounded,), None

    def after(self, gathered: Sequence[Tensor], metadata: None, dtype: torch.dtype, out: Tensor | None = None) -> Any:
        (rounded,) = gathered
        if out is None:
            weight = rounded.to(dtype)
            return weight, (weight,)
        # Through `data`, or autograd would think that a weight it has saved had changed.
        out.data.copy_(rounded[: len(out)])
        return None
