"""Twins of the kernels that only CUDA has, or that a CPU runs too slowly. All of them sum in fp32, as a GPU does."""

import math
from itertools import pairwise

import torch
import torch.nn.attention.varlen
import torch.nn.functional as F

from simulated_gpu import triton_twins

aten = torch.ops.aten
HALF = torch.float16, torch.bfloat16
VARLEN_FORWARD = torch.ops.torch_attn._varlen_attn.default
VARLEN_BACKWARD = torch.ops.torch_attn._varlen_attn_backward.default


def _widened(operation, factors):
    def product(*args, **kwargs):
        types = {each.dtype for each in args[:factors]}
        if len(types) > 1:
            raise RuntimeError(f"expected the factors of {operation} to have the same dtype, but got {types}")
        if args[0].dtype not in HALF:
            return operation(*args, **kwargs)
        return operation(*(each.float() for each in args[:factors]), *args[factors:], **kwargs).to(args[0].dtype)

    return product


def _with_output_type(operation):
    def product(*args, out=None, **kwargs):
        *tensors, out_dtype = args
        if tensors[-2].dtype != tensors[-1].dtype:
            raise RuntimeError(f"expected the factors of {operation} to have the same dtype")
        result = operation(*(each.float() for each in tensors), **kwargs).to(out_dtype)
        return result if out is None else out.copy_(result)

    return product


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """Two matrices are grouped along the dimension that is summed, and otherwise the left one's rows are."""
    if left.dtype != right.dtype:
        raise RuntimeError("expected the factors of _grouped_mm to have the same dtype")
    for factor in (left, right):
        if min(factor.stride()[-2:]) != 1 or max(factor.stride()[-2:]) * factor.element_size() % 16:
            raise RuntimeError("strides should be multiple of 16 bytes")
    if left.is_meta:
        return left.new_empty((*(offs.shape if right.ndim == 2 else ()), len(left), right.shape[-1]))
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if right.ndim == 2:
        return torch.stack([left[:, group].float() @ right[group].float() for group in groups]).to(left.dtype)
    products = [left[group].float() @ matrix.float() for group, matrix in zip(groups, right, strict=True)]
    return torch.cat(products).to(left.dtype)


def _from_half(operation):
    def softmax(values, dim, half_to_float):
        return operation(values.float() if half_to_float else values, dim, False)

    return softmax


def _to_half(operation):
    def backward(grad, output, dim, input_dtype):
        return operation(grad, output, dim, output.dtype).to(input_dtype)

    return backward


def _histc(values, bins=100, min=0, max=0):
    if values.is_meta:
        return values.new_empty(bins)
    return aten.histc(values.double(), bins, min, max).to(values.dtype)


def _rms_norm(x, shape, weight, eps):
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * inverse * weight).to(x.dtype).contiguous(), inverse


def _rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    normed, scaled = x * inverse, grad * weight
    grad_x = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    grad_weight = (grad * normed).flatten(0, -2).sum(0)
    return grad_x.to(x.dtype) if wanted[0] else None, grad_weight.to(weight.dtype) if wanted[1] else None


def _segments(query, key, query_bounds, key_bounds, window):
    """Each one's rows of queries and of keys, and which keys a query sees. Its last query and last key line up."""
    before, after = window
    for (q0, q1), (k0, k1) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        age = torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)
        seen = ((age <= before) | (before < 0)) & ((age >= -after) | (after < 0))
        yield slice(q0, q1), slice(k0, k1), seen


def _by_head(states, heads):
    """[tokens, fewer heads, width] -> [heads, tokens, width]"""
    return states.float().repeat_interleave(heads // states.shape[1], dim=1).transpose(0, 1)


def paging_of(options):
    """`seqused_k` and `block_table`, from the arguments that follow the window. Defaults are not passed."""
    return (*options, None, None, None)[1:3]


def _out_of_their_blocks(key, value, lengths, table):
    """Each segment's keys and values in one run, and their bounds."""
    if lengths.max() > table.shape[1] * key.shape[1] or table.min() < 0 or table.max() >= len(key):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    is_used = torch.arange(table.shape[1] * key.shape[1]) < lengths[:, None]
    return key[table].flatten(1, 2)[is_used], value[table].flatten(1, 2)[is_used], F.pad(lengths.cumsum(0), (1, 0))


def _varlen(query, key, value, query_bounds, key_bounds, max_q, max_k, is_causal, scale, window, *options):
    lengths, table = paging_of(options)
    out, log_sums = torch.empty_like(query), query.new_empty(query.shape[1::-1], dtype=torch.float32)
    if not query.is_meta:
        if table is not None:
            key, value, key_bounds = _out_of_their_blocks(key, value, lengths, table)
        if max_q < query_bounds.diff().max() or max_k < key_bounds.diff().max():
            raise RuntimeError("A segment is longer than max_q or max_k, so the kernel would leave tokens out")
        q, k, v = (_by_head(states, query.shape[1]) for states in (query, key, value))
        for queries, keys, seen in _segments(query, key, query_bounds, key_bounds, window):
            scores = (q[:, queries] @ k[:, keys].mT * scale).masked_fill(~seen, -math.inf)
            log_sums[:, queries] = scores.logsumexp(-1)
            out[queries] = (scores.softmax(-1) @ v[:, keys]).transpose(0, 1)
    return out, log_sums, query.new_zeros(2, dtype=torch.uint64)


def _varlen_backward(grad, query, key, value, out, log_sums, query_bounds, key_bounds, *options):
    """From the saved output and log-sums, as the kernel does, so that wrong ones give a wrong gradient."""
    *_, scale, window = options
    if query.is_meta:
        return tuple(map(torch.empty_like, (query, key, value)))
    g, q, k, v, o = (_by_head(states, query.shape[1]) for states in (grad, query, key, value, out))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for queries, keys, seen in _segments(query, key, query_bounds, key_bounds, window):
        weights = (q[:, queries] @ k[:, keys].mT * scale - log_sums[:, queries, None]).exp().masked_fill(~seen, 0)
        centred = g[:, queries] @ v[:, keys].mT - (g[:, queries] * o[:, queries]).sum(-1, keepdim=True)
        scores = weights * centred * scale
        dq[:, queries] = scores @ k[:, keys]
        dk[:, keys] = scores.mT @ q[:, queries]
        dv[:, keys] = weights.mT @ g[:, queries]
    shared = (each.unflatten(0, (key.shape[1], -1)).sum(1) for each in (dk, dv))
    return tuple(each.transpose(0, 1).to(query.dtype).contiguous() for each in (dq, *shared))


TWINS = {
    aten.mm.default: _widened(aten.mm.default, 2),
    aten.bmm.default: _widened(aten.bmm.default, 2),
    aten.addmm.default: _widened(aten.addmm.default, 3),
    aten.baddbmm.default: _widened(aten.baddbmm.default, 3),
    aten.mm.dtype: _with_output_type(aten.mm.default),
    aten.bmm.dtype: _with_output_type(aten.bmm.default),
    aten.addmm.dtype: _with_output_type(aten.addmm.default),
    aten.addmm.dtype_out: _with_output_type(aten.addmm.default),
    aten._grouped_mm.default: _grouped_mm,
    aten._softmax.default: _from_half(aten._softmax.default),
    aten._log_softmax.default: _from_half(aten._log_softmax.default),
    aten._softmax_backward_data.default: _to_half(aten._softmax_backward_data.default),
    aten._log_softmax_backward_data.default: _to_half(aten._log_softmax_backward_data.default),
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.histc.default: _histc,
    aten.record_stream.default: lambda tensor, stream: None,
    triton_twins.LAUNCH: triton_twins.run,
    VARLEN_FORWARD: _varlen,
    VARLEN_BACKWARD: _varlen_backward,
}


def run(operation, args, kwargs):
    return TWINS.get(operation, operation)(*args, **kwargs)


def scaled_dot_product_attention(
    gpu, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Picks a backend as CUDA's does. torch's fused CPU kernel stands for cuDNN, flash and memory-efficient alike."""
    half = query.dtype in HALF
    cudnn = half and gpu.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled()
    flash = half and gpu.capability >= (8, 0) and attn_mask is None
    shares_heads = query.shape[1] != key.shape[1]
    if shares_heads and not enable_gqa:
        raise RuntimeError("The numbers of query and key heads must match, unless enable_gqa is set")
    if cudnn:
        gpu.cudnn_plans.add((query.shape, key.shape))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    if shares_heads and not (cudnn or flash):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return aten._scaled_dot_product_attention_math(*arguments, scale=scale, enable_gqa=True)[0]
    width = value.shape[-1]
    if width < query.shape[-1]:
        value = F.pad(value, (0, query.shape[-1] - width))
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0][..., :width]
