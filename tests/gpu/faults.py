"""Ways to make the simulated device fail, and to see what it holds."""

import gc
from contextlib import contextmanager

import pytest
from simulated_gpu.work import Launch

from gspo_trainer.engines.native.cache import TAKES_BLOCK_TABLE
from gspo_trainer.model.kernels import Kernel

KERNELS = set(Kernel) if TAKES_BLOCK_TABLE else set(Kernel) - {Kernel.PAGED_ATTENTION}  # that this torch has
TRITON = {kernel for kernel in Kernel if kernel.name.startswith("TRITON")}
needs_paging = pytest.mark.skipif(not TAKES_BLOCK_TABLE, reason="needs torch 2.13")


def unexpected(faults):
    """Those that an old version of torch does not explain."""
    return [fault for fault in faults if "needs torch 2.13" not in fault]


def refusing(gpu, is_refused, error=None):
    """A context in which the launches that `is_refused` picks fail."""

    def refuse(event):
        if isinstance(event, Launch) and is_refused(event):
            raise error or RuntimeError("CUDA error: invalid configuration argument")

    return gpu.watched_by(refuse)


def copied_bytes(rig):
    """The memory that the snapshot holds beyond the policy's own."""
    shared = {weight.data_ptr() for weight in rig.policy.parameters()}
    return sum(tensor.nbytes for tensor in rig.snapshot._tensors if tensor.data_ptr() not in shared)


def peak_of(gpu, work):
    """The most bytes that `work()` holds at once, beyond those that were held before."""
    gc.collect()
    before = gpu.memory.peak = gpu.memory.allocated
    work()
    return gpu.memory.peak - before


@contextmanager
def with_free_memory(gpu, size):
    gc.collect()
    total, gpu.memory.total = gpu.memory.total, gpu.memory.allocated + int(size)
    try:
        yield
    finally:
        gpu.memory.total = total
