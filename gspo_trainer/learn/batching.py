"""Splits a step's groups into minibatches, each minibatch over the ranks, and each share into micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from gspo_trainer.baselines import response_weights
from gspo_trainer.learn.balance import Balancer, Plan, WorkItem
from gspo_trainer.model.packing import shared_opening
from gspo_trainer.types import Group, MicroBatch, ModelInput, Response, Subgroup, episodes_in

SHARED_TOKENS_PER_TOKEN = 8  # a shared opening is computed once, but attention copies its keys for each response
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
    group: tuple[int, int]  # equal for the items that may share their prompt
    prompt: ModelInput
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

    def plan(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[list[Minibatch]]:
        """For each of the step's minibatches, each rank's part."""
        plan = []
        for members in minibatch_ranges(len(groups), self.minibatches):
            lengths = [episode.sampled_count for episode in episodes_in(groups[index] for index in members)]
            weights = iter(response_weights(self.weighting, lengths, self.max_new_tokens))
            items = []
            for index in members:
                items += _group_items(index, groups[index], advantages[index], weights)
            plan.append([Minibatch(passes, len(lengths), sum(lengths)) for passes in self._passes_by_rank(items)])
        return plan

    def tokens_in(self, batch: MicroBatch) -> int:
        """The size of a pass, as the budget counts it."""
        items = _items(batch)
        costs = list(map(self._cost, items, [None, *items]))
        return sum(costs) if self.shared_prompt else len(costs) * max(costs)

    def split(self, batch: MicroBatch) -> list[MicroBatch]:
        """The batch in passes that keep to the budget, each with its share of what has been computed for the batch."""
        items = _items(batch)
        runs = self._runs(items, range(len(items)))
        if len(runs) == 1:
            return [batch]
        parts = []
        for run in runs:
            longest = max(items[row].response.sampled_count for row in run)
            per_token = {name: tensor[run[0] : run[-1] + 1, :longest] for name, tensor in batch.per_token.items()}
            parts.append(_micro_batch(items, run).holding(**per_token))
        return parts

    def _passes_by_rank(self, items: list[_Item]) -> list[list[MicroBatch]]:
        if self.skip_zero_advantage:
            items = [item for item in items if item.advantage != 0]
        plan = self._in_passes(items, self._consecutive_assignments(items))
        if self.ranks > 1 and items:
            work = [
                WorkItem(item.group if self.shared_prompt else index, len(item.prompt.ids), len(item.response.ids))
                for index, item in enumerate(items)
            ]
            balancer = Balancer(work, self.ranks, self.attention_span)
            # Balancing splits groups, and so repeats their prompts. With long prompts the consecutive plan may win.
            plans = [plan, *self._balanced_plans(items, balancer)]
            plan = min(plans, key=lambda each: balancer.time(each, self.in_lockstep))
        return [[_micro_batch(items, run) if run else FILLER for run in runs] for runs in plan]

    def _balanced_plans(self, items: list[_Item], balancer: Balancer) -> list[Plan]:
        plans = [self._in_passes(items, balancer.assignments())]
        if self.in_lockstep and self.shared_prompt:  # otherwise padding decides what fits a pass
            plans += balancer.plans_in_rounds(self.micro_batch_tokens)
        return plans

    def _in_passes(self, items: list[_Item], assignments: list[list[int]]) -> Plan:
        plan = [self._runs(items, indices) for indices in assignments]
        if not self.in_lockstep:
            return plan
        most_passes = max(map(len, plan))
        return [runs + [[]] * (most_passes - len(runs)) for runs in plan]

    def _consecutive_assignments(self, items: list[_Item]) -> list[list[int]]:
        """Runs of about equal tokens, so that at most one group is split between two ranks."""
        costs = []
        for item, before in zip(items, [None, *items], strict=False):
            # Each group counts its whole prompt, since an opening that they share is computed again on each rank.
            costs.append(self._cost(item, before if before and before.group == item.group else None))
        all_tokens = sum(costs)
        assignments: list[list[int]] = [[] for _ in range(self.ranks)]
        for index, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
            middle = end - cost / 2
            assignments[int(middle / all_tokens * self.ranks)].append(index)
        return assignments

    def _cost(self, item: _Item, before: _Item | None) -> int:
        if not self.shared_prompt or before is None:
            return len(item.prompt.ids) + len(item.response.ids)
        if before.group == item.group:
            return len(item.response.ids)
        shared = shared_opening(before.prompt, item.prompt)
        return len(item.prompt.ids) - shared + shared // SHARED_TOKENS_PER_TOKEN + len(item.response.ids)

    def _runs(self, items: list[_Item], indices: Sequence[int]) -> list[list[int]]:
        """Fill each pass up to the budget. A sequence that exceeds the budget by itself gets a pass of its own."""
        runs: list[list[int]] = []
        tokens = 0
        for index in indices:
            alone = self._cost(items[index], None)
            if runs and self.shared_prompt:
                tokens += self._cost(items[index], items[runs[-1][-1]])
            elif runs:  # every row is padded to the longest
                tokens = max(tokens // len(runs[-1]), alone) * (len(runs[-1]) + 1)
            if not runs or tokens > self.micro_batch_tokens:
                runs.append([])
                tokens = alone
            runs[-1].append(index)
        return runs


def _group_items(index: int, group: Group, advantages: Sequence[float], weights: Iterator[float]) -> list[_Item]:
    """An item for each segment, with those that have the same prompt side by side."""
    items = []
    prompts: dict[ModelInput, int] = {}
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        weight = next(weights)
        for segment in episode.segments:
            prompt = prompts.setdefault(segment.prompt, len(prompts))
            share = segment.response.sampled_count / episode.sampled_count
            items.append(_Item((index, prompt), segment.prompt, segment.response, advantage, share, share * weight))
    return sorted(items, key=lambda item: item.group)


def _micro_batch(all_items: list[_Item], indices: Sequence[int]) -> MicroBatch:
    items = [all_items[index] for index in indices]
    subgroups = []
    for _, grouped in groupby(items, key=lambda item: item.group):
        members = list(grouped)
        subgroups.append(Subgroup(members[0].prompt, [item.response for item in members]))
    advantages = [item.advantage for item in items]
    return MicroBatch(subgroups, advantages, [item.share for item in items], [item.weight for item in items])


def _items(batch: MicroBatch) -> list[_Item]:
    """The inverse of `_micro_batch`."""
    items: list[_Item] = []
    for index, subgroup in enumerate(batch.subgroups):
        for response in subgroup.responses:
            row = len(items)
            values = batch.advantages[row], batch.shares[row], batch.weights[row]
            items.append(_Item((index, 0), subgroup.prompt, response, *values))
    return items
