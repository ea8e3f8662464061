"""A snapshot for the start-up probes on a model that no single device can hold."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.model.policy import Policy


class LayerwiseSnapshot(Snapshot):
    """Holds only the layer that is running, so all ranks must run the same passes. It cannot serve an engine."""

    @contextmanager
    def taken(self) -> Iterator[Policy]:
        old = self.old_policy
        in_layers = {weight for layer in old.layers for weight in layer.parameters()}
        with torch.no_grad(), ExitStack() as undo:
            undo.callback(self.free)
            self.fill(only=set(old.parameters()) - in_layers)
            for layer in old.layers:
                undo.enter_context(layer.register_forward_pre_hook(partial(self._swap_in, in_layers)))
            yield old

    @torch.compiler.disable
    def _swap_in(self, in_layers: set[nn.Parameter], layer: nn.Module, inputs: Any) -> None:
        for weight in in_layers:
            weight.data = torch.empty(0)
        self.fill(only=set(layer.parameters()))
