"""The old policy: an unsharded model in the compute type that holds weights only while it samples."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.model.linear import Linear
from gspo_trainer.model.policy import Policy, Shortcuts
from gspo_trainer.model.rounding import dithered, whole_and_dithered
from gspo_trainer.model.wide import frozen_head_product
from gspo_trainer.runtime.cpu import frozen_product
from gspo_trainer.runtime.sharding import local_part, whole


class Snapshot:
    """A copy of the policy's modules, to be filled with its weights. Build it before the policy is sharded."""

    def __init__(self, policy: Policy) -> None:
        self._source = policy
        self._slots: dict[str, _Slot] = {}
        stand_ins: dict[int, Any] = {id(buffer): buffer for buffer in policy.buffers()}
        compute_weights = policy.compute_weights()
        dithered_weights = policy.dithered_weights()
        for name, weight in policy.named_parameters():
            if weight.is_floating_point():
                empty = nn.Parameter(torch.empty(0), requires_grad=False)
                dtype = policy.compute_dtype if weight in compute_weights else torch.float32
                self._slots[name] = _Slot(empty, dtype, weight in dithered_weights)
                stand_ins[id(weight)] = empty
            else:
                stand_ins[id(weight)] = weight  # quantized, so frozen and never sharded
        self.old_policy = copy.deepcopy(policy, stand_ins)
        self._rounded_head = torch.empty(0)  # beside the head's own weight, which may be the embedding too
        self._tensors: list[Tensor] = [self._rounded_head, *(slot.weight for slot in self._slots.values())]

    def use(self, shortcuts: Shortcuts) -> None:
        """Give the policy and its copy the same fast paths."""
        self._source.use(shortcuts)
        self.old_policy.use(shortcuts)

    @torch.no_grad()
    def fill(self, only: Collection[nn.Parameter] | None = None) -> None:
        """Copy the policy's weights in, to where any earlier ones lie. All ranks call this together.

        A weight that is already whole and of the right type is shared, not copied, so no update may run until the
        snapshot is freed or filled again. Adapters are left unmerged: half precision would round most of one away.
        """
        for name, weight in self._source.named_parameters():
            slot = self._slots.get(name)
            if slot and (only is None or slot.weight in only):
                gather = whole_and_dithered if slot.dithered else whole
                _refresh(slot.weight, gather(weight, slot.dtype))

    @torch.no_grad()
    def freeze(self) -> None:
        """Prepare the filled linear layers for many products with few rows each, as in decoding."""
        old = self.old_policy
        head = getattr(old.head, "base_layer", old.head)
        for layer in self._linear_layers():
            if layer.weight.dtype == old.compute_dtype:
                layer.frozen = frozen_product(layer.weight)
            elif layer is head:
                _refresh(self._rounded_head, dithered(layer.weight, old.compute_dtype))
                layer.frozen = frozen_head_product(self._rounded_head, old.kernels)

    def free(self) -> None:
        """Drop the weights, and whatever `freeze` made of them."""
        for layer in self._linear_layers():
            layer.frozen = None
        for tensor in self._tensors:
            tensor.data = torch.empty(0)

    @contextmanager
    def taken(self) -> Iterator[Policy]:
        """The policy as it is now, for passes without gradients. All ranks enter together."""
        try:
            self.fill()
            with torch.no_grad():
                yield self.old_policy
        finally:
            self.free()

    def addresses(self) -> list[int]:
        """Where the weights lie. A CUDA graph is valid only while they stay there."""
        return [tensor.data_ptr() for tensor in self._tensors]

    def copied_bytes(self) -> int:
        """The memory that it holds beyond the policy's own."""
        shared = {local_part(weight).data_ptr() for weight in self._source.parameters()}
        return sum(tensor.nbytes for tensor in self._tensors if tensor.data_ptr() not in shared)

    def _linear_layers(self) -> list[Linear]:
        return [module for module in self.old_policy.modules() if isinstance(module, Linear)]


class _Slot(NamedTuple):
    weight: nn.Parameter
    dtype: torch.dtype
    dithered: bool


def _refresh(held: Tensor, fresh: Tensor) -> None:
    if not held.numel():
        held.data = fresh
    elif held.data_ptr() != fresh.data_ptr():
        held.copy_(fresh)
