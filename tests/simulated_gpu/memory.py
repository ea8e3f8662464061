"""The device's memory: the bytes of its live tensors. There is no allocator, so no slack and no fragmentation."""

import weakref

import torch


class Block:
    """One storage. `storage()` is None once it has been freed."""

    def __init__(self, storage, on_freed):
        self.key = storage._cdata
        self.nbytes = 0
        self.storage = weakref.ref(storage, lambda _: on_freed(self))


class Memory:
    def __init__(self, total):
        self.total = total
        self.allocated = 0
        self.peak = 0
        self._blocks = {}

    def hold(self, storage):
        """Count the storage at its present size, and return its block."""
        block = self._blocks.get(storage._cdata)
        if block is None:
            block = self._blocks[storage._cdata] = Block(storage, self._free)
        if growth := storage.nbytes() - block.nbytes:
            if growth > 0 and self.allocated + growth > self.total:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {growth:,} bytes.")
            block.nbytes += growth
            self.allocated += growth
            self.peak = max(self.peak, self.allocated)
        return block

    def holds(self, storage):
        return storage._cdata in self._blocks

    def _free(self, block):
        self.allocated -= block.nbytes
        del self._blocks[block.key]
