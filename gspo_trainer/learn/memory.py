"""Estimates of the memory that the updates need, from which the default pass size follows."""

import torch

from gspo_trainer.model.head import chunk_logits
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.sharding import local_part

CPU_PASS_TOKENS = 1536
FEWEST_GPU_PASS_TOKENS, MOST_GPU_PASS_TOKENS = 2048, 16384


def default_micro_batch_tokens(policy: Policy) -> int:
    """What fills a fifth of a GPU, which would otherwise wait for kernel launches. A CPU gains nothing from more."""
    if policy.device.type != "cuda":
        return CPU_PASS_TOKENS
    total = torch.cuda.get_device_properties(policy.device).total_memory
    tokens = total // 5 // _token_bytes(policy)
    return min(max(FEWEST_GPU_PASS_TOKENS, tokens), MOST_GPU_PASS_TOKENS)


def update_bytes(policy: Policy, pass_tokens: int) -> int:
    """What the updates may need beyond the weights and the optimizer's state, with half as much again to spare."""
    gradients = sum(local_part(weight).nbytes for weight in policy.trained_weights().values())
    activations = pass_tokens * _token_bytes(policy)
    head = policy.head.weight
    logits = 12 * min(chunk_logits(policy.device), pass_tokens * len(head))
    slopes = policy.compute_dtype.itemsize * min(policy.kept_logits, pass_tokens * len(head))
    rounded = gradients // 2 if policy.compute_dtype != torch.float32 else 0
    # The head or a layer is held several times over while it runs: gathered, rounded, and as a gradient.
    layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in policy.layers]
    running = 16 * max([head.numel(), *layer_sizes])
    return (gradients + rounded + activations + logits + slopes + running) * 3 // 2


def _token_bytes(policy: Policy) -> int:
    """A token's activations in a layer are about 40 values for each unit of the model's width."""
    return 40 * policy.compute_dtype.itemsize * policy.width * max(1, len(policy.layers))
