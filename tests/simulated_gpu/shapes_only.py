"""Operations on tensors with no values. Whatever the host reads from one is 1, so nothing is ever skipped."""

import torch
from torch.utils._pytree import tree_map_only

from simulated_gpu import kernels

aten = torch.ops.aten


def run(operation, args, kwargs):
    kind = operation.overloadpacket
    if kind is aten._local_scalar_dense:
        return torch.ones((), dtype=args[0].dtype).item()
    if kind is aten._to_copy and kwargs.get("device") == torch.device("cpu"):
        return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    if kind is aten.empty_like:  # one for the host takes no memory either: it may hold a whole optimizer's state
        kwargs = kwargs | {"device": torch.device("meta")}
    if kind is aten.copy_:
        return args[0].fill_(1) if args[0].is_cpu else args[0]
    if kind is aten.nonzero:
        return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.long)
    if kind is aten.index:
        args = args[0], [_as_positions(index) for index in args[1]]
    if kind is not aten._to_copy:
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta") if tensor.ndim else tensor, args)
    return kernels.run(operation, args, kwargs)


def _as_positions(index):
    is_mask = index is not None and index.dtype == torch.bool
    return index.new_empty(index.shape, dtype=torch.long) if is_mask else index
