"""Caches data files as Arrow files in the `datasets` cache, so that their rows need not stay in memory.

For text files, each record is a block of rows in MessagePack, which keeps each value's own type. We write the
file ourselves because `Dataset.from_generator` is several times slower.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import msgpack
import pyarrow
import pyarrow.parquet
from datasets.table import table_cast

from gspo_trainer.data.sources import reading
from gspo_trainer.data.sources.formats import read_rows
from gspo_trainer.data.sources.reading import Notes, PlacedRows
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.file_lock import locked

VERSION = 4  # raise it when the readers change what they give
ROWS_PER_BLOCK = 50
BYTES_PER_BATCH = 300_000
PARQUET_ROWS_PER_BATCH = 10_000  # a row group may be the whole file
MOST_BYTES_AT_ONCE = 64 << 20
BLOCKS_SCHEMA = pyarrow.schema({"block": pyarrow.large_binary()})  # a list of [place, row]
NO_LOCKS = (
    "The datasets cache is on a file system without locks, so each rank reads the data into TMPDIR at every start. "
    "To cache it, set HF_DATASETS_CACHE to a local folder."
)


def cached_rows(files: Sequence[Path]) -> tuple[Any, list[str]]:
    """Return a dataset of blocks that holds the rows of text files or workbooks, and the notes from reading them."""
    return _cached(files, partial(_write_blocks, files))


def cached_parquet(files: Sequence[Path]) -> list[tuple[Any, list[str]]]:
    """Return a dataset and notes for each shard, in its own column types, so that no value is converted to fit another.

    One that only lacks columns or keys of the first gets them, filled with None.
    """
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
            shard = _cached([file], partial(_write_parquet, file, schema), schema.serialize().to_pybytes())
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UserError(f"Cannot read {file}: {error}") from None
        shards.append(shard)
    return shards


def rows_per_batch(most: int, rows: int, size: int) -> int:
    """How many to read at once of so many rows of so many bytes. With images, a row can have megabytes."""
    return max(min(most, MOST_BYTES_AT_ONCE * rows // max(size, 1)), 1)


def unpacked(block: bytes) -> list[Any]:
    """Give the [place, row] pairs of a block."""
    return msgpack.unpackb(block, unicode_errors="surrogatepass", ext_hook=lambda code, digits: int(digits))


def _cached(files: Sequence[Path], write: Callable[[Path], list[str]], variant: bytes = b"") -> tuple[Any, list[str]]:
    """Map the Arrow file for these files. If they are new or have changed, `write` makes it and returns its notes."""
    names = [(str(file), str(file.resolve())) for file in files]
    states = [(status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)]
    folder = Path(datasets.config.HF_DATASETS_CACHE, "gspo_trainer", _digest(names))
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{_digest((VERSION, states, variant))}.arrow"
    notes_file = folder / "notes.json"
    with locked(folder / "lock") as has_lock:  # every rank comes here, and one of them writes
        if not has_lock:
            with tempfile.TemporaryDirectory() as own:  # the mapping outlasts the file's name
                notes = write(target := Path(own, target.name))
                return datasets.Dataset.from_file(str(target)), [*notes, NO_LOCKS]
        if not (target.exists() and notes_file.exists()):
            for outdated in folder.glob("*.arrow"):
                outdated.unlink()
            unfinished = folder / "unfinished.arrow"
            notes_file.write_text(json.dumps(write(unfinished)))
            unfinished.rename(target)
        return datasets.Dataset.from_file(str(target)), json.loads(notes_file.read_text())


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
                if sum(len(str(cell)) for cell in row.values()) > reading.MAX_ROW_SIZE:
                    raise reading.row_too_large(place)
        yield packed


def _next_batch(blocks: Iterator[bytes]) -> list[bytes]:
    batch = []
    size = 0
    for block in blocks:
        batch.append(block)
        size += len(block)
        if size >= BYTES_PER_BATCH:
            break
    return batch


def _write_parquet(file: Path, schema: pyarrow.Schema, path: Path) -> list[str]:
    with (
        pyarrow.OSFile(str(file)) as source,
        pyarrow.OSFile(str(path), "wb") as sink,
        pyarrow.ipc.new_stream(sink, schema) as writer,
    ):
        parquet = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        for batch in parquet.iter_batches(
            rows_per_batch(PARQUET_ROWS_PER_BATCH, parquet.metadata.num_rows, source.size())
        ):
            writer.write_table(table_cast(pyarrow.Table.from_batches([batch]), schema))
    return []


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


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
