"""CUDA graphs. A capture runs nothing, and a replay repeats its kernels on the same memory, with no Python between."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated_gpu import kernels


class Place:
    """Where a tensor lay during the capture. Like a raw address, it does not keep the memory alive."""

    def __init__(self, tensor, memory):
        self.block = memory.hold(tensor.untyped_storage())
        self.address = tensor.untyped_storage().data_ptr()
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()


class Node(NamedTuple):
    operation: object
    arguments: tuple  # args and kwargs, with a `Place` for each tensor of the device
    results: list  # a `Place` for each new tensor, and None for one that it was given
    launch: object


class Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self._nodes = []
        self._own_blocks = set()
        self.failure = None  # the first operation that a capture does not permit

    def capture_begin(self, pool=None, **options):
        self._gpu.capturing = self

    def capture_end(self):
        self._gpu.capturing = None
        if self.failure:
            raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture ({self.failure})")

    def add(self, operation, args, kwargs, inputs, outputs, launch):
        def frozen(tensor):
            return Place(tensor, self._gpu.memory) if tensor.is_cuda else tensor.clone()

        given = {id(tensor) for tensor in inputs}
        results = [None if id(tensor) in given else frozen(tensor) for tensor in outputs]
        self._own_blocks.update(place.block for place in results if place)
        self._nodes.append(Node(operation, tree_map_only(torch.Tensor, frozen, (args, kwargs)), results, launch))

    def allocated(self, outputs):
        self._own_blocks.update(self._gpu.memory.hold(tensor.untyped_storage()) for tensor in outputs)

    def replay(self):
        if self.failure:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        scratch = {}

        def tensor_at(place):
            storage = place.block.storage()
            if storage is None and place.block in self._own_blocks:  # the graph's own pool keeps it
                if place.block not in scratch:
                    scratch[place.block] = torch.UntypedStorage(place.block.nbytes)
                storage = scratch[place.block]
            elif storage is None or storage.data_ptr() != place.address:
                raise FreedMemory("A graph uses a buffer that was freed after its capture. A GPU would not notice.")
            return torch.empty(0, dtype=place.dtype).set_(storage, *place.layout)

        for node in self._nodes:
            self._gpu.report(node.launch._replace(replayed=True))
            if not self._gpu.has_values:
                continue
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                args, kwargs = tree_map_only(Place, tensor_at, node.arguments)
                computed = kernels.run(node.operation, args, kwargs)
                tensors = [each for each in tree_leaves(computed) if isinstance(each, torch.Tensor)]
                for place, tensor in zip(node.results, tensors, strict=True):
                    if place:
                        tensor_at(place).copy_(tensor)


class FreedMemory(BaseException):
    """Not an `Exception`: on a GPU this is silent, so no fallback may catch it here."""


def results_without_running(operation, args, kwargs):
    """Tensors of the right shapes, with nothing written to them or to the arguments."""
    originals = {}

    def as_meta(tensor):
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = twin, tensor
        return twin

    def as_real(twin):
        if id(twin) in originals:
            return originals[id(twin)][1]
        return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype)

    args, kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    return tree_map_only(torch.Tensor, as_real, kernels.run(operation, args, kwargs))
