"""Runs fused experts in the compute type. Autocast does not reach transformers' own products for them.

A CPU loops over the experts. A GPU must not, since the loop's bounds would make the host wait in every layer. It uses
torch's grouped kernel where that needs no host, or else the one in Triton, and failing both, padded tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gspo_trainer.model.kernels import Kernel, Kernels, with_triton
from gspo_trainer.model.linear import in_compute_type
from gspo_trainer.model.rounding import dithered, dithered_with_gradient
from gspo_trainer.runtime.cpu import product

# Up to here, giving every expert a row for every token costs about as much as reading the experts' weights.
FEW_TOKENS = 512


def fused_experts(model: nn.Module) -> list[Any]:
    """The modules that hold their experts in transformers' common form: one tensor for each projection."""
    return [module for module in model.modules() if {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()]


@dataclass
class ExpertsForward:
    """The forward of a model's fused experts. Unless `grouped`, it only rounds their weights."""

    kernels: Kernels
    grouped: bool = False

    def __call__(self, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        hidden = in_compute_type(hidden_states)
        with torch.autocast(hidden.device.type, enabled=False):
            if self.grouped:
                out = _grouped_forward(experts, hidden, top_k_index, top_k_weights, self.kernels)
            else:
                out = type(experts).forward(_Rounded(experts, hidden.dtype), hidden, top_k_index, top_k_weights)
        return out.to(hidden_states.dtype)


class Products(Protocol):
    """Rows are sorted by expert. `weight` is [experts, a, b], and `transpose` multiplies by [b, a] instead."""

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        """Each row times the matrix of its expert."""

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """For each expert, `left.T @ right` over its rows."""


class Looped:
    """One product for each expert that has rows: the fallback."""

    def __init__(self, ends: Tensor) -> None:
        self._bounds = ends[:-1].tolist()

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        pairs = zip(rows.tensor_split(self._bounds), weight.mT if transpose else weight, strict=True)
        return torch.cat([product(part, matrix.to(rows.dtype)) for part, matrix in pairs if len(part)])

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        pairs = zip(left.tensor_split(self._bounds), right.tensor_split(self._bounds), strict=True)
        return torch.stack([product(one.T, other) for one, other in pairs])


class GroupedKernel:
    """torch's grouped product, which reads the experts' bounds on the device."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends.int()

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        matrices = weight.to(rows.dtype)
        return F.grouped_mm(rows, matrices.mT if transpose else matrices, offs=self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        is_idle = self._ends.diff(prepend=self._ends.new_zeros(1)) == 0
        # On Blackwell, the kernel leaves the result of an expert with no rows unwritten.
        return F.grouped_mm(left.T, right, offs=self._ends).masked_fill_(is_idle[:, None, None], 0)


class TritonKernel:
    """The same in Triton, for the types and GPUs that torch's lacks. Only an expert's last tile is padded."""

    def __init__(self, ends: Tensor) -> None:
        self._ends = ends.long()

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        matrices = weight.to(rows.dtype)
        return with_triton().grouped_product(rows, matrices.mT if transpose else matrices, self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return with_triton().grouped_outer(left, right, self._ends)


class TileForEachExpert:
    """One batched product in which each expert has a row for every token. The weights are read where they lie."""

    def __init__(self, expert: Tensor, token: Tensor, experts: int, tokens: int) -> None:
        self._shape = experts, tokens
        self._place = expert * tokens + token

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        return _tiled_product(rows, weight.to(rows.dtype), transpose, self._place, self._shape)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return _tiled(left, self._place, self._shape).mT @ _tiled(right, self._place, self._shape)


class TilesByLoad:
    """One batched product over tiles of the mean load. However uneven the load, twice as many as experts suffice."""

    def __init__(self, expert: Tensor, ends: Tensor) -> None:
        self._experts = len(ends)
        size = -(-len(expert) // self._experts)
        self._shape = len(expert) // size + self._experts, size
        load = ends.diff(prepend=ends.new_zeros(1))
        tiles = (load + size - 1) // size
        tile_ends = tiles.cumsum(0)
        shift = (tile_ends - tiles) * size - (ends - load)
        self._place = torch.arange(len(expert), device=ends.device) + shift[expert]
        numbers = torch.arange(self._shape[0], device=ends.device)
        self._owner = torch.searchsorted(tile_ends, numbers, right=True).clamp_(max=self._experts - 1)

    def times(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        matrices = weight.to(rows.dtype).index_select(0, self._owner)
        return _tiled_product(rows, matrices, transpose, self._place, self._shape)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        by_tile = _tiled(left, self._place, self._shape).mT @ _tiled(right, self._place, self._shape)
        return by_tile.new_zeros(self._experts, *by_tile.shape[1:]).index_add_(0, self._owner, by_tile)


class Assignment:
    """The choices [tokens, experts a token] as rows that are sorted by expert. A token's choices differ."""

    def __init__(self, choices: Tensor, experts: int, kernels: Kernels) -> None:
        self.expert, self.order = choices.flatten().long().sort(stable=True)
        self._tokens, self._choices_a_token = choices.shape
        self._experts = experts
        self._kernels = kernels

    def project(self, rows: Tensor, weight: Tensor, transpose: bool) -> Tensor:
        """`Products.times`, with gradients."""
        return _Projection.apply(rows, weight, transpose, self)

    def compute(self, work: Callable[[Products], Tensor]) -> Tensor:
        """Do `work` with the first grouped kernel that is on, and otherwise in the way that suits the device."""
        run = self._kernels.run
        by_triton = partial(
            run, Kernel.TRITON_PRODUCT, lambda: work(TritonKernel(self._ends)), lambda: work(self._without_kernel)
        )
        return run(Kernel.GROUPED_PRODUCT, lambda: work(GroupedKernel(self._ends)), by_triton)

    @cached_property
    def _ends(self) -> Tensor:
        return torch.searchsorted(self.expert, torch.arange(self._experts, device=self.expert.device), right=True)

    @cached_property
    def _without_kernel(self) -> Products:
        if self.expert.is_cpu:
            return Looped(self._ends)
        if self._tokens <= FEW_TOKENS:
            return TileForEachExpert(self.expert, self.order // self._choices_a_token, self._experts, self._tokens)
        return TilesByLoad(self.expert, self._ends)


class _Projection(torch.autograd.Function):
    """It keeps neither the tiles nor the rounded weights for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, transpose: bool, assignment: Assignment) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.transpose, ctx.assignment = transpose, assignment
        factor = dithered(weight, rows.dtype)
        return assignment.compute(lambda products: products.times(rows, factor, transpose))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = ctx.assignment.compute(lambda products: products.times(grad, weight, not ctx.transpose))
        if ctx.needs_input_grad[1]:
            factors = (grad, rows) if ctx.transpose else (rows, grad)
            grad_weight = ctx.assignment.compute(lambda products: products.outer(*factors)).to(weight.dtype)
        return grad_rows, grad_weight, None, None


def _tiled(rows: Tensor, place: Tensor, shape: tuple[int, int]) -> Tensor:
    return rows.new_zeros(shape[0] * shape[1], rows.shape[1]).index_copy_(0, place, rows).unflatten(0, shape)


def _tiled_product(rows: Tensor, matrices: Tensor, transpose: bool, place: Tensor, shape: tuple[int, int]) -> Tensor:
    products = _tiled(rows, place, shape) @ (matrices.mT if transpose else matrices)
    return products.flatten(0, 1).index_select(0, place)


def _grouped_forward(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor, kernels: Kernels) -> Tensor:
    assignment = Assignment(choices, len(experts.down_proj), kernels)

    def project(rows: Tensor, name: str) -> Tensor:
        out = assignment.project(rows, getattr(experts, name), transpose=not experts.is_transposed)
        if experts.has_bias:
            return out + getattr(experts, f"{name}_bias").index_select(0, assignment.expert).to(out.dtype)
        return out

    rows = hidden.repeat_interleave(choices.shape[1], dim=0).index_select(0, assignment.order)
    if experts.has_gate:
        inner = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        inner = experts.act_fn(project(rows, "up_proj"))
    by_expert = project(inner, "down_proj")
    by_token = torch.empty_like(by_expert).index_copy_(0, assignment.order, by_expert).unflatten(0, choices.shape)
    return (by_token * weights[:, :, None]).sum(1, dtype=torch.float32)


class _Rounded:
    """A module as it would be with its weights in `dtype`."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return dithered_with_gradient(value, self._dtype) if value.ndim == 3 else value.to(self._dtype)
