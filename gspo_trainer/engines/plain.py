"""The plain engine: one sequence a row, through the model's own forward and cache."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.sampling import Draft, extend_drafts, start_drafts
from gspo_trainer.model.policy import Policy
from gspo_trainer.types import Advance, Request, Sampling


class _Row(NamedTuple):
    prompt: list[int]
    draft: Draft


def sample_plain(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, budget: Budget, on_finished: Advance
) -> list[list[Draft]]:
    """The finished drafts for each request."""
    drafts = [start_drafts(request) for request in requests]
    rows = []
    for request, group in zip(requests, drafts, strict=True):
        rows += [_Row(request.prompt_ids, draft) for draft in group]
    for batch in _batches(policy, rows, sampling, budget):
        _decode(policy, batch, sampling, on_finished)
    return drafts


def _batches(policy: Policy, rows: Sequence[_Row], sampling: Sampling, budget: Budget) -> Iterator[list[_Row]]:
    """Shorter prompts join a batch only if the model ignores padding, which not every kind of layer can."""
    batch: list[_Row] = []
    for row in sorted(rows, key=lambda row: -len(row.prompt)):
        if batch:
            longest = len(batch[0].prompt)
            has_room = (len(batch) + 1) * _row_bytes(policy, longest, sampling) <= budget.cache_bytes
            fits = len(row.prompt) == longest or (policy.shortcuts.padded_prompts and has_room)
            if len(batch) == budget.rows or not fits:
                yield batch
                batch = []
        batch.append(row)
    yield batch


def _row_bytes(policy: Policy, prompt_tokens: int, sampling: Sampling) -> int:
    """A generous guess, since the model's cache is its own: keys and values of full width, and one layer's prefill."""
    cached = 2 * len(policy.layers) * (prompt_tokens + sampling.max_new_tokens)
    return (cached + 40 * prompt_tokens) * policy.width * policy.compute_dtype.itemsize


def _decode(policy: Policy, rows: Sequence[_Row], sampling: Sampling, on_finished: Advance) -> None:
    drafts = [row.draft for row in rows]
    padding = [len(rows[0].prompt) - len(row.prompt) for row in rows]
    ids = torch.tensor([[0] * pad + row.prompt for pad, row in zip(padding, rows, strict=True)], device=policy.device)
    starts = torch.tensor(padding, device=policy.device)[:, None]
    accepted = inspect.signature(policy.model.forward).parameters
    caches: dict[str, Any] = {}
    while True:
        optional: dict[str, Any] = {"logits_to_keep": 1}
        if any(padding):
            optional |= _padding_inputs(starts, len(rows[0].prompt) + len(drafts[0].ids), ids.shape[1])
        inputs = {name: value for name, value in optional.items() if name in accepted}
        with policy.autocast():
            output = policy.model(input_ids=ids, use_cache=True, **caches, **inputs)
        # The argument's name varies with the model and the library's version, but matches the output's.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        extend_drafts(drafts, output.logits[:, -1], sampling)
        going = [row for row, draft in enumerate(drafts) if not draft.finished(sampling)]
        on_finished(len(drafts) - len(going))
        if not going:
            return
        if len(going) < len(drafts):
            kept = torch.tensor(going, device=policy.device)
            drafts = [drafts[row] for row in going]
            ids = ids[kept]
            starts = starts[kept]
            for cache in caches.values():
                cache.reorder_cache(kept)
        newest = torch.tensor([draft.ids[-1:] for draft in drafts], device=policy.device)
        ids = newest if caches else torch.cat([ids, newest], dim=1)


def _padding_inputs(starts: Tensor, length: int, fed: int) -> dict[str, Tensor]:
    """For rows of `length` whose own tokens begin at `starts`. The last `fed` are in this call."""
    positions = torch.arange(length, device=starts.device) - starts
    return {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, -fed:].clamp(min=0)}
