"""Chooses the GPU's kernels by trying each against its plain twin, on this model and in the run's precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.errors import UserError
from gspo_trainer.policy.attention import AttentionOptions
from gspo_trainer.policy.compiled import compile_layers
from gspo_trainer.policy.cuda import FlashAttention, Kernels, fits_share, split_factor, split_product, wide_product
from gspo_trainer.policy.packing import packed_layout
from gspo_trainer.policy.policy import Policy
from gspo_trainer.probe import TEMPERATURE, narrow_windows, trial_pieces, trial_samples
from gspo_trainer.rollout.snapshot import Snapshot

SPLIT_HEAD_SHARE = 0.1  # of the GPU. A backward pass holds the split weights twice, at 6 bytes each


class Trial(NamedTuple):
    kernel: str
    title: str
    error: Callable[[Policy], float]
    limit: float


def probe_kernels(snapshot: Snapshot) -> tuple[Kernels, list[str]]:
    """The kernels that hold, and why any others do not. All ranks call this together."""
    passed, faults = {}, []
    with snapshot.taken(for_decoding=False) as policy:
        for trial in _trials(policy, decodes=not snapshot.by_layer):
            try:
                error = trial.error(policy)
                fault = None if error <= trial.limit else f"differs from the plain path by {error:.1e}"
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # a model, a GPU or a version of torch can refuse in any way at all
                fault = f"does not run here ({type(failure).__name__})"
            passed[trial.kernel] = fault is None
            faults += [f"{trial.title} {fault}"] if fault else []
    return Kernels(**passed), faults


def _trials(policy: Policy, decodes: bool) -> list[Trial]:
    half, shortcuts = policy.compute_dtype != torch.float32, policy.shortcuts
    room = fits_share(12 * policy.head.weight.numel(), policy.device, SPLIT_HEAD_SHARE)
    rounding = 8 * torch.finfo(policy.compute_dtype).eps
    candidates = [
        (half and shortcuts.shared_cache, Trial("wide_scores", "the fp32-output product", _wide_error, 1e-5)),
        (half and shortcuts.chunked_head and room, Trial("split_head", "the split head", _split_error, 1e-4)),
        (half and shortcuts.shared_prompt, Trial("flash_attention", "flash attention", _flash_error, rounding)),
        (decodes and shortcuts.shared_cache, Trial("cuda_graphs", "the CUDA graph", _graph_error, 1e-3)),
    ]
    return [trial for applies, trial in candidates if applies]


def _distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(nan=torch.inf).item()


def _random(*shape: int, like: Policy) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def _wide_error(policy: Policy) -> float:
    queries, keys = _random(2, 3, 2, 40, 64, like=policy).to(policy.compute_dtype)[:, :, :, :24]
    return _distance(wide_product(queries, keys.mT), queries.float() @ keys.float().mT)


def _split_error(policy: Policy) -> float:
    weight = policy.head.weight
    hidden = _random(8, weight.shape[1], like=policy)
    return _distance(split_product(hidden, split_factor(weight.T)), hidden @ weight.T)


def _flash_error(policy: Policy) -> float:
    """Outputs and gradients in every layer, with its shapes and options. Random states hide no token."""
    pieces = trial_pieces(policy, seed=0)
    inputs = packed_layout(pieces, policy.device).inputs
    plain, flash = inputs["attend"], packed_layout(pieces, policy.device, FlashAttention).inputs["attend"]
    errors: list[float] = []

    @torch.enable_grad()
    def compare(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        states = [_random(3, *each.shape, like=policy)[i].to(each.dtype) for i, each in enumerate((query, key, value))]
        q, k, v = (each.requires_grad_() for each in states)
        results = []
        for attention in (flash, plain):
            out = attention(layer, q, k, v, options)
            results.append([out, *torch.autograd.grad(out, states, _random(*out.shape, like=policy).to(out.dtype))])
        errors.extend(map(_distance, *results))
        return plain(layer, query, key, value, options)

    with narrow_windows(policy):
        policy.hidden_states(**inputs | {"attend": compare})
    return max(errors)


def _graph_error(policy: Policy) -> float:
    def logprobs() -> Tensor:
        # Only in a burst does a shape recur, and get recorded.
        sampled = trial_samples(policy, trial_pieces(policy, seed=0), tokens=8, burst=8)
        return torch.tensor([response.sampler_logprobs for piece in sampled for response in piece.responses])

    expected, kernels = logprobs(), policy.kernels
    policy.kernels = replace(kernels, cuda_graphs=True)
    try:
        return _distance(logprobs(), expected)
    finally:
        policy.kernels = kernels


def compile_and_compare(snapshot: Snapshot) -> None:
    """`model.compile`. All ranks call this together."""
    with snapshot.taken(for_decoding=False) as policy:
        if not policy.shortcuts.shared_cache:
            raise UserError("model.compile needs the fast paths, which are off for this run. Leave model.compile out.")
        pieces = trial_pieces(policy, seed=0)
        expected = policy(pieces, TEMPERATURE)
        for each in snapshot.policies:
            compile_layers(each)
        try:
            error = _distance(policy(pieces, TEMPERATURE), expected)
        except torch._dynamo.exc.TorchDynamoException as failure:
            reason = " ".join(str(failure).splitlines()[:2])
            raise UserError(f"model.compile fails here: {reason} Leave model.compile out.") from None
    if error > max(1e-4, 8 * torch.finfo(policy.compute_dtype).eps):
        raise UserError(f"model.compile changes this model's log-probs by {error:.1e}. Leave model.compile out.")
