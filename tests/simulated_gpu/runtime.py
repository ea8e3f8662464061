"""Puts the simulated device behind `torch.cuda`.

SIMULATED_GPU_GB (80), SIMULATED_GPU_CAPABILITY (9.0) and SIMULATED_GPU_COUNT (1) describe it. The default is an H100.
"""

import importlib
import os
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import torch

from simulated_gpu import kernels, triton_twins
from simulated_gpu.device import SimulatedGpu
from simulated_gpu.graphs import Graph

NAME = "Simulated GPU"
# As they are imported, these would look for CUDA's libraries.
IMPORTED_FIRST = "torch._dynamo", "torch.distributed.fsdp", "bitsandbytes"
_registrations = []  # a library's kernels last only as long as the library


def start(shim):
    count = int(os.environ.get("SIMULATED_GPU_COUNT", 1))
    memory_bytes = int(float(os.environ.get("SIMULATED_GPU_GB", 80)) * 2**30)
    capability = tuple(map(int, os.environ.get("SIMULATED_GPU_CAPABILITY", "9.0").split(".")))
    shim.register_guard(count)
    for name in IMPORTED_FIRST:
        with suppress(ImportError):
            importlib.import_module(name)
    gpu = SimulatedGpu(shim, memory_bytes, capability)
    for replacements in (_devices(gpu, shim, count), _memory(gpu), _streams_and_graphs(gpu), _random_numbers()):
        vars(torch.cuda).update(replacements)
    _replace_fused_kernels(gpu)
    with suppress(ImportError):
        triton_twins.replace_launcher(gpu)
    _replace_storage_methods(gpu)
    _replace_printing()
    _replace_nccl()
    # The device sees only this thread and autograd's.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    _watch_this_thread(gpu)
    return gpu


def _watch_this_thread(gpu):
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would make a CUDA tensor out of its sight
    torch._C._push_on_torch_dispatch_stack(gpu)


def _nothing(*args, **kwargs):
    return None


def _devices(gpu, shim, count):
    def set_device(device):
        gpu.index = device if isinstance(device, int) else torch.device(device).index
        shim.choose_device(gpu.index)
        if not torch._C._len_torch_dispatch_stack():  # a new thread says which device it uses
            _watch_this_thread(gpu)

    def properties(device=None):
        major, minor = gpu.capability
        figures = {"multi_processor_count": 132, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return SimpleNamespace(name=NAME, total_memory=gpu.memory.total, major=major, minor=minor, **figures)

    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": _nothing,
        "_lazy_init": _nothing,
        "device_count": lambda: count,
        "current_device": lambda: gpu.index,
        "set_device": set_device,
        "_exchange_device": lambda index: gpu.index,
        "_maybe_exchange_device": lambda index: gpu.index,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: gpu.capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.capability >= (8, 0),
    }


def _memory(gpu):
    def reset_peak(device=None):
        gpu.memory.peak = gpu.memory.allocated

    return {
        "memory_allocated": lambda device=None: gpu.memory.allocated,
        "memory_reserved": lambda device=None: gpu.memory.allocated,
        "max_memory_allocated": lambda device=None: gpu.memory.peak,
        "mem_get_info": lambda device=None: (gpu.memory.total - gpu.memory.allocated, gpu.memory.total),
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": _nothing,
    }


class _Stream:
    """There is only one, and its work is always done. It serves as an event too."""

    __init__ = wait_stream = wait_event = wait = record = synchronize = _nothing

    def record_event(self, event=None):
        return self

    def query(self):
        return True


def _streams_and_graphs(gpu):
    def set_sync_debug_mode(mode):
        gpu.sync_debug_mode = mode

    class CUDAGraph(Graph):
        def __init__(self):
            super().__init__(gpu)

    @contextmanager
    def capturing(graph, **options):
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()

    return {
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "stream": lambda stream: nullcontext(),
        "synchronize": lambda device=None: gpu.wait_for_host("torch.cuda.synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": CUDAGraph,
        "graph": capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
    }


def _random_numbers():
    """The host's generator serves the device too."""
    return {
        "manual_seed": _nothing,
        "manual_seed_all": _nothing,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": _nothing,
    }


def _replace_fused_kernels(gpu):
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", partial(kernels.scaled_dot_product_attention, gpu), "AutogradCUDA")
    # With a kernel for CUDA, torch no longer takes these operations apart, as a CUDA build does not.
    library.impl("_fused_rms_norm", kernels.TWINS[torch.ops.aten._fused_rms_norm.default], "CUDA")
    library.impl("silu_backward", torch.ops.aten.silu_backward.default, "CUDA")
    # `torch.tensor` reads a list of the device's scalars with dispatch modes switched off.
    library.impl("_local_scalar_dense", partial(_read_scalar, gpu), "CUDA")
    _registrations.append(library)


def _replace_storage_methods(gpu):
    """These work on a tensor's storage, which knows that it is the host's."""
    deep_copy, resize = torch.Tensor.__deepcopy__, torch.UntypedStorage.resize_

    def copied(tensor, memo):
        if type(tensor) is not torch.Tensor or not tensor.is_cuda:
            return deep_copy(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def resized(storage, size):
        resize(storage, size)
        if gpu.memory.holds(storage):
            gpu.memory.hold(storage)
        return storage

    torch.Tensor.__deepcopy__, torch.UntypedStorage.resize_ = copied, resized


def _replace_printing():
    """torch turns dispatch modes off while it prints a tensor."""
    show = torch.Tensor.__repr__

    def shown(tensor, **options):
        if type(tensor) is not torch.Tensor or not tensor.is_cuda:
            return show(tensor, **options)
        return f"{show(tensor.detach().cpu())[:-1]}, device='{tensor.device}')"

    torch.Tensor.__repr__ = shown


def _replace_nccl():
    join = torch.distributed.init_process_group

    def join_by_gloo(backend=None, *args, device_id=None, **options):
        return join("cpu:gloo,cuda:gloo" if backend == "nccl" else backend, *args, **options)

    torch.distributed.init_process_group = join_by_gloo


def _read_scalar(gpu, tensor):
    return gpu.__torch_dispatch__(torch.ops.aten._local_scalar_dense.default, (), (tensor,))
