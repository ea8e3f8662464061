"""The old policy: an unsharded model in the compute type that holds weights only while it samples."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.model.linear import Linear
from gspo_trainer.model.policy import Policy, Shortcuts
from gspo_trainer.model.rounding import dithered, whole_and_dithered
from gspo_trainer.model.wide import frozen_head_product
from gspo_trainer.runtime.cpu import frozen_product
from gspo_trainer.runtime.sharding import local_part, whole


class Snapshot:
    """Build this before the policy is sharded: it copies the policy's modules, without their weights.

    With `by_layer` it holds only the layer that is running, so all ranks must run the same passes. That
    serves the start-up probes on a model that no single device can hold.
    """

    def __init__(self, policy: Policy, by_layer: bool = False) -> None:
        self._policy = policy
        self.by_layer = by_layer
        compute_weights = policy.compute_weights()
        dithered_weights = policy.dithered_weights()
        self._dithered = {name for name, weight in policy.named_parameters() if weight in dithered_weights}
        self._slots: dict[str, tuple[nn.Parameter, torch.dtype]] = {}
        stand_ins: dict[int, Any] = {id(buffer): buffer for buffer in policy.buffers()}
        for name, weight in policy.named_parameters():
            if weight.is_floating_point():
                slot = stand_ins[id(weight)] = nn.Parameter(torch.empty(0), requires_grad=False)
                self._slots[name] = slot, policy.compute_dtype if weight in compute_weights else torch.float32
            else:
                stand_ins[id(weight)] = weight  # quantized, so frozen and never sharded
        self._old = copy.deepcopy(policy, stand_ins)
        self._rounded_head = torch.empty(0)  # beside the head's own weight, which may be the embedding too
        self._tensors: list[Tensor] = [self._rounded_head, *(slot for slot, _ in self._slots.values())]
        self._kept: Any = None
        self._kept_at: list[int] = []
        self._may_keep = True

    @property
    def policies(self) -> tuple[Policy, Policy]:
        return self._policy, self._old

    def use(self, shortcuts: Shortcuts) -> None:
        for policy in self.policies:
            policy.use(shortcuts)

    def keep(self, dependent: Any) -> None:
        """Hold the weights after sampling and refresh them where they lie, for a CUDA graph that reads them there."""
        if self._may_keep:
            self._kept, self._kept_at = dependent, self._addresses()

    def take_kept(self) -> Any:
        """What `keep` was given, unless a weight has moved since."""
        kept, self._kept = self._kept, None
        return kept if self._kept_at == self._addresses() else None

    def release(self) -> bool:
        """Free what is kept, and keep nothing from now on. Returns whether there was anything."""
        had_kept = self._kept is not None
        self._kept, self._may_keep = None, False
        self._free()
        return had_kept

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._tensors]

    def _free(self) -> None:
        for tensor in self._tensors:
            tensor.data = torch.empty(0)

    def copied_bytes(self) -> int:
        shared = {local_part(weight).data_ptr() for weight in self._policy.parameters()}
        return sum(tensor.nbytes for tensor in self._tensors if tensor.data_ptr() not in shared)

    @contextmanager
    def taken(self, for_decoding: bool = True) -> Iterator[Policy]:
        """The policy as it is now. All ranks enter together, and no update may run inside.

        A weight that is already whole and of the right type is shared, not copied. Adapters are
        left unmerged: in half precision that would round most of it away.
        """
        linear_layers = [module for module in self._old.modules() if isinstance(module, Linear)]
        try:
            with torch.no_grad(), ExitStack() as hooks:
                streamed = self._old.layers if self.by_layer else []
                in_layers = {slot for layer in streamed for slot in layer.parameters()}
                self._fill(set(self._old.parameters()) - in_layers)
                for block in streamed:
                    hooks.enter_context(block.register_forward_pre_hook(partial(self._swap_in, in_layers)))
                if for_decoding:
                    self._freeze(linear_layers)
                yield self._old
        finally:
            for layer in linear_layers:
                layer.frozen = None
            if self._kept is None:
                self._free()

    def _freeze(self, linear_layers: list[Linear]) -> None:
        old = self._old
        for layer in linear_layers:
            if layer.weight.dtype == old.compute_dtype:
                layer.frozen = frozen_product(layer.weight)
            elif layer is getattr(old.head, "base_layer", old.head):
                _refresh(self._rounded_head, dithered(layer.weight, old.compute_dtype))
                layer.frozen = frozen_head_product(self._rounded_head, old.kernels)

    def _fill(self, wanted: set[nn.Parameter]) -> None:
        for name, weight in self._policy.named_parameters():
            if name in self._slots and self._slots[name][0] in wanted:
                slot, dtype = self._slots[name]
                _refresh(slot, (whole_and_dithered if name in self._dithered else whole)(weight, dtype))

    @torch.compiler.disable
    def _swap_in(self, in_layers: set[nn.Parameter], layer: nn.Module, inputs: Any) -> None:
        for slot in in_layers:
            slot.data = torch.empty(0)
        self._fill(set(layer.parameters()))


def _refresh(held: Tensor, fresh: Tensor) -> None:
    if not held.numel():
        held.data = fresh
    elif held.data_ptr() != fresh.data_ptr():
        held.copy_(fresh)
