"""The fast engine: one prefill a prompt, finished rows leave, and waiting prompts take their place."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gspo_trainer.policy.policy import Policy
from gspo_trainer.rollout.cache import Capacity, Feed, SharedCache, TokenStates, token_states
from gspo_trainer.rollout.sampling import Draft, extend_drafts, finish_drafts, start_drafts
from gspo_trainer.types import Request, Response, Sampling


class Budget(NamedTuple):
    rows: int
    cache_bytes: int
    prefill_tokens: int


class _Row(NamedTuple):
    draft: Draft
    slot: int
    sample: int
    prompt_length: int

    def feed(self) -> Feed:
        return Feed(self.draft.ids[-1], len(self.draft.ids) - 1, self.slot, self.sample, self.prompt_length)


def sample_shared(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, budget: Budget, on_finished: Callable[[int], None]
) -> list[list[Response]]:
    """`on_finished` hears, after every token, how many responses have just ended."""
    states = token_states(policy)
    capacity = _capacity(requests, sampling, budget, states)
    cache = SharedCache(policy, states, capacity)
    drafts = [start_drafts(request) for request in requests]
    waiting = deque(range(len(requests)))
    rows: list[_Row] = []
    while waiting or rows:
        if admitted := _admit(waiting, rows, requests, capacity, budget.prefill_tokens):
            logits = cache.prefill([requests[index].prompt_ids for index in admitted], list(admitted.values()))
            logits = logits.repeat_interleave(capacity.group_size, dim=0)
            stepped = [
                _Row(draft, slot, sample, len(requests[index].prompt_ids))
                for index, slot in admitted.items()
                for sample, draft in enumerate(drafts[index])
            ]
            rows += stepped
        else:
            logits, stepped = cache.decode([row.feed() for row in rows]), rows
        extend_drafts([row.draft for row in stepped], logits, sampling.temperature)
        on_finished(_retire(rows, cache, sampling))
    return [finish_drafts(group, sampling) for group in drafts]


def _capacity(requests: Sequence[Request], sampling: Sampling, budget: Budget, states: TokenStates) -> Capacity:
    """As many whole groups as the budget allows, and never fewer than one."""
    group_size, longest = len(requests[0].seeds), max(len(request.prompt_ids) for request in requests)
    tokens = budget.cache_bytes // sum(state.nbytes for pair in states.values() for state in pair)
    # Two slots for each group's worth of rows: a prompt stays until its slowest response ends.
    groups = min(tokens // (2 * longest + group_size * sampling.max_new_tokens), budget.rows // group_size)
    groups = max(1, min(groups, len(requests)))
    return Capacity(min(2 * groups, len(requests)), longest, groups * group_size, sampling.max_new_tokens, group_size)


def _admit(
    waiting: deque[int], rows: list[_Row], requests: Sequence[Request], capacity: Capacity, prefill_tokens: int
) -> dict[int, int]:
    """Take the next requests that there is room for off the queue, and give each a slot."""
    room = min((capacity.rows - len(rows)) // capacity.group_size, len(waiting))
    admitted: dict[int, int] = {}
    for slot in sorted(set(range(capacity.slots)) - {row.slot for row in rows})[:room]:
        prefill_tokens -= len(requests[waiting[0]].prompt_ids)
        if admitted and prefill_tokens < 0:
            break
        admitted[waiting.popleft()] = slot
    return admitted


def _retire(rows: list[_Row], cache: SharedCache, sampling: Sampling) -> int:
    """Drop the finished rows, by moving the last unfinished ones into their places."""
    finished = [row.draft.finished(sampling) for row in rows]
    remaining = finished.count(False)
    holes = [index for index in range(remaining) if finished[index]]
    movers = [index for index in range(remaining, len(rows)) if not finished[index]]
    if holes:
        cache.move_rows(movers, holes, max(len(rows[index].draft.ids) for index in movers) - 1)
    for hole, mover in zip(holes, movers, strict=True):
        rows[hole] = rows[mover]
    del rows[remaining:]
    return len(finished) - remaining


def default_cache_bytes(device: torch.device) -> int:
    # A share of the total and not of what is free, so that a resumed run batches as the first one did.
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 1 << 30
