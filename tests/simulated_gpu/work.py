"""What an operation would cost a GPU: a launch, bytes read and written, and matrix work."""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch

from simulated_gpu import triton_twins

aten = torch.ops.aten

NO_KERNEL = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    aten._local_scalar_dense,
    aten.set_,
    aten.record_stream,
    aten.is_pinned,
}
# Of their first argument, these touch only as much as they take out or put in.
GATHERS = {aten.index, aten.index_select, aten.gather, aten.embedding}
SCATTERS = {aten.index_put_, aten.index_copy_, aten.index_add_, aten.scatter_, aten.scatter_add_}
# These take a shape or a place from their first argument, and no values.
OVERWRITES = {aten.copy_, aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones}
# Where each product's two factors start among its arguments.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten._grouped_mm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1}


class Launch(NamedTuple):
    name: str
    read: int  # bytes
    written: int
    flop: int = 0  # of matrix work
    dtype: torch.dtype | None = None  # of that work's factors
    shapes: tuple = ()  # likewise
    replayed: bool = False


class Sync(NamedTuple):
    name: str


@dataclass
class Tally:
    launches: list[Launch] = field(default_factory=list)
    syncs: list[Sync] = field(default_factory=list)

    def __call__(self, event):
        (self.syncs if isinstance(event, Sync) else self.launches).append(event)

    @property
    def products(self):
        return [launch for launch in self.launches if launch.flop]

    def flop_by_type(self):
        totals = Counter()
        for launch in self.products:
            totals[launch.dtype] += launch.flop
        return totals


@cache
def launches_kernel(operation):
    return not (operation.is_view or operation.overloadpacket in NO_KERNEL or torch.Tag.inplace_view in operation.tags)


def launch_of(operation, args, inputs, outputs):
    if operation is triton_twins.LAUNCH:
        return triton_launch(args[0], triton_twins.arguments_of(*args[1:]))
    kind = operation.overloadpacket
    read, written = sum(map(_stored_bytes, inputs)), sum(map(_stored_bytes, outputs))
    if kind in GATHERS or kind in SCATTERS or kind in OVERWRITES:
        read -= _stored_bytes(args[0])
    if kind in GATHERS:
        read += written
    if operation is aten.addmm.dtype_out:  # its output is among its arguments a second time
        read -= written
    if kind in SCATTERS:
        written = read
    if operation.name() == "torch_attn::_varlen_attn" and args[1].ndim == 4:
        read = (
            2 * len(args[0]) * args[6] * args[1].shape[2:].numel() * args[1].element_size()
        )  # as if every row were the longest, and shared nothing
    flop, factors = _matrix_work(operation, args, outputs)
    if not factors:
        return Launch(str(kind), read, written)
    return Launch(str(kind), read, written, flop, factors[0].dtype, tuple(tuple(each.shape) for each in factors))


def triton_launch(name, given, loads=None):
    """`loads` has the rows of each expert. As for torch's products, a factor that tiles share is read once."""
    sizes = {key: _stored_bytes(value) for key, value in given.items() if isinstance(value, torch.Tensor)}
    written = sum(sizes.pop(key, 0) for key in triton_twins.TWINS[name].writes)
    read, label = sum(sizes.values()), f"triton.{name.lstrip('_')}"
    if name == "_softmax_at" and given["grad"] is not None:
        read += sizes["logits"]  # the rows in progress are too large for the cache
    if "ends" not in given:
        return Launch(label, read, written)
    left, right = list(given.values())[:2]
    loads = loads or typical_loads(len(left), len(given["ends"]))
    if name == "_grouped_product":
        tile = given["TILE"], 64, 128
        sides = right.shape[1:]
        read -= sizes["weight"] * loads.count(0) // len(loads)
    else:
        tile = 32, 128, 128
        sides = left.shape[1], right.shape[1]
    rows = sum(_padded(load, tile[0]) for load in loads)
    flop = 2 * rows * _padded(sides[0], tile[1]) * _padded(sides[1], tile[2])
    return Launch(label, read, written, flop, left.dtype, (tuple(left.shape), tuple(right.shape)))


@cache
def typical_loads(rows, experts):
    """Counting sees no values, so it assumes a router whose experts are unevenly popular, by a log-normal law."""
    draws = random.Random(0)
    popularity = [draws.lognormvariate(0, 0.5) for _ in range(experts)]
    chosen = Counter(draws.choices(range(experts), popularity, k=rows))
    return [chosen[expert] for expert in range(experts)]


def _padded(size, tile):
    return -(-size // tile) * tile


def _stored_bytes(tensor):
    """A dimension that is only broadcast is read once."""
    count = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride else min(size, 1)
    return count


def _matrix_work(operation, args, outputs):
    """The operations, and the factors."""
    kind, name = operation.overloadpacket, operation.name()
    if kind in PRODUCTS:
        left, right = args[PRODUCTS[kind] :][:2]
        return 2 * left.numel() * right.shape[-1], (left, right)
    if name == "bitsandbytes::gemm_4bit":
        return 2 * args[0].numel() * outputs[0].shape[-1], (args[0],)
    backward = name.endswith("backward")
    products = 5 if backward else 2
    if "_flash_attention_for_cpu" in name:
        query, key = args[backward:][:2]
        return products * 2 * query.numel() * key.shape[-2], (query, key)
    if name.startswith("torch_attn::_varlen_attn"):
        query, key = args[backward:][:2]
        longest_queries, longest_keys = args[8:10] if backward else args[5:7]
        keys_seen = longest_keys - longest_queries // 2  # as if every segment were the longest
        return products * 2 * query.numel() * keys_seen, (query, key)
    return 0, ()
