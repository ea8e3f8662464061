"""Two ways to lay a micro-batch out for the model: packed into one row, or one sequence a row.

A response's last token predicts nothing, so neither layout feeds it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gspo_trainer.model.attention import Attend, PackedAttention, Segment
from gspo_trainer.types import Response, Subgroup


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Any]  # for the model's forward
    predictors: Tensor  # for each response token, the flattened input position whose output predicts it


def packed_layout(
    subgroups: Sequence[Subgroup],
    device: torch.device,
    attention: Callable[[Sequence[Segment], torch.device], Attend] = PackedAttention,
) -> Layout:
    """Each prompt once, followed by its responses: P + G R tokens and no padding."""
    ids: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    segments = []
    for subgroup in subgroups:
        prompt = Segment(len(ids), len(subgroup.prompt_ids))
        segments.append(prompt)
        ids += subgroup.prompt_ids
        positions += range(prompt.length)
        for response in subgroup.responses:
            fed = response.ids[:-1]
            predictors += [prompt.start + prompt.length - 1, *range(len(ids), len(ids) + len(fed))]
            if fed:
                segments.append(Segment(len(ids), len(fed), prompt.start, prompt.length))
            ids += fed
            positions += range(prompt.length, prompt.length + len(fed))
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attend": attention(segments, device),
    }
    return Layout(inputs, torch.tensor(predictors, dtype=torch.long, device=device))


def padded_layout(subgroups: Sequence[Subgroup], device: torch.device) -> Layout:
    """One sequence a row. Padding goes on the right, where no real token of a causal model can see it."""
    pairs = [(subgroup.prompt_ids, response.ids) for subgroup in subgroups for response in subgroup.responses]
    ids = pad_sequence([torch.tensor(prompt + response[:-1]) for prompt, response in pairs], batch_first=True)
    predictors = [
        row * ids.shape[1] + len(prompt) - 1 + offset
        for row, (prompt, response) in enumerate(pairs)
        for offset in range(len(response))
    ]
    inputs = {"input_ids": ids.to(device), "attention_mask": torch.ones_like(ids, device=device)}
    return Layout(inputs, torch.tensor(predictors, device=device))


def live_tokens(subgroups: Sequence[Subgroup], live_responses: Sequence[bool]) -> Tensor:
    """Which tokens of the packed row belong to a live response, or to a prompt that has one."""
    remaining = iter(live_responses)
    flags: list[bool] = []
    for subgroup in subgroups:
        own = [next(remaining) for _ in subgroup.responses]
        flags += [any(own)] * len(subgroup.prompt_ids)
        for response, live in zip(subgroup.responses, own, strict=True):
            flags += [live] * (len(response.ids) - 1)
    return torch.tensor(flags)


def response_mask(responses: Sequence[Response], device: torch.device) -> Tensor:
    lengths = torch.tensor([len(response.ids) for response in responses])
    return (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)


def sampler_logprobs(responses: Sequence[Response], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(each.sampler_logprobs) for each in responses], batch_first=True).to(device)
