"""Chooses the fast paths by trying each against the model's own forward, on a few tokens in fp32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.errors import UserError
from gspo_trainer.policy.packing import response_mask, sampler_logprobs
from gspo_trainer.policy.policy import Policy, Shortcuts
from gspo_trainer.rollout.native import sample
from gspo_trainer.rollout.shared import Budget
from gspo_trainer.rollout.snapshot import Snapshot
from gspo_trainer.types import Piece, Request, Response, Sampling

TEMPERATURE = 1.5
NARROW_WINDOW = 5
# The largest error allowed in a log-probability, as a share of their spread.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 0.1


class Finding(NamedTuple):
    shortcuts: Shortcuts
    failure: str | None  # why the first shortcut that is off does not hold


def probe(snapshot: Snapshot) -> Finding:
    """All ranks call this together."""
    with snapshot.taken(for_decoding=False) as policy, _in_fp32(policy), _narrow_windows(policy):
        try:
            return _best_shortcuts(policy)
        finally:
            policy.use(Shortcuts())


def _best_shortcuts(policy: Policy) -> Finding:
    pieces = _trial_pieces(policy.model.get_input_embeddings().weight.shape[0])
    expected = _logprobs(policy, Shortcuts(), pieces)
    quantized = getattr(policy.model, "is_quantized", False)
    limit = (QUANTIZED_TOLERANCE if quantized else TOLERANCE) * expected.std().item() + 1e-5
    if not expected.isfinite().all():
        raise UserError("The model's own forward gives logits that are not finite in fp32: its weights are broken.")

    def mismatch(shortcuts: Shortcuts) -> float:
        if shortcuts.shared_cache:
            return _sampling_error(policy, shortcuts, pieces)
        return (_logprobs(policy, shortcuts, pieces) - expected).abs().max().item()

    head_only = Shortcuts(chunked_head=True)
    # The plain sampler needs the model's own attention, so the last two stand or fall together.
    for name, trial, fallback in [
        ("the chunked head", head_only, Shortcuts()),
        ("the shared-prompt pass", Shortcuts(chunked_head=True, shared_prompt=True), head_only),
        ("the shared key/value cache", Shortcuts(True, True, True), head_only),
    ]:
        try:
            error = mismatch(trial)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a model can refuse a shortcut in any way at all
            return Finding(fallback, f"{name} does not run on this model ({type(failure).__name__})")
        if not error <= limit:
            return Finding(fallback, f"{name} differs from the model's own forward by {error:.1e} in log-probability")
    return Finding(Shortcuts(True, True, True), None)


def _trial_pieces(vocabulary: int) -> list[Piece]:
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return torch.randint(vocabulary, (count,), generator=generator).tolist()

    return [
        Piece(tokens(prompt), [Response(tokens(length), [], False) for length in lengths])
        for prompt, lengths in [(7, (3, 8)), (3, (6, 1))]
    ]


def _logprobs(policy: Policy, shortcuts: Shortcuts, pieces: list[Piece]) -> Tensor:
    policy.use(shortcuts)
    responses = [response for piece in pieces for response in piece.responses]
    return policy(pieces, TEMPERATURE)[response_mask(responses, policy.device)]


def _sampling_error(policy: Policy, shortcuts: Shortcuts, pieces: list[Piece]) -> float:
    policy.use(shortcuts)
    requests = [Request(piece.prompt_ids, [0, 1]) for piece in pieces]
    groups = sample(policy, requests, Sampling(4, TEMPERATURE, frozenset()), Budget(4, 1 << 30, 64), lambda count: None)
    sampled = [Piece(piece.prompt_ids, group) for piece, group in zip(pieces, groups, strict=True)]
    claimed = sampler_logprobs([response for group in groups for response in group], policy.device).flatten()
    return (claimed - _logprobs(policy, Shortcuts(), sampled)).abs().max().item()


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


@contextmanager
def _narrow_windows(policy: Policy) -> Iterator[None]:
    """Shrink attention windows until the trial outgrows them, to catch a model that applies one by mask alone."""
    with ExitStack() as undo:
        for holder in (policy.model.config.get_text_config(), *policy.modules()):
            for name in ("sliding_window", "attention_chunk_size"):
                if size := vars(holder).get(name):
                    undo.callback(setattr, holder, name, size)
                    setattr(holder, name, NARROW_WINDOW)
        yield
