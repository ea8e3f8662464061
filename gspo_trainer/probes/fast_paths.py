"""Chooses the fast paths by trying each against the model's own forward, on a few tokens in fp32.

The trials' made-up inputs, and their measure of a difference, serve the GPU's kernels too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gspo_trainer.engines.base import Budget, default_block_size, default_burst, generate
from gspo_trainer.engines.native.decoder import Decoder
from gspo_trainer.engines.native.engine import PagedEngine
from gspo_trainer.engines.plain import PlainEngine
from gspo_trainer.engines.snapshot import Snapshot, joined_for_a_trial
from gspo_trainer.errors import UserError, summary
from gspo_trainer.model.experts import fused_experts
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.linear import Linear
from gspo_trainer.model.loading import compile_layers
from gspo_trainer.model.packing import response_mask, sampler_logprobs
from gspo_trainer.model.policy import FastPaths, Policy
from gspo_trainer.pictures import Picture
from gspo_trainer.runtime.out_of_memory import is_out_of_memory
from gspo_trainer.types import ModelInput, Request, Response, SamplingParams, Sequences, Subgroup, responses_in

# A fault shows on any tokens. Rounding can tip a near tie between two experts on some, so a miss is tried again.
TRIALS = 3
# The largest error allowed in a log-probability, as a share of their spread.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 0.1
TEMPERATURE = 1.5
NARROW_WINDOW = 5
TRIAL_IMAGE = 64, 256  # a flat one has few tiles


class Choice(NamedTuple):
    """The fast paths that hold for a model."""

    fast_paths: FastPaths
    failure: str | None  # why the fast paths that are off do not hold


def probe(snapshot: Snapshot) -> Choice:
    """Find the fast paths that hold for this model. All ranks call this together."""
    with snapshot.taken() as policy, _in_fp32(policy), narrow_windows(policy):
        try:
            choice = _choose(policy)
            if policy.vision and choice.fast_paths.shared_cache and (fault := _fault_with_an_image(policy, choice)):
                return Choice(FastPaths(chunked_head=True), f"the shared pass with an image {fault}")
            return choice
        finally:
            policy.use(FastPaths())


def applicable_fast_paths(policy: Policy) -> dict[str, bool]:
    """Whether each is on, leaving out those that this model has no use for."""
    fast_paths = asdict(policy.fast_paths)
    if not fused_experts(policy):
        del fast_paths["grouped_experts"]
    if policy.fast_paths.shared_cache:
        del fast_paths["padded_prompts"]
    if policy.compiled:
        del fast_paths["fused_layers"]
    return fast_paths


def compile_and_compare(trained: Policy, snapshot: Snapshot) -> None:
    """Compile the policy and its snapshot, and refuse if that changes the log-probs. All ranks call this together."""
    with snapshot.taken() as policy:
        if not policy.fast_paths.shared_cache:
            raise UserError("model.compile needs the fast paths, which are off for this run. Leave model.compile out.")
        subgroups = trial_subgroups(policy, seed=0)
        expected = policy(subgroups, TEMPERATURE)
        compile_layers(trained)
        compile_layers(policy)
        try:
            error = relative_distance(policy(subgroups, TEMPERATURE), expected)
        except torch._dynamo.exc.TorchDynamoException as failure:
            reason = " ".join(str(failure).splitlines()[:2])
            raise UserError(f"model.compile fails here: {reason} Leave model.compile out.") from None
    if error > max(1e-4, 8 * torch.finfo(policy.compute_dtype).eps):
        raise UserError(f"model.compile changes this model's log-probs by {error:.1e}. Leave model.compile out.")
    # A new shape compiles again. If that fails, torch now logs why and runs that code as it is.
    torch._dynamo.config.suppress_errors = True


def trial_subgroups(policy: Policy, seed: int) -> list[Subgroup]:
    """Two prompts of random tokens that open alike, each with two responses of uneven lengths that do too."""
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator().manual_seed(seed)

    def tokens(count: int) -> list[int]:
        drawn = torch.randint(vocabulary, (count,), generator=generator).tolist()
        return [0 if token in policy.transform.banned else token for token in drawn]

    opening, start = tokens(2), tokens(1)
    return [
        Subgroup(ModelInput(opening + tokens(prompt)), [Response.all_sampled(start + tokens(each)) for each in lengths])
        for prompt, lengths in [(5, (2, 7)), (1, (5, 0))]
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
        sampler = PagedEngine(Decoder(policy, block_size), budget)
    else:
        sampler = PlainEngine(policy, budget)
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


def relative_distance(actual: Tensor, expected: Tensor) -> float:
    """|actual - expected| / |expected|, or infinity if either is not finite."""
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(nan=torch.inf).item()


def _choose(policy: Policy) -> Choice:
    trials = [trial_subgroups(policy, seed) for seed in range(TRIALS)]
    expected = _logprobs(policy, FastPaths(), trials[0])
    if not expected.isfinite().all():
        raise UserError("The model's own forward gives logits that are not finite in fp32: its weights are broken.")
    quantized = getattr(policy.model, "is_quantized", False)
    limit = (QUANTIZED_TOLERANCE if quantized else TOLERANCE) * expected.std().item() + 1e-5
    if all(_lookahead(policy, subgroups) > limit for subgroups in trials):
        raise UserError("The model is not a causal language model: its predictions depend on later tokens.")
    # All hold for most models, which two trials can show.
    everything = FastPaths(True, True, True, bool(fused_experts(policy)), fused_layers=True, joined_projections=True)
    in_training = replace(everything, shared_cache=False)
    if type(policy.head) is Linear and not any(
        _fault(policy, each, trials[:1], limit) for each in (in_training, everything)
    ):
        return Choice(everything, None)
    return _one_by_one(policy, partial(_fault, policy, trials=trials, limit=limit))


def _fault_with_an_image(policy: Policy, choice: Choice) -> str | None:
    """The model's own forward runs once, on one sequence, since to encode an image can take a CPU many seconds."""
    assert policy.vision
    images = policy.vision.images
    noise = np.random.default_rng(0).integers(256, size=(*TRIAL_IMAGE, 3), dtype=np.uint8)
    picture = Picture.of(Image.fromarray(noise))
    ids = images.processor.tokenizer(images.expansion(picture.size).text, add_special_tokens=False)["input_ids"]
    text = trial_subgroups(policy, seed=0)[0].prompt.ids
    prompt = ModelInput(text[:2] + images.placed(ids, [picture]) + text[2:])
    policy.use(choice.fast_paths)
    try:
        (sampled,) = trial_samples(policy, [Subgroup(prompt, [])], tokens=4, burst=default_burst(policy.device))
        one = [Subgroup(prompt, sampled.responses[:1])]
        claimed = torch.stack([sampler_logprobs(one[0].responses, policy.device)[0], policy(one, TEMPERATURE)[0]])
    except UserError:
        raise
    except Exception as failure:  # a model can refuse a fast path in any way at all
        if is_out_of_memory(failure):
            raise
        return f"does not run on this model ({summary(failure)})"
    error = (claimed - _logprobs(policy, FastPaths(), one)).abs().max().item()
    if error <= (QUANTIZED_TOLERANCE if getattr(policy.model, "is_quantized", False) else TOLERANCE):
        return None
    return f"differs from the model's own forward by {error:.1e} in log-probability"


def _one_by_one(policy: Policy, fault_of: Callable[[FastPaths], str | None]) -> Choice:
    fast_paths, failure = _best_chain(policy, fault_of)
    failures = [failure] if failure else []
    if fused_experts(policy):
        if fault := fault_of(FastPaths(grouped_experts=True)):
            failures.append(f"the grouped pass through the experts {fault}")
        fast_paths = replace(fast_paths, grouped_experts=not fault)
    if fast_paths.shared_cache:
        names = {"fused_layers": "fusing norms and rotations", "joined_projections": "joining projections"}
        for field, name in names.items():
            with_it = replace(fast_paths, **{field: True})
            if fault := fault_of(with_it):
                failures.append(f"{name} {fault}")
            else:
                fast_paths = with_it
    else:
        if fault := fault_of(FastPaths(padded_prompts=True)):
            failures.append(f"sampling with padded prompts {fault}")
        fast_paths = replace(fast_paths, padded_prompts=not fault)
    return Choice(fast_paths, "; ".join(failures) or None)


def _best_chain(policy: Policy, fault_of: Callable[[FastPaths], str | None]) -> Choice:
    """The three fast paths of which each needs the one before."""
    # A new adapter on the head changes nothing yet, so no trial would show that it is left out.
    if type(policy.head) is not Linear:
        return Choice(FastPaths(), "the chunked head needs a plain linear output layer, with no adapter")

    head_only = FastPaths(chunked_head=True)
    everything = FastPaths(chunked_head=True, shared_prompt=True, shared_cache=True)
    # The plain sampler needs the model's own attention, so the last two stand or fall together.
    for name, fast_paths, fallback in [
        ("the chunked head", head_only, FastPaths()),
        ("the shared-prompt pass", FastPaths(chunked_head=True, shared_prompt=True), head_only),
        ("the shared key/value cache", everything, head_only),
    ]:
        if fault := fault_of(fast_paths):
            return Choice(fallback, f"{name} {fault}")
    return Choice(everything, None)


def _fault(policy: Policy, fast_paths: FastPaths, trials: list[list[Subgroup]], limit: float) -> str | None:
    for subgroups in trials:
        try:
            error = _error(policy, fast_paths, subgroups)
        except Exception as failure:  # a model can refuse a fast path in any way at all
            if is_out_of_memory(failure):
                raise
            return f"does not run on this model ({summary(failure)})"
        if error <= limit:
            return None
    return f"differs from the model's own forward by {error:.1e} in log-probability"


def _error(policy: Policy, fast_paths: FastPaths, subgroups: list[Subgroup]) -> float:
    """The largest in a log-probability: of new samples if the fast paths are a sampler's, else of these responses."""
    if fast_paths.shared_cache or fast_paths.padded_prompts:
        policy.use(fast_paths)
        with joined_for_a_trial(policy) if fast_paths.joined_projections else nullcontext():
            subgroups = trial_samples(policy, subgroups, tokens=4, burst=default_burst(policy.device))
        claimed = sampler_logprobs(responses_in(subgroups), policy.device).flatten()
    else:
        claimed = _logprobs(policy, fast_paths, subgroups)
        if fast_paths.shared_prompt:
            claimed = torch.stack([claimed, _logprobs_on_a_trunk(policy, subgroups)])
    return (claimed - _logprobs(policy, FastPaths(), subgroups)).abs().max().item()


def _lookahead(policy: Policy, subgroups: list[Subgroup]) -> float:
    """How far the tokens that follow a response's start move its log-probs."""
    start = subgroups[0].responses[0].ids
    continued = [Response.all_sampled(start + subgroup.prompt.ids[-3:]) for subgroup in subgroups]
    one, other = _logprobs(policy, FastPaths(), [Subgroup(subgroups[0].prompt, continued)]).view(2, -1)
    return (one - other)[: len(start)].abs().max().item()


def _logprobs(policy: Policy, fast_paths: FastPaths, subgroups: list[Subgroup]) -> Tensor:
    policy.use(fast_paths)
    responses = responses_in(subgroups)
    return policy(subgroups, TEMPERATURE)[response_mask(responses, policy.device)]


def _logprobs_on_a_trunk(policy: Policy, subgroups: list[Subgroup]) -> Tensor:
    try:
        policy.hold_trunk([subgroups[0].prompt.first(4)])
        return _logprobs(policy, policy.fast_paths, subgroups)
    finally:
        policy.hold_trunk(())


@contextmanager
def _in_fp32(policy: Policy) -> Iterator[None]:
    """Half-precision noise would hide a small fault. One layer at a time is widened, to spare memory."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(layer: nn.Module, *_: Any) -> None:
        for weight in layer.parameters():
            if weight.is_floating_point():
                narrow.setdefault(weight, weight.data)
                weight.data = weight.data.float()

    def restore(*_: Any) -> None:
        while narrow:
            weight, data = narrow.popitem()
            weight.data = data

    with ExitStack() as undo:
        undo.callback(setattr, policy, "compute_dtype", policy.compute_dtype)
        policy.compute_dtype = torch.float32
        for layer in policy.layers:
            undo.enter_context(layer.register_forward_pre_hook(widen))
            undo.enter_context(layer.register_forward_hook(restore, always_call=True))
        yield
