"""The old policy: an unsharded model in the compute type that holds weights only while it samples."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gspo_trainer.distributed import whole
from gspo_trainer.policy.cpu import frozen_product
from gspo_trainer.policy.linear import Linear
from gspo_trainer.policy.policy import Policy, Shortcuts


class Snapshot:
    """Build this before the policy is sharded: it copies the policy's modules, without their weights."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        compute_weights = policy.compute_weights()
        self._slots: dict[str, tuple[nn.Parameter, torch.dtype]] = {}
        stand_ins: dict[int, Any] = {id(buffer): buffer for buffer in policy.buffers()}
        for name, weight in policy.named_parameters():
            if weight.is_floating_point():
                slot = stand_ins[id(weight)] = nn.Parameter(torch.empty(0), requires_grad=False)
                self._slots[name] = slot, policy.compute_dtype if weight in compute_weights else torch.float32
            else:
                stand_ins[id(weight)] = weight  # quantized, so frozen and never sharded
        self._old = copy.deepcopy(policy, stand_ins)

    def use(self, shortcuts: Shortcuts) -> None:
        self._policy.use(shortcuts)
        self._old.use(shortcuts)

    @contextmanager
    def taken(self, for_decoding: bool = True) -> Iterator[Policy]:
        """The policy as it is now. All ranks enter together, and no update may run inside.

        A weight that is already whole and of the right type is shared, not copied. Adapters are
        left unmerged: in half precision that would round most of it away.
        """
        linear_layers = [module for module in self._old.modules() if isinstance(module, Linear)]
        try:
            with torch.no_grad():
                for name, weight in self._policy.named_parameters():
                    if name in self._slots:
                        slot, dtype = self._slots[name]
                        slot.data = whole(weight, dtype)
                for layer in linear_layers:
                    if for_decoding and (layer.in_fp32 or layer.weight.dtype == self._old.compute_dtype):
                        layer.frozen = frozen_product(layer.weight)
                yield self._old
        finally:
            for layer in linear_layers:
                layer.frozen = None
            for slot, _ in self._slots.values():
                slot.data = torch.empty(0)
