"""Tuning that only a CPU needs. Each function does the plain thing on other devices."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gspo_trainer.runtime.gpus import usable_gpus

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
OMP_PAUSE_SOFT = 1
SMALL = 1 << 14  # below so many values, setting a oneDNN product up for a new shape costs more than it saves
TILE = 2048  # columns; MKL writes a result as wide as a vocabulary at about half its usual rate
MOST_ROWS_THAT_COUNT = 0.9  # as a share; with more, picking them out costs more than it saves


def keep_freed_memory(device: torch.device) -> None:
    """Stop glibc from handing large blocks back to the kernel: fresh pages cost far more than reused ones."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def share_one_heap() -> None:
    """In a heap of its own, a thread gets fresh pages for each large block. Call this before any thread has one."""
    if not usable_gpus() and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def return_freed_memory_if_tight(device: torch.device) -> None:
    """The freed blocks fit new tensors ever worse, so they pile up. Past half of the machine's memory, they go back."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        if resident_pages > os.sysconf("SC_PHYS_PAGES") / 2:
            ctypes.CDLL(None).malloc_trim(0)


def dismiss_worker_threads(device: torch.device) -> None:
    """Before another thread computes. With more workers than cores, OpenMP has them sleep after each operation."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        with suppress(AttributeError):  # an OpenMP older than 5.0
            ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. A CPU with no half-precision unit gets the same roundings, much sooner, through fp32."""
    if left.is_cpu and left.dtype != _product_dtype(left.dtype):
        return product(left.float(), right.float()).to(left.dtype)
    if left.is_cpu and left.dtype == torch.float32 and right.ndim == 2 and left.numel() > SMALL and onednn_beats_mkl():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    if left.is_cpu and right.ndim == 2 and right.shape[1] > 4 * TILE:
        return torch.cat([left @ columns for columns in right.split(TILE, dim=1)], dim=-1)
    return left @ right


def frozen_product(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """`rows -> rows @ weight.T + bias`, in the type of a weight that stays as it is.

    oneDNN repacks the weight, which gains time at few rows.
    """
    dtype = weight.dtype
    if not (weight.is_cpu and _has_onednn()):
        return lambda rows: F.linear(rows.to(dtype), weight, bias)
    inner = _product_dtype(dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(inner), 32)
    inner_bias = None if bias is None else bias.to(inner)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: multiply(rows.to(dtype).to(inner), packed, inner_bias, "none", [], "").to(dtype)


def rows_that_count(grad: Tensor) -> Tensor | None:
    """The rows of a gradient that are not all 0, if leaving the others out saves time. A GPU would stop to look."""
    if not grad.is_cpu or grad.numel() <= SMALL:
        return None
    if grad[:, 0].count_nonzero() > MOST_ROWS_THAT_COUNT * len(grad):
        return None
    counting = grad.abs().amax(1).nonzero().squeeze(1)
    return counting if 0 < len(counting) <= MOST_ROWS_THAT_COUNT * len(grad) else None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`F.rms_norm`, for which torch has no kernel of its own on a CPU."""
    if not x.is_cpu:
        return F.rms_norm(x, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, eps)
    return (x * _inverse_rms(x, eps)).mul_(weight)


@cache
def onednn_beats_mkl() -> bool:
    """MKL leaves an AMD processor's AVX-512 units unused. Chosen by rule, since a timing would vary between runs."""
    return _has_onednn() and torch.cpu._is_avx512_supported() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / x.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(x, eps).contiguous()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A layer norm's, at a mean of 0, with the part that its centring takes away put back."""
        x, weight, inverse = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(inverse), inverse, weight, None, wanted
        )
        centring = (grad @ weight)[..., None] * inverse / len(weight)
        return grad_x.add_(centring), grad_weight, None


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


@cache
def _product_dtype(dtype: torch.dtype) -> torch.dtype:
    """oneDNN also accepts half precision where it must emulate it, which is slower than fp32."""
    has_unit = {torch.bfloat16: torch.cpu._is_avx512_bf16_supported, torch.float16: torch.cpu._is_amx_fp16_supported}
    if dtype not in has_unit or (_has_onednn() and has_unit[dtype]()):
        return dtype
    return torch.float32
