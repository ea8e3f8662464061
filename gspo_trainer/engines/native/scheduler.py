"""The fast engine's scheduler: one prefill a prompt, finished rows leave, and waiting prompts take their place."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.native.cache import Capacity, Feed, SharedCache, shared_opening
from gspo_trainer.engines.native.decoder import Decoder, Decoders, rounded
from gspo_trainer.engines.sampling import Draft, extend_drafts, finish_drafts, start_drafts
from gspo_trainer.types import Request, Response, Sampling


class _Row(NamedTuple):
    draft: Draft
    slot: int
    sample: int
    prompt_length: int

    def feed(self) -> Feed:
        return Feed(self.draft.ids[-1], len(self.draft.ids) - 1, self.slot, self.sample, self.prompt_length)


def decoder_for(decoders: Decoders, requests: Sequence[Request], sampling: Sampling, budget: Budget) -> Decoder:
    capacity = _capacity(requests, sampling, budget, decoders.token_bytes)
    return decoders.get(capacity, sampling.temperature, budget.burst)


def sample_shared(
    decoder: Decoder,
    requests: Sequence[Request],
    sampling: Sampling,
    prefill_tokens: int,
    on_finished: Callable[[int], None],
) -> list[list[Response]]:
    """`on_finished` hears, after every burst, how many responses have just ended."""
    capacity = decoder.capacity
    drafts = [start_drafts(request) for request in requests]
    waiting = deque(range(len(requests)))
    rows: list[_Row] = []
    while waiting or rows:
        if admitted := _admit(waiting, rows, requests, capacity, prefill_tokens):
            logits = decoder.cache.prefill([requests[index].prompt_ids for index in admitted], list(admitted.values()))
            started = [
                _Row(draft, slot, sample, len(requests[index].prompt_ids))
                for index, slot in admitted.items()
                for sample, draft in enumerate(drafts[index])
            ]
            extend_drafts([row.draft for row in started], logits.repeat_interleave(capacity.group_size, 0), sampling)
            rows += started
        else:
            steps = min(decoder.burst, sampling.max_new_tokens - max(len(row.draft.ids) for row in rows))
            uniforms = np.stack([row.draft.random.random(steps) for row in rows])
            for row, tokens, logprobs in zip(rows, *decoder.run([row.feed() for row in rows], uniforms), strict=True):
                row.draft.extend(tokens, logprobs, sampling)
        on_finished(_retire(rows, decoder.cache, sampling))
    return [finish_drafts(group, sampling) for group in drafts]


def _capacity(requests: Sequence[Request], sampling: Sampling, budget: Budget, token_bytes: int) -> Capacity:
    """As many whole groups as the budget allows, and never fewer than one."""
    group_size, longest = len(requests[0].seeds), max(len(request.prompt_ids) for request in requests)
    if budget.burst > 1:
        longest = rounded(longest, 128)
    tokens = budget.cache_bytes // token_bytes
    # Two slots for each group's worth of rows: a prompt stays until its slowest response ends.
    groups = min(tokens // (2 * longest + group_size * sampling.max_new_tokens), budget.rows // group_size)
    groups = max(1, min(groups, len(requests)))
    return Capacity(min(2 * groups, len(requests)), longest, groups * group_size, sampling.max_new_tokens, group_size)


def _admit(
    waiting: deque[int], rows: list[_Row], requests: Sequence[Request], capacity: Capacity, prefill_tokens: int
) -> dict[int, int]:
    """Take the next requests that there is room for off the queue, and give each a slot."""
    room = min((capacity.rows - len(rows)) // capacity.group_size, len(waiting))
    slots = sorted(set(range(capacity.slots)) - {row.slot for row in rows})[:room]
    opening = shared_opening([requests[index].prompt_ids for index, _ in zip(waiting, slots, strict=False)])
    prefill_tokens -= opening
    admitted: dict[int, int] = {}
    for slot in slots:
        prefill_tokens -= len(requests[waiting[0]].prompt_ids) - opening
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
