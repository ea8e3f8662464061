"""The policy's weights as a checkpoint would hold them: whole, under their saved names, with any adapter merged."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from gspo_trainer.distributed.data_parallel import whole
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.rounding import whole_and_dithered


# The consumer may be in inference mode, in which sharded tensors cannot be gathered.
@torch.inference_mode(False)
@torch.no_grad()
def merged_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """The weights one at a time, a tied one under both of its names. All ranks must read to the end together."""
    for name, tensor in _tensors(policy.model, ""):
        is_matrix = tensor.ndim > 1 and tensor.is_floating_point()
        gathered = whole_and_dithered(tensor, policy.compute_dtype) if is_matrix else whole(tensor)
        yield from revert_weight_conversion(policy.model, {name: gathered}).items()


def head_is_tied(policy: Policy) -> bool:
    """Whether the head is still the embedding once merged. An adapter on either of them unties the two."""
    head = policy.head
    embedding = policy.model.get_input_embeddings()
    return head.weight is embedding.weight and not (_is_adapted(head) or _is_adapted(embedding))


def _tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if _is_adapted(module):
        module = _merged_copy(module)
    for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "base_layer") or hasattr(module, "original_module")


def _merged_copy(layer: Any) -> nn.Module:
    """peft merges in place, so it gets a copy, in fp32. Its own merge knows every variant of LoRA."""
    copies = {id(weight): nn.Parameter(whole(weight).to(torch.float32, copy=True)) for weight in layer.parameters()}
    layer = copy.deepcopy(layer, copies)
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()
