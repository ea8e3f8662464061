"""The old policy: an unsharded model in the compute type that holds weights only while it samples.

Its linear layers are made ready for decoding. Siblings, which read the same input, share one product.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gspo_trainer.distributed.data_parallel import local_part, whole
from gspo_trainer.model.linear import Linear, frozen_head_product
from gspo_trainer.model.policy import FastPaths, Policy
from gspo_trainer.model.rounding import dithered, whole_and_dithered
from gspo_trainer.model.vision import encoder_modules
from gspo_trainer.runtime.cpu import frozen_product

SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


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
        self._projections: list[_Projection] = []
        self._rounded_head = torch.empty(0)  # beside the head's own weight, which may be the embedding too
        self._tensors: list[Tensor] = [self._rounded_head, *(slot.weight for slot in self._slots.values())]

    def use(self, fast_paths: FastPaths) -> None:
        """Give the policy and its copy the same fast paths."""
        self._source.use(fast_paths)
        self.old_policy.use(fast_paths)

    @torch.no_grad()
    def fill(self, only: Collection[nn.Parameter] | None = None, outlives_updates: bool = False) -> None:
        """Copy the policy's weights in, to where any earlier ones lie. All ranks call this together.

        Unless it `outlives_updates`, a weight that is already whole and of the right type is shared, not copied.
        Adapters are left unmerged: half precision would round most of one away.
        """
        for name, weight in self._source.named_parameters():
            slot = self._slots.get(name)
            if slot and (only is None or slot.weight in only):
                fresh = self.gathered(name)
                is_shared = weight.requires_grad and fresh.data_ptr() == local_part(weight).data_ptr()
                _refresh(slot.weight, fresh.clone() if is_shared and outlives_updates else fresh)

    def gathered(self, name: str) -> Tensor:
        """One of the policy's weights, whole and in the type that samples. All ranks call this together."""
        slot = self._slots[name]
        gather = whole_and_dithered if slot.dithered else whole
        return gather(self._source.get_parameter(name), slot.dtype)

    @torch.no_grad()
    def freeze(self) -> None:
        """Prepare the filled linear layers for many products with few rows each, as in decoding."""
        self._projections = self._projections or [_Projection(layers) for layers in self._sharing_products()]
        for projection in self._projections:
            projection.freeze()
        old = self.old_policy
        head = getattr(old.head, "base_layer", old.head)
        if isinstance(head, Linear) and head.weight.dtype != old.compute_dtype:
            _refresh(self._rounded_head, dithered(head.weight, old.compute_dtype))
            head.frozen = frozen_head_product(self._rounded_head, head.bias, old.kernels)

    def _sharing_products(self) -> list[list[Linear]]:
        """Each layer in the compute type, alone or with its siblings. A GPU joins only weights that are copies."""
        old = self.old_policy
        shared = set()
        for name, weight in self._source.named_parameters():
            if name in self._slots and weight.dtype == old.compute_dtype:
                shared.add(self._slots[name].weight)
        alone = dict.fromkeys(layer for layer in self._linear_layers() if layer.weight.dtype == old.compute_dtype)
        joined = []
        for layers in sibling_sets(old) if old.fast_paths.joined_projections else []:
            costs_memory = any(layer.weight.is_cuda and layer.weight in shared for layer in layers)
            if not costs_memory and all(layer in alone for layer in layers):
                joined.append(layers)
                for layer in layers:
                    del alone[layer]
        return joined + [[layer] for layer in alone]

    def free(self) -> None:
        """Drop the weights, and whatever `freeze` made of them."""
        for layer in self._linear_layers():
            layer.frozen = None
        self._projections = []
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
        biases = [projection.bias for projection in self._projections]
        return [tensor.data_ptr() for tensor in self._tensors + biases]

    def _linear_layers(self) -> list[Linear]:
        old = self.old_policy
        encoder = set(nn.ModuleList(encoder_modules(old.model) if old.vision else []).modules())  # it never decodes
        return [module for module in old.modules() if isinstance(module, Linear) and module not in encoder]


class LayerwiseSnapshot(Snapshot):
    """For the start-up probes on a model that no single device can hold. It cannot serve an engine.

    It holds only the layer that is running, so all ranks must run the same passes.
    """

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


class LoadedModel(NamedTuple):
    """A model that is ready to train, and what was chosen for it."""

    policy: Policy
    snapshot: Snapshot
    precision: str
    plain_because: str | None  # why a fast path that was asked for is off
    kernel_faults: Sequence[str] = ()
    overflows_fp16: bool = False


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


class _Slot(NamedTuple):
    weight: nn.Parameter
    dtype: torch.dtype
    dithered: bool


class _Projection:
    """The product for one layer, or for a set of siblings. Its tensors stay in place from one `freeze` to the next."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._joined = torch.empty(0)
        self.bias = torch.empty(0)

    def freeze(self) -> None:
        """Take over the layers' forward, with the weights that they hold now."""
        weights: list[Tensor] = [layer.weight for layer in self._layers]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if len(weights) > 1 and not weight.is_cpu:  # on a CPU the product packs a copy of its own
            _refresh(self._joined, weight)
            weight = self._joined
            for own, rows in zip(weights, weight.split([len(each) for each in weights]), strict=True):
                own.data = rows  # so that joining takes no memory
        bias = None
        if self._layers[0].bias is not None:
            _refresh(self.bias, torch.cat([layer.bias for layer in self._layers]).to(weight.dtype))
            bias = self.bias
        _take_over(self._layers, frozen_product(weight, bias))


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


def _refresh(held: Tensor, fresh: Tensor) -> None:
    """Give `held` these values: where it lies if it holds any, and otherwise with no copy."""
    if not held.numel():
        held.data = fresh
    elif held.data_ptr() != fresh.data_ptr():
        held.copy_(fresh)
