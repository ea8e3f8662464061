"""The plain engine: one sequence a row, through the model's own forward and cache."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gspo_trainer.policy.policy import Policy
from gspo_trainer.rollout.sampling import Draft, extend_drafts, finish_drafts, start_drafts
from gspo_trainer.types import Request, Response, Sampling


def sample_plain(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, max_rows: int, on_finished: Callable[[int], None]
) -> list[list[Response]]:
    """Only prompts of equal length share a batch: not every kind of layer can be told to ignore padding."""
    drafts = [start_drafts(request) for request in requests]
    by_length: dict[int, list[tuple[list[int], Draft]]] = defaultdict(list)
    for request, group in zip(requests, drafts, strict=True):
        by_length[len(request.prompt_ids)] += [(request.prompt_ids, draft) for draft in group]
    for rows in by_length.values():
        for start in range(0, len(rows), max_rows):
            prompts, batch = zip(*rows[start : start + max_rows], strict=True)
            _decode(policy, torch.tensor(prompts, device=policy.device), batch, sampling, on_finished)
    return [finish_drafts(group, sampling) for group in drafts]


def _decode(
    policy: Policy, ids: Tensor, drafts: Sequence[Draft], sampling: Sampling, on_finished: Callable[[int], None]
) -> None:
    caches: dict[str, Any] = {}
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(policy.model.forward).parameters else {}
    while True:
        with policy.autocast():
            output = policy.model(input_ids=ids, use_cache=True, **caches, **last_only)
        # The argument's name varies with the model and the library's version, but matches the output's.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        extend_drafts(drafts, output.logits[:, -1], sampling)
        going = [row for row, draft in enumerate(drafts) if not draft.finished(sampling)]
        on_finished(len(drafts) - len(going))
        if not going:
            return
        if len(going) < len(drafts):
            for cache in caches.values():
                cache.reorder_cache(torch.tensor(going, device=policy.device))
        drafts = [drafts[row] for row in going]
        newest = torch.tensor([draft.ids[-1:] for draft in drafts], device=policy.device)
        ids = newest if caches else torch.cat([ids[going], newest], dim=1)
