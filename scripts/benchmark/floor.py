"""The least time that a step's arithmetic and memory traffic could take, at rates measured on this device."""

import time
from collections.abc import Callable, Sequence

import torch
from workloads import Job

from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.learn.learner import Learner
from gspo_trainer.model.loading import DTYPES
from gspo_trainer.model.tree import prefix_tree
from gspo_trainer.runtime.cpu import frozen_product, keep_freed_memory, product
from gspo_trainer.types import Metrics, ScoredGroup


def step_work(learner: Learner, groups: Sequence[ScoredGroup], metrics: Metrics) -> dict[str, float]:
    """Operations in the weights' products, with shared prompts computed once. Attention is not counted."""
    policy, shape = learner.policy, learner.policy.model.config.get_text_config()
    layers, head = sum(weight.numel() for weight in policy.compute_weights()), policy.head.weight.numel()
    lengths = [[response.sampled_count for response in group.responses] for group in groups]
    sampled, trained = sum(map(sum, lengths)), metrics["tokens/trained"]
    prompts = len(prefix_tree([group.prompt.input for group in groups]).ids)
    trained_prompts = sum(
        len(prefix_tree([groups[index].prompt.input for index in members if not groups[index].flat]).ids)
        for members in minibatch_ranges(len(groups), learner.config.minibatches)
    )
    forward = 2 * (layers * trained_prompts + (layers + head) * trained)
    backward = 2 * forward - 4 * (layers + head) * metrics["clip/tokens"] * sampled
    old_passes = 1 - 1 / learner.config.minibatches if learner.recompute_old_logprobs else 0

    # A decode step reads the weights once, and every key and value that an unfinished response sees.
    head_width = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
    token_state = 2 * shape.num_hidden_layers * shape.num_key_value_heads * head_width
    seen = sum(
        len(g.prompt.ids) * max(own) + sum(n * n / 2 for n in own) for g, own in zip(groups, lengths, strict=True)
    )
    values_read = (layers + head) * max(map(max, lengths)) + token_state * seen
    return {
        "flop/sample": 2 * (layers * prompts + (layers + head) * sampled),
        "flop/update": forward * (1 + old_passes) + backward,
        "bytes/sample": values_read * policy.compute_dtype.itemsize,
    }


def run(job: Job) -> dict:
    """The best rates that any of our kernels reaches on large inputs."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    keep_freed_memory(device)
    size = job.rate_size or (8192 if device.type == "cuda" else 2048)
    rows, weight = torch.randn(2, size, size, device=device).to(DTYPES[job.precision])
    prepacked = frozen_product(weight)
    multiply = min(_seconds(lambda: product(rows, weight.T), device), _seconds(lambda: prepacked(rows), device))
    block = torch.ones(job.rate_size**2 or 1 << 28, device=device)
    return {
        "flop_per_second": 2 * size**3 / multiply,
        "bytes_per_second": block.nbytes / _seconds(block.sum, device),
    }


def _seconds(work: Callable[[], torch.Tensor], device: torch.device) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
