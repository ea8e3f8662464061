"""The fast engine's scheduler: one prefill per prompt, finished rows leave, and waiting prompts take their place."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.native.cache import Capacity, Feed, SharedCache, shared_opening
from gspo_trainer.engines.native.decoder import Decoder, rounded
from gspo_trainer.engines.native.decoders import Decoders
from gspo_trainer.engines.sampling import Draft, extend_drafts, start_drafts
from gspo_trainer.types import Advance, Request, Sampling


class _Row(NamedTuple):
    draft: Draft
    slot: int
    sample: int
    prompt_length: int

    def feed(self) -> Feed:
        return Feed(self.draft.ids[-1], len(self.draft.ids) - 1, self.slot, self.sample, self.prompt_length)


def sample_shared(
    decoders: Decoders, requests: Sequence[Request], sampling: Sampling, budget: Budget, on_finished: Advance
) -> list[list[Draft]]:
    """The finished drafts for each request. `on_finished` hears, after every burst, how many have just ended."""
    decoder = decoder_for(decoders, requests, sampling, budget)
    drafts = [start_drafts(request) for request in requests]
    waiting = deque(zip(requests, drafts, strict=True))
    rows: list[_Row] = []
    while waiting or rows:
        if slots := _slots_to_fill(waiting, rows, decoder.capacity, budget.prefill_tokens):
            admitted = [waiting.popleft() for _ in slots]
            rows += _prefill(decoder, admitted, slots, sampling)
        else:
            _decode(decoder, rows, sampling)
        going = _without_finished(rows, decoder.cache, sampling)
        on_finished(len(rows) - len(going))
        rows = going
    return drafts


def decoder_for(decoders: Decoders, requests: Sequence[Request], sampling: Sampling, budget: Budget) -> Decoder:
    """A decoder with room for as many whole groups as the budget allows, and never for fewer than one."""
    group_size = len(requests[0].seeds)
    longest = max(len(request.prompt_ids) for request in requests)
    if budget.burst > 1:
        longest = rounded(longest, 128)
    # Two slots for each group's worth of rows: a prompt stays until its slowest response ends.
    group_bytes = (2 * longest + group_size * sampling.max_new_tokens) * decoders.token_bytes
    groups = max(1, min(budget.cache_bytes // group_bytes, budget.rows // group_size, len(requests)))
    slots = min(2 * groups, len(requests))
    capacity = Capacity(slots, longest, groups * group_size, sampling.max_new_tokens, group_size)
    return decoders.get(capacity, sampling.temperature, budget.burst)


def _slots_to_fill(
    waiting: deque[tuple[Request, list[Draft]]], rows: list[_Row], capacity: Capacity, prefill_tokens: int
) -> list[int]:
    """A slot for each of the next requests that there is room for, in the cache and in one prefill."""
    room = min((capacity.rows - len(rows)) // capacity.group_size, len(waiting))
    taken = {row.slot for row in rows}
    slots = sorted(set(range(capacity.slots)) - taken)[:room]
    prompts = [request.prompt_ids for request, _ in islice(waiting, len(slots))]
    opening = shared_opening(prompts)
    tokens = opening
    for count, prompt in enumerate(prompts):
        tokens += len(prompt) - opening
        if count > 0 and tokens > prefill_tokens:
            return slots[:count]
    return slots


def _prefill(
    decoder: Decoder, admitted: list[tuple[Request, list[Draft]]], slots: list[int], sampling: Sampling
) -> list[_Row]:
    """Store the prompts, and give each of their responses its first token."""
    logits = decoder.cache.prefill([request.prompt_ids for request, _ in admitted], slots)
    rows = []
    for (request, drafts), slot in zip(admitted, slots, strict=True):
        for sample, draft in enumerate(drafts):
            rows.append(_Row(draft, slot, sample, len(request.prompt_ids)))
    extend_drafts([row.draft for row in rows], logits.repeat_interleave(decoder.capacity.group_size, 0), sampling)
    return rows


def _decode(decoder: Decoder, rows: list[_Row], sampling: Sampling) -> None:
    """Add a burst of tokens to every row."""
    longest = max(len(row.draft.ids) for row in rows)
    steps = min(decoder.burst, sampling.max_new_tokens - longest)
    uniforms = np.stack([row.draft.random.random(steps) for row in rows])
    tokens, logprobs = decoder.run([row.feed() for row in rows], uniforms)
    for row, own_tokens, own_logprobs in zip(rows, tokens, logprobs, strict=True):
        row.draft.extend(own_tokens, own_logprobs, sampling)


def _without_finished(rows: list[_Row], cache: SharedCache, sampling: Sampling) -> list[_Row]:
    """The rows that go on. The last of them move, in the cache too, into the places of those that have finished."""
    finished = [row.draft.finished(sampling) for row in rows]
    count = finished.count(False)
    holes = [index for index in range(count) if finished[index]]
    movers = [index for index in range(count, len(rows)) if not finished[index]]
    if holes:
        cached_tokens = max(len(rows[index].draft.ids) for index in movers) - 1
        cache.move_rows(movers, holes, cached_tokens)
    going = rows[:count]
    for hole, mover in zip(holes, movers, strict=True):
        going[hole] = rows[mover]
    return going
