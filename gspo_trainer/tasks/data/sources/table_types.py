"""The `Table` that every source of rows becomes, and its kinds."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.sources import limits
from gspo_trainer.tasks.data.sources.cache import ROWS_PER_BLOCK, unpacked

ROWS_PER_BATCH = 1000


@dataclass(frozen=True, kw_only=True)
class Table(ABC):
    """Gives rows that are mapped from disk. A row becomes an object only when it is read."""

    name: str
    has_splits: bool = False  # its source holds named splits, of which this is one
    notes: tuple[str, ...] = ()  # warnings for the user, such as what was skipped
    files: tuple[Path, ...] = ()  # the data files that it was read from

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """Say where a row is, for use in messages."""


@dataclass(frozen=True, kw_only=True)
class ArrowTable(Table):
    """Gives the rows of a `datasets.Dataset`."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        return self.dataset[index]

    def __iter__(self) -> Iterator[Row]:
        batches = self.dataset.with_format("arrow").iter(ROWS_PER_BATCH)  # far quicker than the dataset's own iterator
        for number, batch in enumerate(batches):
            self._check_sizes(batch, start=number * ROWS_PER_BATCH)
            columns = self.dataset.features.decode_batch(batch.to_pydict())
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))

    def place(self, index: int) -> str:
        """Give the source and the row's number in it."""
        return f"{self.name}, row {index + 1}"

    def _check_sizes(self, batch: Any, start: int) -> None:
        if batch.nbytes <= limits.MAX_ROW_SIZE:
            return
        for offset in range(len(batch)):
            if batch.slice(offset, 1).nbytes > limits.MAX_ROW_SIZE:
                raise limits.row_too_large(self.place(start + offset))


@dataclass(frozen=True, kw_only=True)
class TextTable(Table):
    """Gives the rows of text files and workbooks, from the blocks that `cached_rows` writes."""

    dataset: Any

    def __len__(self) -> int:
        if len(self.dataset) == 0:
            return 0
        last = len(self.dataset) - 1  # every block before it is full
        return last * ROWS_PER_BLOCK + len(self._block(last))

    def __getitem__(self, index: int) -> Row:
        _, row = self._place_and_row(index)
        return row

    def __iter__(self) -> Iterator[Row]:
        for block in self.dataset.data["block"]:
            for _, row in unpacked(block.as_py()):
                yield row

    def place(self, index: int) -> str:
        """Give the row's file, and its line there."""
        place, _ = self._place_and_row(index)
        return place

    def _place_and_row(self, index: int) -> list[Any]:
        number, offset = divmod(index, ROWS_PER_BLOCK)
        return self._block(number)[offset]

    def _block(self, number: int) -> list[Any]:
        return unpacked(self.dataset.data["block"][number].as_py())


@dataclass(frozen=True, kw_only=True)
class JoinedTable(Table):
    """Gives the rows of several tables, one table after another. Their columns need not agree."""

    parts: tuple[Table, ...]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part, offset = self._locate(index)
        return part[offset]

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self.parts)

    def place(self, index: int) -> str:
        """Give the row's place in the part that it comes from."""
        part, offset = self._locate(index)
        return part.place(offset)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self.parts), initial=0))

    def _locate(self, index: int) -> tuple[Table, int]:
        number = bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]
