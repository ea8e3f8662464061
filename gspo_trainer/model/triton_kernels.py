# mypy: allow-untyped-defs
"""The kernels that are written in Triton, each after the call that launches it. Only `with_triton` imports this.

All compute in fp32, with 64-bit offsets. None is tuned at run time or waits for the host, so a CUDA graph can record
it once it has run. Triton would compile an argument's annotation in, so only constants have one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

FULL_TILES_FROM = 48  # rows an expert. With fewer, as in decoding, the tiles are as low as a tensor core allows.


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Each row times its expert's matrix in `weight`. `ends` says where each expert's rows end."""
    experts, inner, width = weight.shape
    out = rows.new_empty(len(rows), width)
    tile = 64 if len(rows) >= FULL_TILES_FROM * experts else 16
    most_tiles = (len(rows) + experts * (tile - 1)) // tile
    sizes = experts, inner, width, weight.stride(), triton.next_power_of_2(experts)
    _grouped_product[(most_tiles * triton.cdiv(width, 128),)](rows.contiguous(), weight, ends, out, *sizes, tile)
    return out


@triton.jit
def _grouped_product(rows, weight, ends, out, experts, inner, width, strides, SLOTS: tl.constexpr, TILE: tl.constexpr):
    # Programs that share a matrix are neighbours, so that all but the first find it in the cache.
    tile = tl.program_id(0) // tl.cdiv(width, 128)
    column = tl.program_id(0) % tl.cdiv(width, 128) * 128 + tl.arange(0, 128)[None, :]
    slot = tl.arange(0, SLOTS)
    loads = tl.load(ends + slot, slot < experts, 0) - tl.load(ends + slot - 1, (slot > 0) & (slot < experts), 0)
    tiles = tl.cdiv(loads, TILE)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int64))
    if expert < experts:
        row = tile * TILE + tl.sum(tl.where(is_earlier, loads - tiles * TILE, 0)) + tl.arange(0, TILE)[:, None]
        is_own = row < tl.load(ends + expert)
        columns = weight + expert * strides[0] + column.to(tl.int64) * strides[2]
        total = tl.zeros((TILE, 128), tl.float32)
        for start in range(0, inner, 64):
            k = start + tl.arange(0, 64).to(tl.int64)
            left = tl.load(rows + row * inner + k[None, :], is_own & (k[None, :] < inner), 0.0)
            right = tl.load(columns + k[:, None] * strides[1], (k[:, None] < inner) & (column < width), 0.0)
            total = tl.dot(left, right, total)
        tl.store(out + row * width + column, total, is_own & (column < width))


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """For each expert, `left.T @ right` over its rows, in fp32."""
    height, width = left.shape[1], right.shape[1]
    out = left.new_empty(len(ends), height, width, dtype=torch.float32)
    grid = triton.cdiv(width, 128), triton.cdiv(height, 128), len(ends)
    _grouped_outer[grid](left.contiguous(), right.contiguous(), ends, out, height, width, num_warps=8)
    return out


@triton.jit
def _grouped_outer(left, right, ends, out, height, width):
    column = tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]
    line = tl.program_id(1) * 128 + tl.arange(0, 128)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(ends + expert)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), end, 32):
        row = start + tl.arange(0, 32).to(tl.int64)
        one = tl.load(left + row[None, :] * height + line, (row[None, :] < end) & (line < height), 0.0)
        other = tl.load(right + row[:, None] * width + column, (row[:, None] < end) & (column < width), 0.0)
        total = tl.dot(one, other, total)
    tl.store(out + (expert * height + line) * width + column, total, (line < height) & (column < width))


def gated(gate: Tensor, up: Tensor, grad: Tensor | None = None) -> list[Tensor]:
    """`[silu(gate) * up]`, or, given the gradient of that, those of `gate` and `up`."""
    width = gate.shape[-1]
    out = gate.new_empty(gate.shape)
    grad, grad_up = (None, None) if grad is None else (grad.contiguous(), up.new_empty(up.shape))
    gate, up = gate.reshape(-1, width), up.reshape(-1, width)  # they may be the halves of one product
    _gated[len(gate), triton.cdiv(width, 1024)](gate, up, grad, out, grad_up, width, gate.stride(), up.stride())
    return [out] if grad_up is None else [out, grad_up]


@triton.jit
def _gated(gate, up, grad, out, grad_up, width, gate_strides, up_strides):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * 1024 + tl.arange(0, 1024)
    place, inside = row * width + column, column < width
    x = tl.load(gate + row * gate_strides[0] + column * gate_strides[1], inside).to(tl.float32)
    y = tl.load(up + row * up_strides[0] + column * up_strides[1], inside).to(tl.float32)
    sigmoid = tl.sigmoid(x)
    if grad is None:
        tl.store(out + place, x * sigmoid * y, inside)
    else:
        common = tl.load(grad + place, inside).to(tl.float32) * sigmoid
        tl.store(out + place, common * y * (1 + x * (1 - sigmoid)), inside)
        tl.store(grad_up + place, common * x, inside)


def turned(states: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The halves of states [batch, heads, tokens, width], mixed by [batch, 1, tokens, from, to, width / 2]."""
    batch, heads, tokens, width = states.shape
    out = torch.empty_like(states, dtype=dtype)
    matrix = matrix.expand(batch, 1, tokens, 2, 2, width // 2)
    sizes = heads, width // 2, triton.next_power_of_2(heads), triton.next_power_of_2(width // 2)
    _turned[tokens, batch](states, matrix, out, states.stride(), matrix.stride(), out.stride(), *sizes)
    return out


@triton.jit
def _turned(states, matrix, out, by, matrix_by, out_by, heads, half, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, column = tl.arange(0, HEADS)[:, None].to(tl.int64), tl.arange(0, HALF)[None, :].to(tl.int64)
    inside = (head < heads) & (column < half)
    source = states + row * by[0] + head * by[1] + token * by[2]
    first = tl.load(source + column * by[3], inside).to(tl.float32)
    second = tl.load(source + (half + column) * by[3], inside).to(tl.float32)
    target = out + row * out_by[0] + head * out_by[1] + token * out_by[2]
    for to in tl.static_range(2):
        entry = matrix + row * matrix_by[0] + token * matrix_by[2] + to * matrix_by[4] + column * matrix_by[5]
        mixed = first * tl.load(entry, column < half) + second * tl.load(entry + matrix_by[3], column < half)
        tl.store(target + (to * half + column) * out_by[3], mixed, inside)


def softmax_at(logits: Tensor, targets: Tensor, scale: float, peak: float, grad: Tensor | None) -> Tensor:
    """`log softmax(scale * logits)[target]` as [rows, 1]. `grad` gets `peak * (softmax - onehot(target))`."""
    rows, width = logits.shape
    out = logits.new_empty(rows, 1)
    _softmax_at[(rows,)](logits.contiguous(), targets.contiguous(), out, grad, width, scale, peak, num_warps=8)
    return out


@triton.jit
def _softmax_at(logits, targets, out, grad, width, scale, peak):
    row = tl.program_id(0).to(tl.int64)
    own = logits + row * width
    largest = tl.full((), -1e30, tl.float32)  # finite, since a whole block may be ruled out
    total = tl.zeros((), tl.float32)
    for start in range(0, width, 4096):
        column = start + tl.arange(0, 4096)
        x = tl.load(own + column, column < width, float("-inf"))
        larger = tl.maximum(largest, tl.max(x))
        total = total * tl.exp((largest - larger) * scale) + tl.sum(tl.exp((x - larger) * scale))
        largest = larger
    target = tl.load(targets + row)
    tl.store(out + row, (tl.load(own + target) - largest) * scale - tl.log(total))
    if grad is not None:
        for start in range(0, width, 4096):
            column = start + tl.arange(0, 4096)
            share = tl.exp((tl.load(own + column, column < width, float("-inf")) - largest) * scale) / total
            tl.store(grad + row * width + column, peak * tl.where(column == target, share - 1, share), column < width)
