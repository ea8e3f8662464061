"""Two ways to lay a micro-batch out for the model: as a prefix tree in one row, or one sequence per row.

A response's last token predicts nothing, so neither layout feeds it. Supplied tokens are fed like any other, and
nothing predicts them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gspo_trainer.model.tree import Path, Span, prefix_tree
from gspo_trainer.model.trunk import Trunk
from gspo_trainer.model.vision import Vision
from gspo_trainer.pictures import vocabulary_ids
from gspo_trainer.types import Response, Subgroup


@dataclass(frozen=True)
class Layout:
    """A micro-batch as the model's forward takes it."""

    inputs: dict[str, Any]
    predictors: list[int]  # for each sampled token, the flattened input position whose output predicts it


def packed_layout(
    subgroups: Sequence[Subgroup],
    packed_inputs: Callable[[list[int], Sequence[Span]], dict[str, Any]],
    trunk: Trunk | None = None,
) -> Layout:
    """The tree of all the sequences, less what the trunk has computed. No padding."""
    pairs = [(subgroup.prompt, response) for subgroup in subgroups for response in subgroup.responses]
    stems: list[Path] = []
    for subgroup in subgroups:
        stems += [trunk.stem_of(subgroup.prompt) if trunk else ()] * len(subgroup.responses)
    start = len(trunk.tree.ids) if trunk else 0
    tree = prefix_tree([prompt.followed_by(response.ids[:-1]) for prompt, response in pairs], stems, start)
    predictors: list[int] = []
    for (prompt, response), path in zip(pairs, tree.paths, strict=True):
        from_end_of_prompt = islice(chain(*path), len(prompt.ids) - 1, None)
        predictors += [index - start for index in compress(from_end_of_prompt, response.sampled)]
    if not trunk:
        return Layout(packed_inputs(tree.ids, tree.spans), predictors)
    inputs = packed_inputs(trunk.tree.ids + tree.ids, tree.spans)
    return Layout(inputs | {"attend": trunk.in_front(inputs["attend"])}, predictors)


def padded_layout(subgroups: Sequence[Subgroup], device: torch.device, vision: Vision | None = None) -> Layout:
    """One sequence per row. Padding goes on the right, where no real token of a causal model can see it."""
    pairs = [(subgroup.prompt.ids, response) for subgroup in subgroups for response in subgroup.responses]
    rows = [prompt + response.ids[:-1] for prompt, response in pairs]
    ids = pad_sequence([torch.tensor(vocabulary_ids(row)) for row in rows], batch_first=True)
    predictors: list[int] = []
    for row, (prompt, response) in enumerate(pairs):
        end_of_prompt = row * ids.shape[1] + len(prompt) - 1
        predictors += compress(count(end_of_prompt), response.sampled)
    inputs = {"input_ids": ids.to(device), "attention_mask": torch.ones_like(ids, device=device)}
    return Layout(inputs | (vision.own_inputs(rows, inputs["input_ids"]) if vision else {}), predictors)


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
