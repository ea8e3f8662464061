"""The device itself. It takes an operation's "cuda" labels off, runs the CPU's kernel, and labels the results."""

import warnings
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import kernels, rules, shapes_only, work
from simulated_gpu.graphs import results_without_running
from simulated_gpu.memory import Memory

FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


class SimulatedGpu(TorchDispatchMode):
    def __init__(self, shim, memory_bytes, capability):
        super().__init__()
        self.memory = Memory(memory_bytes)
        self.capability = capability
        self.index = 0
        self.has_values = True  # false gives tensors no memory, so that a model of any size can be counted
        self.sync_debug_mode = "default"  # for all threads
        self.capturing = None
        self.cudnn_plans = set()
        self._shim = shim
        self._watchers = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @contextmanager
    def watched_by(self, watcher):
        """`watcher` hears each `Launch` and `Sync`. It may raise, as a failing kernel would."""
        self._watchers.append(watcher)
        try:
            yield watcher
        finally:
            self._watchers.remove(watcher)

    def counting(self):
        return self.watched_by(work.Tally())

    def report(self, event):
        for watcher in self._watchers:
            watcher(event)

    def wait_for_host(self, name):
        if self.capturing:
            self.capturing.failure = self.capturing.failure or name
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation ({name})")
        if self.sync_debug_mode == "warn":
            warnings.warn(f"called a synchronizing CUDA operation ({name})", stacklevel=1)
        self.report(work.Sync(name))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(FAKE_MODE):  # DTensor works shapes out on fake tensors
            return operation(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # such as a DTensor, which comes back with its parts
        inputs = _tensors([*args, *kwargs.values()])
        device = kwargs.get("device")
        involved = (device and device.type == "cuda") or any(tensor.is_cuda for tensor in inputs)
        if not involved:
            return operation(*args, **kwargs)
        rules.check_devices(operation, args, kwargs, inputs)
        if operation in (kernels.VARLEN_FORWARD, kernels.VARLEN_BACKWARD):
            states, bounds = (args[:3], args[3:5]) if operation is kernels.VARLEN_FORWARD else (args[1:4], args[6:8])
            rules.check_flash_attention(*states, bounds, self.capability)
        if operation is kernels.VARLEN_FORWARD:
            rules.check_paging(*args[:2], args[3], *kernels.paging_of(args[10:]))
        if rules.waits_for_host(operation, args, kwargs, self.capability):
            self.wait_for_host(str(operation))
        device = device or next(tensor.device for tensor in inputs if tensor.is_cuda)
        if device.type == "cuda" and "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu" if self.has_values else "meta")}
        result = self._run_unlabelled(operation, args, kwargs, inputs)
        outputs = _tensors([result])
        if device.type == "cuda":
            self._label(outputs, inputs, self.index if device.index is None else device.index)
        self._account_for(operation, args, kwargs, inputs, outputs)
        return result

    def _run_unlabelled(self, operation, args, kwargs, inputs):
        labels = {tensor._cdata: tensor.device.index for tensor in inputs if tensor.is_cuda}
        for address in labels:
            self._shim.remove_label(address)
        try:
            if not self.has_values:
                return shapes_only.run(operation, args, kwargs)
            if self.capturing and work.launches_kernel(operation):
                return results_without_running(operation, args, kwargs)
            result = kernels.run(operation, args, kwargs)
            _finish_collective(operation, result)
            return result
        finally:
            for address, index in labels.items():
                self._shim.label_as_cuda(address, index)

    def _label(self, outputs, inputs, index):
        for tensor in outputs:
            if not any(tensor is given for given in inputs):
                self._shim.label_as_cuda(tensor._cdata, index)
            if tensor.is_cuda:
                self.memory.hold(tensor.untyped_storage())

    def _account_for(self, operation, args, kwargs, inputs, outputs):
        if not work.launches_kernel(operation):
            if self.capturing and not operation.is_view and "empty" in operation.name():
                self.capturing.allocated(outputs)
        elif self.capturing:
            launch = work.launch_of(operation, args, inputs, outputs)
            self.capturing.add(operation, args, kwargs, inputs, outputs, launch)
        elif self._watchers:
            self.report(work.launch_of(operation, args, inputs, outputs))


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _finish_collective(operation, result):
    """gloo stands for NCCL. It works in threads of its own, and must be done before the labels go back on."""
    if operation.namespace == "c10d":
        handle = result[-1] if isinstance(result, tuple) else result
        torch.distributed.Work.unbox(handle).wait()
    elif operation.namespace == "_c10d_functional":
        for tensor in _tensors([result]):
            torch.ops._c10d_functional.wait_tensor(tensor)
