"""A snapshot's linear layers, made ready for decoding. Those that read the same input share one product."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gspo_trainer.model.linear import Linear
from gspo_trainer.runtime.cpu import frozen_product

SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


def sibling_sets(model: nn.Module) -> list[list[Linear]]:
    """The sets of layers whose names say that they read the same input. An adapter's base layer stands for it."""
    found = []
    for module in model.modules():
        for names in SIBLINGS:
            children = [getattr(module, name, None) for name in names]
            layers = [getattr(child, "base_layer", child) for child in children]
            linear = [layer for layer in layers if isinstance(layer, Linear)]
            if len(linear) == len(names) and len({(each.in_features, each.bias is None) for each in linear}) == 1:
                found.append(linear)
    return found


class Projection:
    """The product for one layer, or for a set of siblings. Its tensors stay in place from one `freeze` to the next."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._joined = torch.empty(0)
        self.bias = torch.empty(0)

    def freeze(self) -> None:
        """Take over the layers' forward, with the weights that they hold now."""
        weight = self._weight()
        bias = None
        if self._layers[0].bias is not None:
            refresh(self.bias, torch.cat([layer.bias for layer in self._layers]).to(weight.dtype))
            bias = self.bias
        _take_over(self._layers, frozen_product(weight, bias))

    def _weight(self) -> Tensor:
        weights = [layer.weight for layer in self._layers]
        if len(weights) == 1:
            return weights[0]
        joined = torch.cat(weights)
        if joined.is_cpu:  # where the product packs a copy of its own
            return joined
        refresh(self._joined, joined)
        for weight, rows in zip(weights, self._joined.split([len(each) for each in weights]), strict=True):
            weight.data = rows  # so that joining takes no memory
        return self._joined


def refresh(held: Tensor, fresh: Tensor) -> None:
    """Give `held` these values: where it lies if it holds any, and otherwise with no copy."""
    if not held.numel():
        held.data = fresh
    elif held.data_ptr() != fresh.data_ptr():
        held.copy_(fresh)


@contextmanager
def joined_for_a_trial(model: nn.Module) -> Iterator[None]:
    """Siblings answer as they would in a frozen snapshot, but from whatever weights they hold when they run."""

    def side_by_side(layers: Sequence[Linear], x: Tensor) -> Tensor:
        return torch.cat([F.linear(x, layer.weight, layer.bias) for layer in layers], dim=-1)

    with ExitStack() as undo:
        for layers in sibling_sets(model):
            _take_over(layers, partial(side_by_side, layers))
            for layer in layers:
                undo.callback(setattr, layer, "frozen", None)
        yield


def _take_over(layers: Sequence[Linear], multiply: Callable[[Tensor], Tensor]) -> None:
    if len(layers) == 1:
        layers[0].frozen = multiply
        return
    shared = _SharedProduct(multiply, [layer.out_features for layer in layers])
    for index, layer in enumerate(layers):
        layer.frozen = partial(shared.part, index)


class _SharedProduct:
    """The first sibling to see an input multiplies for all. The others get their parts if they see the very same."""

    def __init__(self, multiply: Callable[[Tensor], Tensor], widths: list[int]) -> None:
        self._multiply = multiply
        self._widths = widths
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._parts:
            self._parts = dict(enumerate(self._multiply(x).split_with_sizes(self._widths, dim=-1)))
        part = self._parts.pop(index)
        self._input = x if self._parts else None
        return part
