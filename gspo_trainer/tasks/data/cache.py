"""Text files as an Arrow file in the `datasets` cache, in which each record is a block of rows as JSON text.

JSON keeps each value's own type. We write the file ourselves because `Dataset.from_generator` is several times slower.
"""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import datasets
import pyarrow
from filelock import FileLock

from gspo_trainer.tasks.data.text_files import read_rows

VERSION = 2  # raise it when the text readers change what they give
BLOCK_ROWS = 50
BATCH_BLOCKS = 20
SCHEMA = pyarrow.schema({"block": pyarrow.large_string()})  # a list of [place, row]


def cached_rows(files: Sequence[Path]) -> Path:
    """The Arrow file for these files as they are now. It replaces the one for an earlier state of them."""
    names = [(str(file), str(file.resolve())) for file in files]
    states = [(status.st_size, status.st_ctime_ns) for status in map(Path.stat, files)]
    folder = Path(datasets.config.HF_DATASETS_CACHE, "gspo_trainer", _digest(names))
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{_digest((VERSION, states))}.arrow"
    with FileLock(folder / "lock"):  # every rank comes here, and one of them writes
        if not target.exists():
            for outdated in folder.glob("*.arrow"):
                outdated.unlink()
            _write(files, folder / "unfinished.arrow").rename(target)
    return target


def _write(files: Sequence[Path], path: Path) -> Path:
    rows = chain.from_iterable(map(read_rows, files))
    blocks = iter(lambda: list(islice(rows, BLOCK_ROWS)), [])
    with pyarrow.OSFile(str(path), "wb") as sink, pyarrow.ipc.new_stream(sink, SCHEMA) as writer:
        while batch := [json.dumps(block) for block in islice(blocks, BATCH_BLOCKS)]:
            writer.write_batch(pyarrow.record_batch([batch], schema=SCHEMA))
    return path


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
