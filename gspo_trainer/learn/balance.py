"""Spreads a minibatch's sequences over the ranks by what they cost, so that the ranks finish together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gspo_trainer.model.experts import fused_experts
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.tree import Path, Subtree, path_length

ROUNDS_TO_TRY = 3  # beyond the fewest that could hold the tokens
ROUND_COST = 256  # in tokens: FSDP gathers the whole model for each round, however small
SHARED_TOKENS_PER_TOKEN = 128  # a shared token is computed once, but attention copies its keys for each sequence
Plan = list[list[list[int]]]  # for each rank, for each of its passes, the indices of the items


def added_tokens(length: int, shared: int) -> int:
    """What a sequence adds to the size of a pass that has its first `shared` tokens."""
    return length - shared + shared // SHARED_TOKENS_PER_TOKEN


def attention_span(policy: Policy) -> float:
    """The number of keys at which a token's attention costs as much as its weights do."""
    config = policy.model.config.get_text_config()
    weights = float(sum(weight.numel() for weight in policy.compute_weights()) + policy.head.weight.numel())
    for experts in fused_experts(policy):
        unused_share = 1 - getattr(config, "num_experts_per_tok", 1) / len(experts.down_proj)
        weights -= unused_share * sum(weight.numel() for weight in experts.parameters())
    query_width = getattr(config, "num_attention_heads", 0) * (getattr(config, "head_dim", None) or 0) or policy.width
    return weights / (2 * max(len(policy.layers), 1) * query_width)


@dataclass
class _Load:
    """What one rank has been given."""

    items: list[int] = field(default_factory=list)
    tree: Subtree = field(default_factory=Subtree)
    tokens: int = 0
    cost: float = 0.0


@dataclass(frozen=True)
class Balancer:
    """Costs are in tokens without attention. In lockstep, the ranks' nth passes are a round that the slowest ends."""

    items: Sequence[Path]  # the sequences, in the minibatch's prefix tree
    ranks: int
    span: float

    def cost(self, indices: Sequence[int]) -> float:
        """Of one pass."""
        load = _Load()
        for index in indices:
            self._add(index, load)
        return load.cost

    def time_in_lockstep(self, plan: Plan) -> float:
        """Until the last round has finished. All ranks must have equally many passes."""
        costs = [list(map(self.cost, passes)) for passes in plan]
        return sum(max(round_) + ROUND_COST for round_ in zip(*costs, strict=True))

    def assignments(self) -> list[list[int]]:
        """For ranks that meet only at the end: the costliest item first, each to the rank that it leaves least busy."""
        loads, _ = self._round(self._costliest_first(), math.inf, math.inf)
        return [sorted(load.items) for load in loads]

    def plans_in_rounds(self, budget: int) -> list[Plan]:
        """For ranks in lockstep: a few plans to choose from, with different numbers of rounds."""
        tokens = sum(min(len(path[-1]), budget) for path in self.items)
        fewest = max(math.ceil(tokens / (budget * self.ranks)), 1)
        return [self._in_rounds(fewest + more, budget) for more in range(ROUNDS_TO_TRY)]

    def _in_rounds(self, count: int, budget: int) -> Plan:
        """A round lasts as long as its costliest item, or its share of what is left. Smaller items fill it up."""
        plan: Plan = [[] for _ in range(self.ranks)]
        left = self._costliest_first()
        while left:
            rounds_left = count - len(plan[0])
            length = math.inf
            if rounds_left > 1:
                even_share = sum(self.cost([index]) for index in left) / (rounds_left * self.ranks)
                length = max(self.cost(left[:1]), even_share)
            # What one rank must hold for its longest item, the others can hold too.
            longest = self._lengths[left[0]]
            loads, left = self._round(left, length, max(budget, longest))
            for passes, load in zip(plan, loads, strict=True):
                passes.append(sorted(load.items))
        return plan

    def _round(self, indices: Sequence[int], length: float, budget: float) -> tuple[list[_Load], list[int]]:
        """A load for each rank, and the items that found no room."""
        loads = [_Load() for _ in range(self.ranks)]
        left = []
        for index in indices:
            best, lowest = None, math.inf
            for load in loads:
                tokens, cost = self._size_with(index, load)
                if cost < lowest and (not load.items or (tokens <= budget and cost <= length)):
                    best, lowest = load, cost
            if best:
                self._add(index, best)
            else:
                left.append(index)
        return loads, left

    @cached_property
    def _lengths(self) -> list[int]:
        return list(map(path_length, self.items))

    def _costliest_first(self) -> list[int]:
        return sorted(range(len(self.items)), key=lambda index: -self.cost([index]))

    def _size_with(self, index: int, load: _Load) -> tuple[int, float]:
        first, end = load.tree.shared_with(self.items[index]), self._lengths[index]
        keys_seen = (end**2 - first**2) / 2
        return load.tokens + added_tokens(end, first), load.cost + end - first + keys_seen / self.span

    def _add(self, index: int, load: _Load) -> None:
        load.tokens, load.cost = self._size_with(index, load)
        load.items.append(index)
        load.tree.add(self.items[index])
