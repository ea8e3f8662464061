"""Sends each rank its part of a minibatch, and nothing else, as one vector of 32-bit words."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.runtime.team import Team
from gspo_trainer.types import MicroBatch, Response, Subgroup


def deal(parts: Sequence[Minibatch], team: Team) -> Minibatch:
    """This rank's part. The first rank passes every rank's, and the others pass none."""
    if team.count == 1:
        return parts[0]
    return unpacked(team.scatter([packed(part) for part in parts]))


def packed(part: Minibatch) -> Tensor:
    """A series of arrays, each after its length in words."""
    words = []
    for array in _arrays(part):
        words += [np.array([array.nbytes // 4], np.int32), array.view(np.int32)]
    return torch.from_numpy(np.concatenate(words))


def _arrays(part: Minibatch) -> Iterator[np.ndarray]:
    yield np.array([part.size, part.tokens, len(part.micro_batches)], np.int64)
    for batch in part.micro_batches:
        yield np.array([batch.filler, *(len(subgroup.responses) for subgroup in batch.subgroups)], np.int32)
        for figures in (batch.advantages, batch.shares, batch.weights):
            yield np.array(figures, np.float64)
        for subgroup in batch.subgroups:
            yield np.array(subgroup.prompt_ids, np.int32)
            for response in subgroup.responses:
                yield np.array(response.ids, np.int32)
                yield np.array(response.sampled, np.int32)
                yield np.array(response.sampler_logprobs, np.float32)


def unpacked(vector: Tensor) -> Minibatch:
    """The inverse of `packed`, for all that training reads."""
    reader = _Reader(vector.numpy())
    size, tokens, passes = reader.next(np.int64)
    return Minibatch([_micro_batch(reader) for _ in range(passes)], size, tokens)


class _Reader:
    def __init__(self, words: np.ndarray) -> None:
        self._words = words

    def next(self, dtype: type) -> list:
        end = 1 + int(self._words[0])
        array, self._words = self._words[1:end], self._words[end:]
        return array.copy().view(dtype).tolist()


def _micro_batch(reader: _Reader) -> MicroBatch:
    is_filler, *response_counts = reader.next(np.int32)
    advantages, shares, weights = (reader.next(np.float64) for _ in range(3))
    subgroups = []
    for count in response_counts:
        prompt_ids = reader.next(np.int32)
        subgroups.append(Subgroup(prompt_ids, [_response(reader) for _ in range(count)]))
    return MicroBatch(subgroups, advantages, shares, weights, bool(is_filler))


def _response(reader: _Reader) -> Response:
    ids = reader.next(np.int32)
    sampled = list(map(bool, reader.next(np.int32)))
    return Response(ids, sampled, reader.next(np.float32), finish_reason="stop", weights_step=0)
