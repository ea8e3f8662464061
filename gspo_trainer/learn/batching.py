"""Splits a step's groups into minibatches, each minibatch over the ranks, and each share into micro-batches."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from gspo_trainer.baselines import response_weights
from gspo_trainer.learn.balance import Balancer, Plan, added_tokens
from gspo_trainer.model.tree import Path, Subtree, first_tokens, path_length, prefix_tree, shared_tokens
from gspo_trainer.types import Group, MicroBatch, ModelInput, Response, Subgroup, episodes_in

LEAST_REPEATED_SHARE = 1 / 8  # of the passes' tokens. With fewer, the smaller passes on a trunk would gain nothing
FILLER = MicroBatch(
    [Subgroup(ModelInput([0]), [Response.all_sampled([0, 0], [0.0, 0.0])])], [0.0], [1.0], [1.0], filler=True
)


@dataclass(frozen=True)
class Minibatch:
    """This rank's part of the responses of one optimizer step."""

    micro_batches: list[MicroBatch]
    size: int  # episodes on all ranks, with or without a pass: the denominator of the objective
    tokens: int  # that those episodes sampled


class _Item(NamedTuple):
    prompt: ModelInput
    response: Response
    advantage: float
    share: float
    weight: float
    path: Path = ()  # in the prefix tree of the items that are planned together

    @property
    def sequence(self) -> ModelInput:
        return self.prompt.followed_by(self.response.ids)


def minibatch_ranges(groups: int, minibatches: int) -> list[range]:
    """The groups of each minibatch: consecutive, in counts that differ by at most one, the larger first."""
    size, larger = divmod(groups, minibatches)
    starts = [index * size + min(index, larger) for index in range(minibatches + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]


@dataclass(frozen=True)
class Batcher:
    """Plans which responses each rank trains on, and in which passes."""

    minibatches: int
    micro_batch_tokens: int
    shared_prompt: bool
    skip_zero_advantage: bool
    ranks: int = 1
    in_lockstep: bool = False  # under FSDP every rank must run equally many passes
    weighting: str = "response"
    max_new_tokens: int = 1
    attention_span: float = math.inf
    trunks: bool = True  # whether passes may share one. In lockstep they cannot: it is a pass of another kind

    def plan(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[list[Minibatch]]:
        """For each of the step's minibatches, each rank's part."""
        plan = []
        for members in minibatch_ranges(len(groups), self.minibatches):
            lengths = [episode.sampled_count for episode in episodes_in(groups[index] for index in members)]
            weights = iter(response_weights(self.weighting, lengths, self.max_new_tokens))
            items = []
            for index in members:
                items += _group_items(groups[index], advantages[index], weights)
            plan.append([Minibatch(passes, len(lengths), sum(lengths)) for passes in self._passes_by_rank(items)])
        return plan

    def tokens_in(self, batch: MicroBatch) -> int:
        """The size of a pass with no trunk, as the budget counts it."""
        items = self._with_paths(_items(batch))
        costs = list(map(_cost, items, [None, *items]))
        return sum(costs) if self.shared_prompt else len(costs) * max(costs)

    def split(self, batch: MicroBatch) -> list[MicroBatch]:
        """The batch in passes that keep to the budget, each with its share of what has been computed for the batch."""
        if batch.trunk and self.trunks:
            return [batch]
        items = self._with_paths(_items(batch))
        runs = self._runs(items, range(len(items)), self.micro_batch_tokens)
        if len(runs) == 1:
            return [replace(batch, trunk=())]
        parts = []
        for run in runs:
            longest = max(items[row].response.sampled_count for row in run)
            per_token = {name: tensor[run[0] : run[-1] + 1, :longest] for name, tensor in batch.per_token.items()}
            parts.append(_micro_batch(items, run).holding(**per_token))
        return parts

    def _passes_by_rank(self, items: list[_Item]) -> list[list[MicroBatch]]:
        if self.skip_zero_advantage:
            items = [item for item in items if item.advantage != 0 or item.response.teacher]
        if self.shared_prompt:  # then any run of items is a few whole branches of the tree
            items = sorted(items, key=lambda item: item.sequence.ids)
        items = self._with_paths(items)
        if self.ranks == 1 or not items:
            return [self._passes(items, range(len(items))) for _ in range(self.ranks)]

        # Balancing splits branches, and so repeats their openings. With long ones the consecutive runs may win.
        balancer = Balancer([item.path for item in items], self.ranks, self.attention_span)
        candidates = [self._consecutive_assignments(items), balancer.assignments()]
        if not self.in_lockstep:
            assignments = min(candidates, key=lambda each: max(map(balancer.cost, each)))
            return [self._passes(items, indices) for indices in assignments]
        plans = [self._in_rounds(items, assignments) for assignments in candidates]
        if self.shared_prompt:  # otherwise padding decides what fits a pass
            plans += balancer.plans_in_rounds(self.micro_batch_tokens)
        plan = min(plans, key=balancer.time_in_lockstep)
        return [[_micro_batch(items, run) if run else FILLER for run in runs] for runs in plan]

    def _with_paths(self, items: list[_Item]) -> list[_Item]:
        sequences = [item.sequence for item in items]
        if self.shared_prompt:
            paths = prefix_tree(sequences).paths
        else:
            bounds = accumulate((len(sequence.ids) for sequence in sequences), initial=0)
            paths = [(range(start, stop),) for start, stop in pairwise(bounds)]
        return [item._replace(path=path) for item, path in zip(items, paths, strict=True)]

    def _consecutive_assignments(self, items: list[_Item]) -> list[list[int]]:
        """A run for each rank, with the largest as small as can be."""
        indices = range(len(items))
        sizes = range(len(items) * max(path_length(item.path) for item in items) + 1)
        size = bisect_left(sizes, True, key=lambda size: len(self._runs(items, indices, size)) <= self.ranks)
        runs = self._runs(items, indices, size)
        return runs + [[]] * (self.ranks - len(runs))

    def _in_rounds(self, items: list[_Item], assignments: list[list[int]]) -> Plan:
        plan = [self._runs(items, indices, self.micro_batch_tokens) for indices in assignments]
        most_passes = max(map(len, plan))
        return [runs + [[]] * (most_passes - len(runs)) for runs in plan]

    def _passes(self, items: list[_Item], indices: Sequence[int]) -> list[MicroBatch]:
        """One rank's passes, on trunks if they would otherwise repeat much."""
        runs = self._runs(items, indices, self.micro_batch_tokens)
        repeated = sum(_opening(items[run[0]], items[before[-1]]) for before, run in pairwise(runs))
        own = [items[index] for index in indices]
        if (
            self.trunks
            and not self.in_lockstep
            and repeated > LEAST_REPEATED_SHARE * sum(map(_cost, own, [None, *own]))
        ):
            return _passes_on_trunks(own, self.micro_batch_tokens // 2)
        return [_micro_batch(items, run) for run in runs]

    def _runs(self, items: list[_Item], indices: Sequence[int], budget: int) -> list[list[int]]:
        """Fill each pass up to the budget. A sequence that exceeds the budget by itself gets a pass of its own."""
        runs: list[list[int]] = []
        tokens = 0
        for index in indices:
            alone = _cost(items[index], None)
            if runs and self.shared_prompt:
                tokens += _cost(items[index], items[runs[-1][-1]])
            elif runs:  # every row is padded to the longest
                tokens = max(tokens // len(runs[-1]), alone) * (len(runs[-1]) + 1)
            if not runs or tokens > budget:
                runs.append([])
                tokens = alone
            runs[-1].append(index)
        return runs


def _runs_on_trunks(items: list[_Item], room: int) -> tuple[list[list[int]], list[int]]:
    """Passes of `room` tokens beside their openings, and how many tokens each one's first item takes from a trunk."""
    runs: list[list[int]] = []
    openings: list[int] = []
    tokens = 0
    for index, item in enumerate(items):
        tokens += _cost(item, items[index - 1])
        if not runs or tokens > room:
            runs.append([])
            openings.append(_opening(item, items[index - 1]) if index else 0)
            if path_length(item.path) - openings[-1] > room and index + 1 < len(items):  # it starts a long branch
                openings[-1] = max(openings[-1], _opening(item, items[index + 1]))
            tokens = added_tokens(path_length(item.path), openings[-1])
        runs[-1].append(index)
    return runs, openings


def _passes_on_trunks(items: list[_Item], room: int) -> list[MicroBatch]:
    """Consecutive passes share a trunk. That has `room` tokens too, or what its longest opening needs."""
    runs, openings = _runs_on_trunks(items, room)
    sharers: list[list[tuple[list[int], int]]] = []  # for each trunk, its runs with their openings
    trunk, longest = Subtree(), 0
    for run, opening in zip(runs, openings, strict=True):
        path = items[run[0]].path
        held = min(trunk.shared_with(path), opening)
        is_full = trunk.size + opening - held > max(room, max(longest, opening) + room // 2)
        if is_full and opening - held <= room < held:  # to repeat the rest costs less than a new trunk would
            opening = held
        elif is_full or not sharers:
            sharers.append([])
            trunk, longest = Subtree(), 0
        trunk.add(first_tokens(path, opening))
        longest = max(longest, opening)
        sharers[-1].append((run, opening))

    passes = []
    for members in sharers:
        prompts = dict.fromkeys(items[run[0]].prompt.first(opening) for run, opening in members if opening)
        fits_one_pass = len(members) == 1 and members[0][1] <= room
        passes += [
            replace(_micro_batch(items, run), trunk=() if fits_one_pass else tuple(prompts)) for run, _ in members
        ]
    return passes


def _cost(item: _Item, before: _Item | None) -> int:
    return added_tokens(path_length(item.path), shared_tokens(before.path, item.path) if before else 0)


def _opening(item: _Item, neighbour: _Item) -> int:
    """How many tokens that they share a trunk could hold for the item."""
    return min(shared_tokens(neighbour.path, item.path), len(item.prompt.ids) - 1)


def _group_items(group: Group, advantages: Sequence[float], weights: Iterator[float]) -> list[_Item]:
    """An item for each segment."""
    items = []
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        weight = next(weights)
        for segment in episode.segments:
            share = segment.response.sampled_count / episode.sampled_count
            items.append(_Item(segment.prompt, segment.response, advantage, share, share * weight))
    return items


def _micro_batch(all_items: list[_Item], indices: Sequence[int]) -> MicroBatch:
    items = [all_items[index] for index in indices]
    by_prompt = groupby(items, key=lambda item: item.prompt)
    subgroups = [Subgroup(prompt, [item.response for item in members]) for prompt, members in by_prompt]
    advantages = [item.advantage for item in items]
    return MicroBatch(subgroups, advantages, [item.share for item in items], [item.weight for item in items])


def _items(batch: MicroBatch) -> list[_Item]:
    """The inverse of `_micro_batch`."""
    pairs = [(subgroup.prompt, response) for subgroup in batch.subgroups for response in subgroup.responses]
    values = zip(batch.advantages, batch.shares, batch.weights, strict=True)
    return [_Item(*pair, *own) for pair, own in zip(pairs, values, strict=True)]
