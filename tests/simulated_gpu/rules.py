"""What a real GPU refuses, and when it makes the host wait. These are written from torch's source, not observed."""

from functools import cache

import torch

aten = torch.ops.aten

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs their result, or its size.
READ_BY_THE_HOST = {
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten.masked_scatter_backward,
    aten.bincount,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
}
# Optimizers pass step counts from the host to these.
TAKE_HOST_TENSORS = {aten.copy_, aten._foreach_copy_, aten._foreach_addcdiv_}
GROUPED_ON_THE_DEVICE = {torch.bfloat16}  # for other types, the grouped product loops on the host


def check_devices(operation, args, kwargs, tensors):
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        devices = {tensor.device for tensor in _on_one_device(operation, args, tensors)}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {names} in {operation}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {operation}")


def _on_one_device(operation, args, tensors):
    if operation.overloadpacket in TAKE_HOST_TENSORS:
        return []
    if operation.overloadpacket in INDEXING and args[0].is_cuda:
        host_indices = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in host_indices]
    # A host tensor of no dimensions counts as a number, unless it is written to.
    written = args[0] if operation._schema.is_mutable and args else None
    return [tensor for tensor in tensors if tensor.is_cuda or tensor.ndim or tensor is written]


@cache
def _may_wait(operation):
    sometimes = {aten._to_copy, aten.copy_, aten.repeat_interleave, aten.histc, aten._grouped_mm}
    return operation.overloadpacket in READ_BY_THE_HOST | INDEXING | sometimes


def waits_for_host(operation, args, kwargs, capability):
    if not _may_wait(operation):
        return False
    kind = operation.overloadpacket
    if kind in READ_BY_THE_HOST:
        return True
    if kind is aten._to_copy:
        target = kwargs.get("device") or args[0].device
        return (target.type == "cuda") != args[0].is_cuda and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return args[0].is_cuda != args[1].is_cuda and not any(args[2:])
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        fills_with_a_number = kind is not aten.index and args[2].is_cpu
        has_mask = any(index.dtype == torch.bool for index in indices)
        return any(index.is_cpu for index in indices) or (has_mask and not fills_with_a_number)
    if kind is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if kind is aten.histc:
        return not any(args[2:])  # with no range given, it takes the data's
    return not (args[0].dtype in GROUPED_ON_THE_DEVICE and capability[0] in (9, 10))  # _grouped_mm


def check_flash_attention(query, key, value, bounds, capability):
    if capability < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if {query.dtype, key.dtype, value.dtype} not in ({torch.float16}, {torch.bfloat16}):
        raise RuntimeError("FlashAttention only supports fp16 and bf16, the same for query, key and value")
    if query.shape[-1] % 8 or query.shape[-1] > 256 or query.shape[-1] != value.shape[-1]:
        raise RuntimeError("FlashAttention needs one head size, a multiple of 8 and at most 256")
    if any(states.stride(-1) != 1 for states in (query, key, value)):
        raise RuntimeError("FlashAttention needs a contiguous last dimension")
    if any(each.dtype != torch.int32 for each in bounds):
        raise RuntimeError("cu_seqlens must have dtype int32")


def check_paging(query, key, query_bounds, lengths, table):
    if table is None:
        return
    if key.ndim != 4 or key.shape[1] % 256:
        raise RuntimeError("FlashAttention needs blocks of a multiple of 256 tokens")
    if lengths is None or {lengths.dtype, table.dtype} != {torch.int32} or table.stride(-1) != 1:
        raise RuntimeError("block_table and seqused_k must be contiguous and have dtype int32")
    if not len(lengths) == len(table) == len(query_bounds) - 1:
        raise RuntimeError("block_table and seqused_k need a row for each segment")
