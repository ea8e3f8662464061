"""Kernels that only a GPU gains from. Each is used only after it has matched its plain twin at start-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from gspo_trainer.policy.attention import AttentionOptions, Segment

Step = Callable[[], None]
# The kernel has always taken fewer key heads than query heads, but torch 2.11 has no argument to allow it.
GROUPED_QUERIES: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class Kernels:
    wide_scores: bool = False
    split_head: bool = False
    flash_attention: bool = False
    cuda_graphs: bool = False


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in fp32 from half-precision factors, which a GPU need not widen first."""
    if not left.is_cuda:
        return left.float() @ right.float()
    if left.ndim == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32).unflatten(0, left.shape[:-2])


def split_factor(right: Tensor) -> Tensor:
    """The right factor of `split_product`."""
    high, low = _halves(right)
    # Stacked as it lies in memory, so that a transposed weight is not moved about.
    return torch.cat([high, high, low]) if right.is_contiguous() else torch.cat([high.T, high.T, low.T], dim=1).T


def split_product(left: Tensor, right: Tensor) -> Tensor:
    """An fp32 product on half-precision units: each factor is a sum of two bf16 parts, which hold 16 of its bits."""
    high, low = _halves(left.flatten(0, -2))
    return wide_product(torch.cat([high, low, high], dim=1), right).unflatten(0, left.shape[:-1])


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    high = values.bfloat16()
    return high, (values - high).bfloat16()


class FlashAttention:
    """`PackedAttention` in one kernel call, with no padding and no mask."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        start, length, context_start, context_length = torch.tensor(segments).T
        keys = context_length + length
        owner = torch.repeat_interleave(keys)
        position = torch.arange(len(owner)) - (keys.cumsum(0) - keys)[owner]
        origin = torch.where(position < context_length[owner], context_start[owner], (start - context_length)[owner])
        self._key_index = (origin + position).to(device)
        bounds = [torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(device, torch.int32) for sizes in (length, keys)]
        self._extents = bounds[0], bounds[1], int(length.max()), int(keys.max())

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.softcap:
            raise NotImplementedError("The kernel has no soft cap.")
        k, v = (states[0].transpose(0, 1).index_select(0, self._key_index) for states in (key, value))
        # The kernel lines a segment's last query up with its last key, so the context is wholly in the past.
        window = options.window - 1 if options.window else -1, 0
        q = query[0].transpose(0, 1).contiguous()
        out = varlen_attn(q, k, v, *self._extents, scale=options.scale, window_size=window, **GROUPED_QUERIES)
        return cast(Tensor, out)[None]


class GraphRecorder:
    """Runs a step once more, and returns a CUDA graph of it. The graphs share memory, so they must return nothing."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        stream, graph = _capture_stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # A step that waits for the host must fail here: a failed capture can leave CUDA unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(stream)
        # Thread-local, because NCCL's watchdog calls CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            step()
        return graph.replay


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def fits_share(size: int, device: torch.device, share: float) -> bool:
    """By the GPU's total memory and not by what is free, so that a resumed run chooses as the first one did."""
    return device.type != "cuda" or size <= share * torch.cuda.get_device_properties(device).total_memory
