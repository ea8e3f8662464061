"""Which blocks of the key/value cache are in use, and by how many rows. No tensors."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

SCRATCH = 0  # the block that rows which only pad a shape write to
# A full block is known by the block before it and its own tokens, which together fix all that it has seen.
Content = tuple[int, tuple[int, ...]]


class Blocks:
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
        table = [SCRATCH]
        for run in self._full_runs(tokens):
            if (table[-1], run) not in self._by_content:
                break
            table.append(self._by_content[table[-1], run])
        return table[1:]

    def _full_runs(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        for end in range(self.size, len(tokens) + 1, self.size):
            yield tuple(tokens[end - self.size : end])
