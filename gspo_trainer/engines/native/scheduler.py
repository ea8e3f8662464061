"""Decides what the native engine computes next, and which blocks each row holds. No tensors.

Rows start in the order of their submission. When blocks run out, the youngest give theirs up and are computed again
later. The oldest row always runs, even if it alone exceeds the limit.

With gated delta nets, a running row also holds a slot for their states. A state cannot go back to an earlier token, and
a burst takes it past the turn's end. So such rows share no openings but their cohort's, and each turn is computed anew.
"""

import heapq
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gspo_trainer.engines.base import Budget, SequenceState

SCRATCH = 0  # the block that rows which only pad a shape write to
# A prefill gathers one layer's cached keys for each of its rows. That takes far less memory than a new token does.
CACHED_TOKENS_PER_NEW_ONE = 8
# A full block is known by the block before it and its own tokens, which together fix all that it has seen.
Content = tuple[int, tuple[int, ...]]


class BlockManager:
    """Hands out numbered blocks of `size` tokens. The lowest go first, so the cache need be no larger than its use."""

    def __init__(self, size: int, limit: int) -> None:
        self.size = size
        self.limit = limit
        self.highest = SCRATCH
        self._freed: list[int] = []
        self._holders: Counter[int] = Counter()
        self._by_content: dict[Content, int] = {}
        self._contents: dict[int, Content] = {}

    @property
    def spare(self) -> int:
        """How many more the limit allows. The caller keeps to it."""
        return self.limit - len(self._holders)

    def needed_for(self, tokens: int) -> int:
        """How many blocks so many tokens fill or begin."""
        return -(-tokens // self.size)

    def take(self) -> int:
        """A block that nobody holds."""
        if self._freed:
            block = heapq.heappop(self._freed)
        else:
            block = self.highest = self.highest + 1
        self._holders[block] = 1
        return block

    def share(self, table: Sequence[int]) -> list[int]:
        """The same blocks for one more holder."""
        self._holders.update(table)
        return list(table)

    def give_back(self, table: Sequence[int]) -> None:
        """A block is free once its last holder has given it back."""
        for block in table:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                heapq.heappush(self._freed, block)
                if block in self._contents:
                    del self._by_content[self._contents.pop(block)]

    def publish(self, table: Sequence[int], tokens: Sequence[int]) -> None:
        """Let `find` see the blocks of the table that these tokens fill. Nobody may write to them again."""
        before = SCRATCH
        for block, run in zip(table, self._full_runs(tokens), strict=False):
            if (before, run) not in self._by_content:
                self._by_content[before, run] = block
                self._contents[block] = before, run
            before = block

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The published blocks that hold the longest opening of these tokens."""
        table: list[int] = []
        for run in self._full_runs(tokens):
            block = self._by_content.get((table[-1] if table else SCRATCH, run))
            if block is None:
                break
            table.append(block)
        return table

    def _full_runs(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        for end in range(self.size, len(tokens) + 1, self.size):
            yield tuple(tokens[end - self.size : end])


@dataclass(eq=False)
class Row:
    """A sequence's place in the cache."""

    seq: SequenceState
    table: list[int] = field(default_factory=list)  # its blocks, in the order of its tokens
    cached: int = 0  # how many of its tokens they held when it last stopped running
    slot: int = SCRATCH
    shift: int = 0  # how far its positions lie behind its number of tokens, after pictures


# Rows that hold the same tokens, as a group does at first. One is computed, and the others share its blocks.
Cohort = list[Row]


class Prefill(NamedTuple):
    """One pass over the tokens of each cohort that are not cached, which gives every row its next token."""

    cohorts: list[Cohort]
    copies: list[tuple[int, int]]  # then, each partly filled block to the block of a row that goes on from it


class Decode(NamedTuple):
    """So many decode steps for the rows."""

    rows: list[Row]
    steps: int


class Scheduler:
    """A row is waiting, running, or resting between two turns."""

    def __init__(self, blocks: BlockManager, budget: Budget, has_states: bool = False) -> None:
        self.blocks = blocks
        self.slots = BlockManager(1, budget.rows) if has_states else None
        self.rows: dict[SequenceState, Row] = {}
        self.running: list[Row] = []
        self._waiting: list[Cohort] = []  # the oldest first
        self._budget = budget

    def enqueue(self, group: list[SequenceState]) -> None:
        """Queue new sequences that hold the same tokens, or the next turn of a known one."""
        self._wait([self.rows.setdefault(seq, Row(seq)) for seq in group])

    def withdraw(self, seq: SequenceState) -> None:
        """Forget the sequence, and free its blocks."""
        row = self.rows.pop(seq)
        self._evict(row)
        if row in self.running:
            self.running.remove(row)
        elif not seq.turn_over:
            cohort = next(cohort for cohort in self._waiting if row in cohort)
            self._waiting.remove(cohort)
            cohort.remove(row)
            self._wait(cohort)

    def next_work(self) -> Prefill | Decode | None:
        """What to compute now. Its rows have the blocks for it. Call `settle` once they have their tokens."""
        prefill = self._admit()
        if prefill.cohorts:
            return prefill
        if self.running:
            return self._decode()
        return None

    def decode_after(self, steps_under_way: int) -> Decode | None:
        """The work that follows the present burst if that ends no turn, unless a row may have to start or to wait."""
        room = min((row.seq.room for row in self.running), default=0)
        steps = min(self._budget.burst, room - steps_under_way)
        if self._waiting or steps < 1:
            return None
        if sum(self._missing(row, row.cached + steps_under_way + steps) for row in self.running) > self.blocks.spare:
            return None
        for row in self.running:
            self._grow(row, row.cached + steps_under_way + steps)
        return Decode(list(self.running), steps)

    def settle(self) -> None:
        """Let the rows whose turn is over rest. They keep their blocks until those are needed."""
        for row in self.running:
            row.cached = row.seq.length - 1  # the newest token has not been fed
            if self.slots and row.seq.turn_over:
                self._evict(row)
        self.running = [row for row in self.running if not row.seq.turn_over]

    def _admit(self) -> Prefill:
        prefill = Prefill([], [])
        new_tokens = cached_tokens = 0
        while self._waiting and (count := self._rows_to_start(self._waiting[0])):
            first = self._waiting[0][0]
            _, cached = self._reusable(first)
            new_tokens += first.seq.length - cached
            cached_tokens += cached
            size = max(new_tokens, cached_tokens / CACHED_TOKENS_PER_NEW_ONE)
            if prefill.cohorts and size > self._budget.prefill_tokens:
                break
            cohort = self._waiting.pop(0)
            self._wait(cohort[count:])
            prefill.cohorts.append(cohort[:count])
            prefill.copies.extend(self._start(cohort[:count]))
        return prefill

    def _rows_to_start(self, cohort: Cohort) -> int:
        """A cohort waits until all of it fits, so that its tokens are computed once. Alone, it starts what fits."""
        first = cohort[0]
        count = min(len(cohort), self._budget.rows)
        if self.running:
            has_place = len(self.running) + count <= self._budget.rows
            same_distribution = first.seq.sampling.distribution == self.running[0].seq.sampling.distribution
            if not (has_place and same_distribution):
                return 0
        while self._blocks_to_start(first, count) > self.blocks.spare:
            idle = self._youngest_idle_holder(but=first)
            if idle and (_arrival(idle) > _arrival(first) or not self.running):
                self._evict(idle)
            elif self.running:
                return 0
            elif count == 1:
                break
            else:
                count -= 1
        return count

    def _blocks_to_start(self, first: Row, count: int) -> int:
        """With a block to spare for each running row, so that none is stopped again at once."""
        table, _ = self._reusable(first)
        computed = max(0, self.blocks.needed_for(first.seq.length) - len(table))
        copied = count - 1 if first.seq.length % self.blocks.size else 0
        return computed + copied + len(self.running) + count

    def _reusable(self, row: Row) -> tuple[list[int], int]:
        """The blocks that hold the row's opening, and how many tokens that is. The last token is always computed."""
        if row.table:
            return row.table, row.cached
        table = self.blocks.find(row.seq.tokens[:-1])
        return table, len(table) * self.blocks.size

    def _start(self, cohort: Cohort) -> list[tuple[int, int]]:
        """Give the rows their blocks, and return the copies that they need."""
        first, *others = cohort
        length = first.seq.length
        table, first.cached = self._reusable(first)
        if not first.table:
            first.table = self.blocks.share(table)
        self._grow(first, length)
        if self.slots:
            for row in cohort:
                row.slot = self.slots.take()
        else:
            self.blocks.publish(first.table, first.seq.prompt.ids)
        full = length // self.blocks.size
        copies: list[tuple[int, int]] = []
        for row in others:
            row.table = self.blocks.share(first.table[:full])
            self._grow(row, length)
            copies += zip(first.table[full:], row.table[full:], strict=True)
        self.running += cohort
        return copies

    def _decode(self) -> Decode:
        steps = min(self._budget.burst, *(row.seq.room for row in self.running))
        while sum(self._missing(row, row.cached + steps) for row in self.running) > self.blocks.spare:
            if idle := self._youngest_idle_holder():
                self._evict(idle)
            elif len(self.running) == 1:
                break
            else:
                youngest = max(self.running, key=_arrival)
                self.running.remove(youngest)
                self._evict(youngest)
                self._wait([youngest])
        for row in self.running:
            self._grow(row, row.cached + steps)
        return Decode(list(self.running), steps)

    def _missing(self, row: Row, tokens: int) -> int:
        return max(0, self.blocks.needed_for(tokens) - len(row.table))

    def _grow(self, row: Row, tokens: int) -> None:
        for _ in range(self._missing(row, tokens)):
            row.table.append(self.blocks.take())

    def _youngest_idle_holder(self, but: Row | None = None) -> Row | None:
        spared = {*self.running, but}
        holders = [row for row in self.rows.values() if row.table and row not in spared]
        return max(holders, key=_arrival, default=None)

    def _evict(self, row: Row) -> None:
        self.blocks.give_back(row.table)
        row.table = []
        row.cached = 0
        if self.slots and row.slot != SCRATCH:
            self.slots.give_back([row.slot])
            row.slot = SCRATCH

    def _wait(self, cohort: Cohort) -> None:
        if cohort:
            insort(self._waiting, cohort, key=lambda each: _arrival(each[0]))


def _arrival(row: Row) -> int:
    return row.seq.number
