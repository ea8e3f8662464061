"""Splits a step's groups into minibatches, each minibatch over the ranks, and each share into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from torch import Tensor

from gspo_trainer.baselines import response_weights
from gspo_trainer.types import Group, MicroBatch, Response, Subgroup, episodes_in

FILLER = MicroBatch([Subgroup([0], [Response.all_sampled([0, 0], [0.0, 0.0])])], [0.0], [1.0], [1.0], filler=True)


@dataclass(frozen=True)
class Minibatch:
    """This rank's part of the responses of one optimizer step."""

    micro_batches: list[MicroBatch]
    size: int  # episodes on all ranks, with or without a pass: the denominator of the objective


class _Item(NamedTuple):
    group: tuple[int, int]  # equal for the items that may share their prompt
    prompt_ids: list[int]
    response: Response
    advantage: float
    share: float
    weight: float


def minibatch_ranges(groups: int, minibatches: int) -> list[range]:
    """The groups of each minibatch: consecutive, in counts that differ by at most one, the larger first."""
    size, larger = divmod(groups, minibatches)
    starts = [index * size + min(index, larger) for index in range(minibatches + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


@dataclass(frozen=True)
class Batcher:
    """Plans which responses this rank trains on, and in which passes."""

    minibatches: int
    micro_batch_tokens: int
    shared_prompt: bool
    skip_zero_advantage: bool
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False  # under FSDP every rank must run equally many passes
    weighting: str = "response"
    max_new_tokens: int = 1

    def plan(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Minibatch]:
        """The step's minibatches. Every rank works out the same plan, and keeps its own part."""
        plan = []
        for members in minibatch_ranges(len(groups), self.minibatches):
            lengths = [episode.sampled_count for episode in episodes_in(groups[index] for index in members)]
            weights = iter(response_weights(self.weighting, lengths, self.max_new_tokens))
            items = []
            for index in members:
                items += _group_items(index, groups[index], advantages[index], weights)
            plan.append(Minibatch(self._own_passes(items), size=len(lengths)))
        return plan

    def tokens_in(self, batch: MicroBatch) -> int:
        """The size of a pass, as the budget counts it."""
        items = _items(batch)
        if self.shared_prompt:
            return sum(self._costs(items))
        return len(items) * max(self._costs(items))

    def split(self, batch: MicroBatch) -> list[MicroBatch]:
        """The batch in passes that keep to the budget, each with its share of what has been computed for the batch."""
        parts = self._micro_batches(_items(batch))
        if len(parts) == 1:
            return [batch]
        first_rows = accumulate((len(part.responses) for part in parts), initial=0)
        return [_with_share_of(batch, part, first_row) for part, first_row in zip(parts, first_rows, strict=False)]

    def _own_passes(self, items: list[_Item]) -> list[MicroBatch]:
        if self.skip_zero_advantage:
            items = [item for item in items if item.advantage != 0]
        by_rank = [self._micro_batches(share) for share in self._shares(items)]
        own = by_rank[self.rank]
        if not self.in_lockstep:
            return own
        most_passes = max(map(len, by_rank))
        return own + [FILLER] * (most_passes - len(own))

    def _shares(self, items: list[_Item]) -> list[list[_Item]]:
        """Consecutive runs of about equal tokens, so that at most one group is split between two ranks."""
        costs = self._costs(items)
        all_tokens = sum(costs)
        shares: list[list[_Item]] = [[] for _ in range(self.ranks)]
        for item, cost, end in zip(items, costs, accumulate(costs), strict=True):
            middle = end - cost / 2
            shares[int(middle / all_tokens * self.ranks)].append(item)
        return shares

    def _costs(self, items: list[_Item]) -> list[int]:
        return list(map(self._cost, items, [None, *items]))

    def _cost(self, item: _Item, before: _Item | None) -> int:
        prompt_is_there = self.shared_prompt and before is not None and before.group == item.group
        if prompt_is_there:
            return len(item.response.ids)
        return len(item.prompt_ids) + len(item.response.ids)

    def _micro_batches(self, items: list[_Item]) -> list[MicroBatch]:
        """Fill each up to the budget. A sequence that exceeds the budget by itself gets a pass of its own."""
        runs: list[list[_Item]] = []
        tokens = 0
        for item in items:
            if runs:
                tokens = self._tokens_with(item, runs[-1], tokens)
            if not runs or tokens > self.micro_batch_tokens:
                runs.append([])
                tokens = self._cost(item, None)
            runs[-1].append(item)
        return [_micro_batch(run) for run in runs]

    def _tokens_with(self, item: _Item, run: list[_Item], tokens: int) -> int:
        """The size of a run of `tokens` once the item has joined it."""
        if self.shared_prompt:
            return tokens + self._cost(item, run[-1])
        longest = max(tokens // len(run), self._cost(item, None))  # every row is padded to it
        return longest * (len(run) + 1)


def _group_items(index: int, group: Group, advantages: Sequence[float], weights: Iterator[float]) -> list[_Item]:
    """An item for each segment, with those that have the same prompt side by side."""
    items = []
    prompts: dict[tuple[int, ...], int] = {}
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        weight = next(weights)
        for segment in episode.segments:
            prompt = prompts.setdefault(tuple(segment.prompt_ids), len(prompts))
            share = segment.response.sampled_count / episode.sampled_count
            items.append(_Item((index, prompt), segment.prompt_ids, segment.response, advantage, share, share * weight))
    return sorted(items, key=lambda item: item.group)


def _micro_batch(items: list[_Item]) -> MicroBatch:
    subgroups = []
    for _, grouped in groupby(items, key=lambda item: item.group):
        members = list(grouped)
        subgroups.append(Subgroup(members[0].prompt_ids, [item.response for item in members]))
    advantages = [item.advantage for item in items]
    return MicroBatch(subgroups, advantages, [item.share for item in items], [item.weight for item in items])


def _items(batch: MicroBatch) -> list[_Item]:
    """The inverse of `_micro_batch`."""
    items: list[_Item] = []
    for index, subgroup in enumerate(batch.subgroups):
        for response in subgroup.responses:
            row = len(items)
            figures = batch.advantages[row], batch.shares[row], batch.weights[row]
            items.append(_Item((index, 0), subgroup.prompt_ids, response, *figures))
    return items


def _with_share_of(batch: MicroBatch, part: MicroBatch, first_row: int) -> MicroBatch:
    lengths = [response.sampled_count for response in part.responses]
    first_token = sum(response.sampled_count for response in batch.responses[:first_row])

    def own_rows(logprobs: Tensor | None) -> Tensor | None:
        if logprobs is None:
            return None
        return logprobs[first_row : first_row + len(lengths), : max(lengths)]

    return replace(
        part,
        old_logprobs=own_rows(batch.old_logprobs),
        reference_logprobs=own_rows(batch.reference_logprobs),
        old_choices=[choices[first_token : first_token + sum(lengths)] for choices in batch.old_choices],
    )
