"""Estimates of the memory that a run needs, from which its default sizes follow.

They rest on a GPU's total memory and never on what is free, so that a resumed run batches as the first one did.
What is free decides only whether the GPU counts as shared, and whether the host has room for AdamW's moments.
"""

import torch

from gspo_trainer.distributed.data_parallel import local_part
from gspo_trainer.engines.base import Parking
from gspo_trainer.model.head import chunk_logits
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.gpus import free_bytes
from gspo_trainer.runtime.host_memory import host_bytes_per_rank

CPU_PASS_TOKENS = 1536
FEWEST_GPU_PASS_TOKENS, MOST_GPU_PASS_TOKENS = 2048, 16384
CPU_WHOLE_GRADIENT_BYTES = 2 << 30
USABLE_SHARE = 0.9  # of a GPU: the rest is for CUDA's context, NCCL's buffers and the allocator's slack
LONG_PROMPT_TOKENS = 8192  # by the estimate for training. A prefill keeps less, so a few times as many fit
LOGIT_BYTES = 80  # in drawing with top_p, once in the graphs' own memory and once outside it
GPU_READS_PER_HOST_COPY = 300  # 3 TB/s within an H100, and about 10 GB/s between it and the host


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


def left_for_cache(policy: Policy, beside: int, rows: int, prefill_tokens: int) -> int:
    """All that the model, `beside` and the engine's passes leave of a GPU. A cache that grows holds a layer twice."""
    passes = prefill_tokens * _token_bytes_in_a_layer(policy) + LOGIT_BYTES * rows * len(policy.head.weight)
    return (_room(policy) - beside - passes) * len(policy.layers) // (len(policy.layers) + 1)


def has_gpu_to_itself(policy: Policy) -> bool:
    """Before the optimizer is built: whether no reward model or other process holds much of the GPU."""
    if policy.device.type != "cuda":
        return False
    own = weight_bytes(policy) + policy.teachers_bytes
    return _total_bytes(policy) - free_bytes(policy.device) - own < (1 - USABLE_SHARE) / 2 * _total_bytes(policy)


def parking_for(policy: Policy, cache: int, left: int, beside: int, max_new_tokens: int) -> Parking | None:
    """The terms on which the cache may have the room of AdamW's moments, if that gains and the host can hold them.

    Rows that wait for the cache cost about a response's worth of decode steps, which must outlast two copies.
    """
    moments = 2 * trained_bytes(policy)
    fits = min(cache, _room(policy) - beside)
    read_by_a_step = sum(weight.numel() for weight in policy.parameters()) * policy.compute_dtype.itemsize
    is_long = max_new_tokens * read_by_a_step >= 2 * moments * GPU_READS_PER_HOST_COPY
    gains = fits < cache or (is_long and left + moments >= 1.5 * cache)
    on_the_host = 2 * moments + trained_bytes(policy)  # with a checkpoint's copy
    if not gains or on_the_host > 0.75 * host_bytes_per_rank():
        return None
    return Parking(above=fits, cache_bytes=max(cache, left + moments))


def trained_bytes(policy: Policy) -> int:
    """This rank's part of the trained weights. Their gradients, each moment and a KL term's reference take as much."""
    return sum(local_part(weight).nbytes for weight in policy.trained_weights().values())


def weight_bytes(policy: Policy) -> int:
    """This rank's part of all the weights."""
    return sum(local_part(weight).nbytes for weight in policy.parameters())


def has_room_to_stay(policy: Policy, teacher: Policy) -> bool:
    """Whether a teacher may stay on the device between its passes: if it takes at most a quarter of what is left."""
    return policy.device.type != "cuda" or weight_bytes(teacher) <= _room(policy) // 4


def _total_bytes(policy: Policy) -> int:
    return torch.cuda.get_device_properties(policy.device).total_memory


def _room(policy: Policy) -> int:
    """What the weights, AdamW's state and any teachers leave of a GPU."""
    held = sum(local_part(weight).nbytes * (3 if weight.requires_grad else 1) for weight in policy.parameters())
    return int(USABLE_SHARE * _total_bytes(policy)) - held - policy.teachers_bytes


def _estimate(policy: Policy, pass_tokens: int) -> int:
    gradients = trained_bytes(policy)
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


def _token_bytes_in_a_layer(policy: Policy) -> int:
    """Its activations are about 40 values for each unit of the model's width."""
    return 40 * policy.compute_dtype.itemsize * policy.width


def _token_bytes(policy: Policy) -> int:
    in_a_layer = _token_bytes_in_a_layer(policy)
    layers = max(1, len(policy.layers))
    if policy.recomputes_layers:  # each layer's input, and one layer's activations with their gradients
        return 4 * policy.width * layers + 2 * in_a_layer
    return in_a_layer * layers
