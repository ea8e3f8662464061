"""Estimates of the memory that a run needs, from which its default sizes follow.

They rest on a GPU's total memory and never on what is free, so that a resumed run batches as the first one did.
"""

import torch

from gspo_trainer.distributed.data_parallel import local_part
from gspo_trainer.model.head import chunk_logits
from gspo_trainer.model.policy import Policy

CPU_PASS_TOKENS = 1536
FEWEST_GPU_PASS_TOKENS, MOST_GPU_PASS_TOKENS = 2048, 16384
CPU_WHOLE_GRADIENT_BYTES = 2 << 30
USABLE_SHARE = 0.9  # of a GPU: the rest is for CUDA's context, NCCL's buffers and the allocator's slack


def default_micro_batch_tokens(policy: Policy, is_sharded: bool = False) -> int:
    """What fills a fifth of a GPU, which would otherwise wait for kernel launches. A CPU gains nothing from more.

    FSDP sends the whole model for every pass, so there a pass takes two thirds of all that is left.
    """
    if policy.device.type != "cuda":
        return CPU_PASS_TOKENS
    allowed = _total_bytes(policy) // 5
    if is_sharded:
        allowed = max(allowed, (_room(policy) - update_bytes(policy, pass_tokens=0)) * 2 // 3)
    return min(max(FEWEST_GPU_PASS_TOKENS, allowed // _token_bytes(policy)), MOST_GPU_PASS_TOKENS)


def has_room_for_whole_gradients(policy: Policy, pass_tokens: int, sampler_bytes: int) -> bool:
    """Whether an FSDP rank can add up unsharded gradients, and so sum them over the ranks once for each minibatch."""
    if policy.device.type != "cuda":
        return _whole_gradient_bytes(policy) <= CPU_WHOLE_GRADIENT_BYTES
    return 1.15 * _estimate(policy, pass_tokens) + _whole_gradient_bytes(policy) + sampler_bytes <= _room(policy)


def update_bytes(policy: Policy, pass_tokens: int, holds_whole_gradients: bool = False) -> int:
    """What the updates may need beyond the weights and the optimizer's state, with half as much again to spare."""
    whole_gradients = _whole_gradient_bytes(policy) if holds_whole_gradients else 0
    return _estimate(policy, pass_tokens) * 3 // 2 + whole_gradients


def snapshot_bytes(policy: Policy) -> int:
    """What the native sampler's weights take beyond the policy's own."""
    compute_weights = policy.compute_weights()
    copied = policy.head.weight.numel() * 2
    for weight in policy.parameters():
        is_rounded = weight in compute_weights
        is_sharded = local_part(weight).numel() < weight.numel()
        if is_sharded or (is_rounded and weight.requires_grad):
            copied += weight.numel() * (policy.compute_dtype.itemsize if is_rounded else 4)
    return copied


def cache_that_fits(policy: Policy, wanted: int, beside: int) -> int:
    """The wanted bytes of cache, or what a GPU has left beside the model and `beside`, but at least a fifth of them."""
    if policy.device.type != "cuda":
        return wanted
    return max(min(wanted, _room(policy) - beside), wanted // 5)


def _total_bytes(policy: Policy) -> int:
    return torch.cuda.get_device_properties(policy.device).total_memory


def _room(policy: Policy) -> int:
    """What the weights and AdamW's state leave of a GPU."""
    held = sum(local_part(weight).nbytes * (3 if weight.requires_grad else 1) for weight in policy.parameters())
    return int(USABLE_SHARE * _total_bytes(policy)) - held


def _estimate(policy: Policy, pass_tokens: int) -> int:
    gradients = sum(local_part(weight).nbytes for weight in policy.trained_weights().values())
    activations = pass_tokens * _token_bytes(policy)
    head = policy.head.weight
    logits = 12 * min(chunk_logits(policy.device), pass_tokens * len(head))
    kept_gradients = policy.compute_dtype.itemsize * min(policy.kept_logits, pass_tokens * len(head))
    is_sharded = gradients < _whole_gradient_bytes(policy)
    rounded = 0 if is_sharded or policy.compute_dtype == torch.float32 else gradients // 2
    # The head or a layer is held several times over while it runs: gathered, rounded, and as a gradient.
    layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in policy.layers]
    running = 16 * max([head.numel(), *layer_sizes])
    return gradients + rounded + activations + logits + kept_gradients + running


def _whole_gradient_bytes(policy: Policy) -> int:
    return sum(4 * weight.numel() for weight in policy.trained_weights().values())


def _token_bytes(policy: Policy) -> int:
    """A token's activations in a layer are about 40 values for each unit of the model's width."""
    in_a_layer = 40 * policy.compute_dtype.itemsize * policy.width
    layers = max(1, len(policy.layers))
    if policy.recomputes_layers:  # each layer's input, and one layer's activations with their gradients
        return 4 * policy.width * layers + 2 * in_a_layer
    return in_a_layer * layers
