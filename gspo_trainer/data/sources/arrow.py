"""Caches data files as Arrow files in the `datasets` cache, so that their rows need not stay in memory.

For text files, each record is a block of rows in MessagePack, which keeps each value's own type. We write the
file ourselves because `Dataset.from_generator` is several times slower.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import datasets
import msgpack
import pyarrow
import pyarrow.parquet
from datasets.table import table_cast
from filelock import FileLock

from gspo_trainer.data.columns import Row
from gspo_trainer.data.sources import reading
from gspo_trainer.data.sources.delimited import PlacedRows
from gspo_trainer.data.sources.reading import Notes
from gspo_trainer.data.sources.text_files import read_rows
from gspo_trainer.errors import UserError

# MERGED: The `Table` that every source of rows becomes, and its kinds.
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
        if batch.nbytes <= reading.MAX_ROW_SIZE:
            return
        for offset in range(len(batch)):
            if batch.slice(offset, 1).nbytes > reading.MAX_ROW_SIZE:
                raise reading.row_too_large(self.place(start + offset))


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


VERSION = 4  # raise it when the readers change what they give
ROWS_PER_BLOCK = 50
BYTES_PER_BATCH = 300_000
PARQUET_ROWS_PER_BATCH = 10_000  # a row group may be the whole file
BLOCKS_SCHEMA = pyarrow.schema({"block": pyarrow.large_binary()})  # a list of [place, row]

Writer = Callable[[Path], list[str]]  # writes an Arrow file, and returns notes for the user


def cached_rows(files: Sequence[Path]) -> tuple[Any, list[str]]:
    """Return a dataset of blocks that holds the rows of text files or workbooks, and the notes from reading them."""
    return _cached(files, partial(_write_blocks, files))


def cached_parquet(file: Path, schema: pyarrow.Schema) -> Any:
    """Return a dataset that holds a parquet file's rows, in the given schema."""
    dataset, _ = _cached([file], partial(_write_parquet, file, schema), variant=schema.serialize().to_pybytes())
    return dataset


def _cached(files: Sequence[Path], write: Writer, variant: bytes = b"") -> tuple[Any, list[str]]:
    """Map the Arrow file for these files, and write it first if they are new or have changed."""
    names = []
    states = []
    for file in files:
        status = file.stat()
        names.append((str(file), str(file.resolve())))
        states.append((status.st_size, status.st_ctime_ns))

    folder = Path(datasets.config.HF_DATASETS_CACHE, "gspo_trainer", _digest(names))
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{_digest((VERSION, states, variant))}.arrow"
    notes_file = folder / "notes.json"
    with FileLock(folder / "lock"):  # every rank comes here, and one of them writes
        if not (target.exists() and notes_file.exists()):
            for outdated in folder.glob("*.arrow"):
                outdated.unlink()
            unfinished = folder / "unfinished.arrow"
            notes_file.write_text(json.dumps(write(unfinished)))
            unfinished.rename(target)
        return datasets.Dataset.from_file(str(target)), json.loads(notes_file.read_text())


def _write_parquet(file: Path, schema: pyarrow.Schema, path: Path) -> list[str]:
    with (
        pyarrow.OSFile(str(file)) as source,
        pyarrow.OSFile(str(path), "wb") as sink,
        pyarrow.ipc.new_stream(sink, schema) as writer,
    ):
        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(PARQUET_ROWS_PER_BATCH):
            writer.write_table(table_cast(pyarrow.Table.from_batches([batch]), schema))
    return []


def _write_blocks(files: Sequence[Path], path: Path) -> list[str]:
    notes = Notes()
    blocks = _packed_blocks(_rows_of_all(files, notes))
    with pyarrow.OSFile(str(path), "wb") as sink, pyarrow.ipc.new_stream(sink, BLOCKS_SCHEMA) as writer:
        while batch := _next_batch(blocks):
            writer.write_batch(pyarrow.record_batch([batch], schema=BLOCKS_SCHEMA))
    return notes.sentences()


def _rows_of_all(files: Sequence[Path], notes: Notes) -> PlacedRows:
    for file in files:
        rows = read_rows(file, notes)
        first = next(rows, None)
        if first is None:
            notes.add(str(file), "the file has no rows.")
            continue
        yield first
        yield from rows


def unpacked(block: bytes) -> list[Any]:
    """Give the [place, row] pairs of a block."""
    return msgpack.unpackb(block, unicode_errors="surrogatepass", ext_hook=lambda code, digits: int(digits))


def _packed_blocks(rows: PlacedRows) -> Iterator[bytes]:
    # JSON can hold half of a surrogate pair, and an integer of any size.
    packer = msgpack.Packer(unicode_errors="surrogatepass", default=lambda number: msgpack.ExtType(0, b"%d" % number))
    while block := list(islice(rows, ROWS_PER_BLOCK)):
        try:
            packed = packer.pack(block)
        except ValueError as error:
            raise UserError(f"{block[0][0]}: this row or one soon after it is nested too deeply ({error}).") from None
        if len(packed) > reading.MAX_ROW_SIZE:  # the readers limit only lines and cells
            for place, row in block:
                if _characters(row) > reading.MAX_ROW_SIZE:
                    raise reading.row_too_large(place)
        yield packed


def _characters(row: dict[str, Any]) -> int:
    return sum(len(str(cell)) for cell in row.values())


def _next_batch(blocks: Iterator[bytes]) -> list[bytes]:
    batch = []
    size = 0
    for block in blocks:
        batch.append(block)
        size += len(block)
        if size >= BYTES_PER_BATCH:
            break
    return batch


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


# MERGED: Opens parquet shards. Each keeps its own column types, so that no value is converted to fit another
def parquet_datasets(files: Sequence[Path]) -> list[Any]:
    """Map each shard from the cache. One that only lacks columns or keys of the first gets them, filled with None."""
    shards = []
    first_schema = None
    for file in files:
        try:
            with pyarrow.OSFile(str(file)) as source:
                schema = pyarrow.parquet.read_schema(source)
            if first_schema is None:
                first_schema = schema
            if _fits(pyarrow.struct(schema), pyarrow.struct(first_schema)):
                schema = first_schema
            shards.append(cached_parquet(file, schema))
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UserError(f"Cannot read {file}: {error}") from None
    return shards


def _fits(own: pyarrow.DataType, other: pyarrow.DataType) -> bool:
    """Tell whether values of one type can take another type by gaining empty keys, and nothing else."""
    if own == other or pyarrow.types.is_null(own):
        return True
    if pyarrow.types.is_list(own) and pyarrow.types.is_list(other):
        return _fits(own.value_type, other.value_type)
    if pyarrow.types.is_struct(own) and pyarrow.types.is_struct(other):
        other_types = {field.name: field.type for field in other}
        return all(field.name in other_types and _fits(field.type, other_types[field.name]) for field in own)
    return False
