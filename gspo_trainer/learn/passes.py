"""Runs a minibatch's passes on this rank, in smaller ones if memory runs out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gspo_trainer.distributed.communicator import Team
from gspo_trainer.distributed.data_parallel import Holders
from gspo_trainer.learn.batching import Batcher, Minibatch
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone
from gspo_trainer.types import Group, MicroBatch, Response, Subgroup

T = TypeVar("T")


@dataclass
class PassRunner:
    """Owns the pass size, which it halves for the rest of the run whenever a pass does not fit."""

    batcher: Batcher
    ranks: Holders
    release_kept_memory: Callable[[], bool]  # the engine's
    stop_holding_weights: Callable[[], bool]  # the policy's rounded copies
    give_way: Callable[[], None] = lambda: None  # to a sampler that shares the device

    def planned(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Minibatch]:
        """This rank's part of each minibatch. All ranks call this together, and only the first one's groups count."""
        plan: list[list[Minibatch]] = [[]] * self.batcher.minibatches
        if self.ranks.is_main:
            plan = self.batcher.plan(groups, advantages)
        return [deal(parts, self.ranks) for parts in plan]

    def planned_as_one(self, groups: Sequence[Group]) -> Minibatch:
        """This rank's part of passes over every response of the groups, for a measurement."""
        batcher = replace(self.batcher, minibatches=1, skip_zero_advantage=False)
        advantages = [[0.0] * len(group.episodes) for group in groups]
        return replace(self, batcher=batcher).planned(groups, advantages)[0]

    def run(
        self, minibatch: Minibatch, run_pass: Callable[[MicroBatch], T], start_over: Callable[[], None] = lambda: None
    ) -> list[T]:
        """The result of each pass. All ranks call this together, and all raise `OutOfMemory` if one cannot go on.

        `start_over` undoes what the passes before a failed one did.
        """
        if self.ranks.sharded:  # the ranks share each pass, so one that fails cannot go back
            return [self._in_turn(run_pass, batch) for batch in minibatch.micro_batches]
        while True:
            results, failed = self._attempt(minibatch, run_pass)
            if failed is None:
                break
            start_over()
            gc.collect()  # the failed pass's activations
            if not self._make_room(failed):
                break
        self._stop_if_any_rank_failed(failed)
        return results

    def _in_turn(self, run_pass: Callable[[MicroBatch], T], batch: MicroBatch) -> T:
        self.give_way()
        return run_pass(batch)

    def _attempt(self, minibatch: Minibatch, run_pass: Callable[[MicroBatch], T]) -> tuple[list[T], MicroBatch | None]:
        """Every result, or else the pass that ran out of memory."""
        results = []
        for planned in minibatch.micro_batches:
            for batch in self.batcher.split(planned):
                try:
                    with on_this_rank_alone():
                        results.append(self._in_turn(run_pass, batch))
                except OutOfMemory:
                    return [], batch
        return results, None

    def _make_room(self, failed: MicroBatch) -> bool:
        """Returns whether another attempt could go better."""
        released = self.release_kept_memory()
        if released:
            self.ranks.tell("The updates need the sampler's memory, so each rollout now records its CUDA graphs anew.")
        if len(failed.responses) == 1:
            return released or self._round_for_each_product()
        tokens = self.batcher.tokens_in(failed)
        half = tokens // 2
        self.batcher = replace(self.batcher, micro_batch_tokens=half)
        self.ranks.tell(
            f"Out of memory in a training pass of {tokens:,} tokens. Going on with passes of {half:,}, which give "
            f"the same gradient. To start with those, set optim.micro_batch_tokens={half}."
        )
        return True

    def _round_for_each_product(self) -> bool:
        held_any = self.stop_holding_weights()
        if held_any:
            self.ranks.tell("The updates have no room for a half-precision copy of the weights, so they do without.")
        return held_any

    def _stop_if_any_rank_failed(self, failed: MicroBatch | None) -> None:
        own_tokens = self.batcher.tokens_in(failed) if failed else 0
        if tokens := max(self.ranks.gather(own_tokens)):
            raise OutOfMemory(
                f"Out of memory while updating, on a single prompt and response of {tokens:,} tokens, so a smaller "
                "pass cannot help. Set model.activation_checkpointing=true, lower rollout.max_new_tokens or "
                "data.max_prompt_tokens, set lora.rank=16, or use distributed.strategy=fsdp on several GPUs."
            )


# MERGED: Sends each rank its part of a minibatch, and nothing else, as one vector of 32-bit words.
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
