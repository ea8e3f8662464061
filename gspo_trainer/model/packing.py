"""Two ways to lay a micro-batch out for the model: packed into one row, or one sequence per row.

A response's last token predicts nothing, so neither layout feeds it. Supplied tokens are fed like any other, and
nothing predicts them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, count, starmap, takewhile
from operator import eq
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gspo_trainer.model.attention import Attend, Span
from gspo_trainer.types import ModelInput, Response, Subgroup

SHORTEST_OPENING = 16


@dataclass(frozen=True)
class Layout:
    """A micro-batch as the model's forward takes it."""

    inputs: dict[str, Any]
    predictors: Tensor  # for each sampled token, the flattened input position whose output predicts it


def packed_layout(
    subgroups: Sequence[Subgroup], device: torch.device, attention: Callable[[Sequence[Span]], Attend]
) -> Layout:
    """Each prompt once, without an opening that the one before it has too, and then its responses. No padding."""
    ids: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    spans = []
    earlier = ModelInput([])
    prompt = Span(0, 0)
    for subgroup in subgroups:
        length = len(subgroup.prompt.ids)
        shared = shared_opening(earlier, subgroup.prompt)
        prompt = Span(len(ids), length - shared, _first(shared, prompt.sequence))
        spans.append(prompt)
        earlier = subgroup.prompt
        ids += subgroup.prompt.ids[shared:]
        positions += range(shared, length)
        for response in subgroup.responses:
            fed = response.ids[:-1]
            before_each_token = [prompt.start + prompt.length - 1, *range(len(ids), len(ids) + len(fed))]
            predictors += compress(before_each_token, response.sampled)
            if fed:
                spans.append(Span(len(ids), len(fed), prompt.sequence))
            ids += fed
            positions += range(length, length + len(fed))
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attend": attention(spans),
    }
    return Layout(inputs, torch.tensor(predictors, dtype=torch.long, device=device))


def padded_layout(subgroups: Sequence[Subgroup], device: torch.device) -> Layout:
    """One sequence per row. Padding goes on the right, where no real token of a causal model can see it."""
    pairs = [(subgroup.prompt.ids, response) for subgroup in subgroups for response in subgroup.responses]
    ids = pad_sequence([torch.tensor(prompt + response.ids[:-1]) for prompt, response in pairs], batch_first=True)
    predictors: list[int] = []
    for row, (prompt, response) in enumerate(pairs):
        end_of_prompt = row * ids.shape[1] + len(prompt) - 1
        predictors += compress(count(end_of_prompt), response.sampled)
    inputs = {"input_ids": ids.to(device), "attention_mask": torch.ones_like(ids, device=device)}
    return Layout(inputs, torch.tensor(predictors, device=device))


def shared_opening(earlier: ModelInput, prompt: ModelInput) -> int:
    """How many of its first tokens a prompt takes from the one before it. It keeps its last token."""
    if earlier.media_key != prompt.media_key:
        return 0
    pairs = zip(earlier.ids, prompt.ids[:-1], strict=False)
    shared = sum(takewhile(bool, starmap(eq, pairs)))
    # A prompt with a context needs a mask in attention, which a short opening does not make up for.
    return shared if shared >= max(SHORTEST_OPENING, len(prompt.ids) // 4) else 0


def response_mask(responses: Sequence[Response], device: torch.device) -> Tensor:
    """Which entries of the responses' log-probs are real, as [responses, most sampled tokens]."""
    lengths = torch.tensor([response.sampled_count for response in responses])
    return (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)


def by_response(values: Tensor, responses: Sequence[Response]) -> Tensor:
    """From [sampled tokens, ...] to [responses, most sampled tokens, ...], with 0 past a response's last."""
    return pad_sequence(list(values.split([response.sampled_count for response in responses])), batch_first=True)


def sampler_logprobs(responses: Sequence[Response], device: torch.device) -> Tensor:
    """The log-probs that the engine reported, in the same shape as the policy's."""
    rows = [torch.tensor(response.sampler_logprobs) for response in responses]
    return pad_sequence(rows, batch_first=True).to(device)


def _first(tokens: int, runs: Sequence[range]) -> tuple[range, ...]:
    kept = []
    for run in runs:
        if tokens > 0:
            kept.append(run[:tokens])
        tokens -= len(run)
    return tuple(kept)
