"""Caches text files as one Arrow file in the `datasets` cache, so that their rows need not stay in memory.

Each record is a block of rows as JSON text, because JSON keeps each value's own type. We write the file ourselves
because `Dataset.from_generator` is several times slower.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import datasets
import pyarrow
from filelock import FileLock

from gspo_trainer.tasks.data.text_files import read_rows

VERSION = 2  # raise it when the text readers change what they give
ROWS_PER_BLOCK = 50
BLOCKS_PER_BATCH = 20
SCHEMA = pyarrow.schema({"block": pyarrow.large_string()})  # a list of [place, row]


def cached_rows(files: Sequence[Path]) -> Path:
    """Return the Arrow file that holds these files' rows, and write it first if the files are new or have changed."""
    names = []
    states = []
    for file in files:
        status = file.stat()
        names.append((str(file), str(file.resolve())))
        states.append((status.st_size, status.st_ctime_ns))

    folder = Path(datasets.config.HF_DATASETS_CACHE, "gspo_trainer", _digest(names))
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{_digest((VERSION, states))}.arrow"
    with FileLock(folder / "lock"):  # every rank comes here, and one of them writes
        if not target.exists():
            for outdated in folder.glob("*.arrow"):
                outdated.unlink()
            unfinished = folder / "unfinished.arrow"
            _write(files, unfinished)
            unfinished.rename(target)
    return target


def _write(files: Sequence[Path], path: Path) -> None:
    blocks = _json_blocks(files)
    with pyarrow.OSFile(str(path), "wb") as sink, pyarrow.ipc.new_stream(sink, SCHEMA) as writer:
        while batch := list(islice(blocks, BLOCKS_PER_BATCH)):
            writer.write_batch(pyarrow.record_batch([batch], schema=SCHEMA))


def _json_blocks(files: Sequence[Path]) -> Iterator[str]:
    rows = chain.from_iterable(map(read_rows, files))
    while block := list(islice(rows, ROWS_PER_BLOCK)):
        yield json.dumps(block)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
