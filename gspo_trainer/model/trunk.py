"""The openings that several passes share, computed once for all of them, forwards and backwards.

The trunk's forward pass leaves each layer's keys and values. The passes attend to those, and add up their gradients.
One backward pass then takes the sums through the trunk. No sampled token is predicted from it, so it has no loss.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from gspo_trainer.model.attention import Attend, AttentionOptions
from gspo_trainer.model.tree import Path, common_prefix, first_tokens, prefix_tree
from gspo_trainer.types import ModelInput


class Trunk:
    """Empty until the model has run on `tree` with `recording` attention."""

    def __init__(self, openings: Sequence[ModelInput]) -> None:
        self.openings = openings
        self.tree = prefix_tree(openings)
        self._computed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._held: dict[nn.Module, list[Tensor]] = {}

    def stem_of(self, prompt: ModelInput) -> Path:
        """The prompt's tokens that the trunk has. Its last is never one, since that predicts the first sampled."""
        shared, index = max((common_prefix(each, prompt), index) for index, each in enumerate(self.openings))
        return first_tokens(self.tree.paths[index], min(shared, len(prompt.ids) - 1))

    def recording(self, attend: Attend) -> Attend:
        """Attention for the trunk's own pass."""
        return partial(self._record, attend)

    def in_front(self, attend: Attend) -> Attend:
        """Attention for a later pass, whose keys follow the trunk's."""
        return partial(self._prepend, attend)

    def backward(self) -> None:
        """After the last pass, add the trunk's part to the weights' gradients."""
        pairs = [pair for layer in self._held for pair in zip(self._computed[layer], self._held[layer], strict=True)]
        reached = [(computed, held.grad.to(computed.dtype)) for computed, held in pairs if held.grad is not None]
        if reached:
            states, gradients = zip(*reached, strict=True)
            torch.autograd.backward(states, gradients)

    def release(self) -> None:
        """A checkpointed layer refers back to its attention, so the activations would wait for the collector."""
        self._computed.clear()
        self._held.clear()

    def _record(
        self, attend: Attend, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if layer not in self._held:  # a checkpointed layer comes here again in the backward pass
            self._computed[layer] = key, value
            # In fp32, so that the passes' gradients add up without loss.
            self._held[layer] = [each.detach().float().requires_grad_(each.requires_grad) for each in (key, value)]
        return attend(layer, query, key, value, options)

    def _prepend(
        self, attend: Attend, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        pairs = zip(self._held[layer], (key, value), strict=True)
        keys, values = (torch.cat([held.to(own.dtype), own], dim=2) for held, own in pairs)
        return attend(layer, query, keys, values, options)
