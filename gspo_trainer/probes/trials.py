"""The made-up inputs that the start-up probes run, and how they measure a difference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from gspo_trainer.engines.base import Budget, default_block_size, generate
from gspo_trainer.engines.native.decoder import Decoder
from gspo_trainer.engines.native.engine import PagedSampler
from gspo_trainer.engines.plain import PlainSampler
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.types import ModelInput, Request, Response, SamplingParams, Sequences, Subgroup


def relative_distance(actual: Tensor, expected: Tensor) -> float:
    """|actual - expected| / |expected|, or infinity if either is not finite."""
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(nan=torch.inf).item()


TEMPERATURE = 1.5
NARROW_WINDOW = 5


def trial_subgroups(policy: Policy, seed: int) -> list[Subgroup]:
    """Two prompts of random tokens, each with two responses of uneven lengths."""
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(seed)

    def tokens(count: int) -> list[int]:
        return torch.randint(vocabulary, (count,), generator=generator).tolist()

    return [
        Subgroup(ModelInput(tokens(prompt)), [Response.all_sampled(tokens(length)) for length in lengths])
        for prompt, lengths in [(7, (3, 8)), (3, (6, 1))]
    ]


def trial_samples(policy: Policy, subgroups: list[Subgroup], tokens: int, burst: int) -> list[Subgroup]:
    """The subgroups' prompts with sampled responses."""
    requests = [Request(subgroup.prompt, [0, 1]) for subgroup in subgroups]
    sampling = SamplingParams(tokens, TEMPERATURE, frozenset())
    budget = Budget(rows=4, cache_bytes=1 << 30, prefill_tokens=64, burst=burst)
    sampler: Sequences
    if policy.fast_paths.shared_cache:
        # Small blocks make the rows share some and cross into others.
        block_size = default_block_size(policy.device) if Kernel.PAGED_ATTENTION in policy.kernels else 4
        sampler = PagedSampler(Decoder(policy, block_size), budget)
    else:
        sampler = PlainSampler(policy, budget)
    groups = generate(sampler, requests, sampling)
    return [Subgroup(request.prompt, responses) for request, responses in zip(requests, groups, strict=True)]


@contextmanager
def narrow_windows(policy: Policy) -> Iterator[None]:
    """Shrink attention windows until the trial outgrows them, to catch a model that applies one by mask alone."""
    with ExitStack() as undo:
        for holder in (policy.model.config.get_text_config(), *policy.modules()):
            for name in ("sliding_window", "attention_chunk_size"):
                if size := vars(holder).get(name):
                    undo.callback(setattr, holder, name, size)
                    setattr(holder, name, NARROW_WINDOW)
        yield
