"""Splits a step's groups into minibatches, each minibatch over the ranks, and each share into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch

from gspo_trainer.model.head import chunk_logits
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.sharding import local_part
from gspo_trainer.types import Group, MicroBatch, Response, Subgroup


class Minibatch(NamedTuple):
    micro_batches: list[MicroBatch]  # this rank's
    size: int  # responses on all ranks, with or without a pass: the denominator of the objective


class _Item(NamedTuple):
    group: int
    prompt_ids: list[int]
    response: Response
    advantage: float


def default_micro_batch_tokens(policy: Policy) -> int:
    """A CPU gains nothing from larger passes. A GPU needs them, or it waits for kernel launches."""
    if policy.device.type != "cuda":
        return 1536
    total = torch.cuda.get_device_properties(policy.device).total_memory
    return min(max(2048, total // 5 // _token_bytes(policy)), 16384)


def update_bytes(policy: Policy, pass_tokens: int) -> int:
    """What the updates may need beyond the weights and the optimizer's state, with half as much again to spare."""
    gradients = sum(local_part(weight).nbytes for weight in policy.trained_weights().values())
    head = policy.head.weight
    logits = 12 * min(chunk_logits(policy.device), pass_tokens * len(head))
    # The head or a layer is held several times over while it runs: gathered, rounded, and as a gradient.
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in policy.layers]
    running = 16 * max(head.numel(), *layers, 0)
    return (gradients + pass_tokens * _token_bytes(policy) + logits + running) * 3 // 2


def _token_bytes(policy: Policy) -> int:
    """A token's activations in a layer are about 40 values for each unit of the model's width."""
    return 40 * policy.compute_dtype.itemsize * policy.width * max(1, len(policy.layers))


def minibatch_ranges(groups: int, minibatches: int) -> list[range]:
    """Consecutive groups, in counts that differ by at most one, the larger first."""
    size, larger = divmod(groups, minibatches)
    starts = [index * size + min(index, larger) for index in range(minibatches + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


@dataclass(frozen=True)
class Batcher:
    minibatches: int
    micro_batch_tokens: int
    shared_prompt: bool
    skip_zero_advantage: bool
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False  # under FSDP every rank must run equally many passes

    def plan(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Minibatch]:
        """Every rank works out the same plan, and keeps its own part."""
        plan = []
        for members in minibatch_ranges(len(groups), self.minibatches):
            items = [
                _Item(index, groups[index].prompt.ids, response, advantage)
                for index in members
                for response, advantage in zip(groups[index].responses, advantages[index], strict=True)
            ]
            needed = [item for item in items if item.advantage != 0 or not self.skip_zero_advantage]
            by_rank = [self._micro_batches(share) for share in self._shares(needed)]
            own = by_rank[self.rank]
            if self.in_lockstep:
                own += [_filler() for _ in range(max(map(len, by_rank)) - len(own))]
            plan.append(Minibatch(own, len(items)))
        return plan

    def tokens_in(self, batch: MicroBatch) -> int:
        """As the budget counts them."""
        items = _items(batch)
        if self.shared_prompt:
            return sum(map(self._cost, items, [None, *items]))
        return len(items) * max(self._cost(item, None) for item in items)

    def split(self, batch: MicroBatch) -> list[MicroBatch]:
        """Into passes within the budget, each with its share of what has been computed for the batch."""
        parts = self._micro_batches(_items(batch))
        if len(parts) == 1:
            return [batch]
        responses = tokens = slice(0, 0)
        for part in parts:
            lengths = [len(response.ids) for response in part.responses]
            responses = slice(responses.stop, responses.stop + len(lengths))
            tokens = slice(tokens.stop, tokens.stop + sum(lengths))
            if batch.old_logprobs is not None:
                part.old_logprobs = batch.old_logprobs[responses, : max(lengths)]
            if batch.reference_logprobs is not None:
                part.reference_logprobs = batch.reference_logprobs[responses, : max(lengths)]
            part.old_choices = [choices[tokens] for choices in batch.old_choices]
        return parts

    def _shares(self, items: list[_Item]) -> list[list[_Item]]:
        """Consecutive runs of about equal tokens, so that at most one group is split between two ranks."""
        costs = [self._cost(item, before) for before, item in zip([None, *items], items, strict=False)]
        shares: list[list[_Item]] = [[] for _ in range(self.ranks)]
        total = sum(costs)
        for item, cost, end in zip(items, costs, accumulate(costs), strict=True):
            shares[int((end - cost / 2) / total * self.ranks)].append(item)
        return shares

    def _cost(self, item: _Item, before: _Item | None) -> int:
        prompt_is_there = self.shared_prompt and before is not None and before.group == item.group
        return len(item.response.ids) + (0 if prompt_is_there else len(item.prompt_ids))

    def _micro_batches(self, items: list[_Item]) -> list[MicroBatch]:
        """Fill each up to the budget. A sequence that exceeds the budget by itself gets a pass of its own."""
        runs: list[list[_Item]] = []
        tokens = 0
        for item in items:
            if runs and self.shared_prompt:
                tokens += self._cost(item, runs[-1][-1])
            elif runs:  # every row is padded to the longest
                tokens = max(tokens // len(runs[-1]), self._cost(item, None)) * (len(runs[-1]) + 1)
            if not runs or tokens > self.micro_batch_tokens:
                runs.append([])
                tokens = self._cost(item, None)
            runs[-1].append(item)
        return [_micro_batch(run) for run in runs]


def _micro_batch(items: list[_Item]) -> MicroBatch:
    by_group = [list(members) for _, members in groupby(items, key=lambda item: item.group)]
    subgroups = [Subgroup(members[0].prompt_ids, [item.response for item in members]) for members in by_group]
    return MicroBatch(subgroups, [item.advantage for item in items])


def _items(batch: MicroBatch) -> list[_Item]:
    advantages = iter(batch.advantages)
    return [
        _Item(index, subgroup.prompt_ids, response, next(advantages))
        for index, subgroup in enumerate(batch.subgroups)
        for response in subgroup.responses
    ]


def _filler() -> MicroBatch:
    return MicroBatch([Subgroup([0], [Response([0, 0], [0.0, 0.0], False)])], [0.0], filler=True)
