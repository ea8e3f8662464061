"""Any source of rows as a `Table`: an Arrow dataset mapped from disk, whose rows become objects only when read."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.arithmetic import arithmetic_rows
from gspo_trainer.tasks.data.cache import BLOCK_ROWS, cached_rows
from gspo_trainer.tasks.data.text_files import READERS

BUILTIN = "builtin:arithmetic"
SUFFIXES = (*READERS, ".parquet")


@dataclass(frozen=True)
class Table:
    name: str
    dataset: Any
    has_splits: bool = False  # its source holds named splits, of which this is one

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.dataset[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.dataset.with_format("arrow").iter(1000):  # far quicker than the dataset's own iterator
            columns = self.dataset.features.decode_batch(batch.to_pydict())
            yield from (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def place(self, index: int) -> str:
        return f"{self.name}, row {index + 1}"


class TextTable(Table):
    """Its dataset is the one that `cached_rows` writes."""

    def __len__(self) -> int:
        full_blocks = len(self.dataset) - 1
        return 0 if full_blocks < 0 else full_blocks * BLOCK_ROWS + len(self._block(full_blocks))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._block(index // BLOCK_ROWS)[index % BLOCK_ROWS][1]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for text in self.dataset.data["block"]:
            yield from [row for _, row in json.loads(text.as_py())]

    def place(self, index: int) -> str:
        return self._block(index // BLOCK_ROWS)[index % BLOCK_ROWS][0]

    def _block(self, number: int) -> list[Any]:
        return json.loads(self.dataset.data["block"][number].as_py())


def open_table(path: str, split: str | None, subset: str | None = None, revision: str | None = None) -> Table:
    """`split=None` asks for held-out data: the test or validation split, or the only one."""
    try:
        table = _open(os.path.expanduser(path), split, subset, revision)
    except DatasetGenerationError as error:
        raise UserError(f"Cannot read {path}: {error.__cause__}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    if not len(table):
        raise UserError(f"{path} has no rows.")
    return table


def _open(path: str, split: str | None, subset: str | None, revision: str | None) -> Table:
    local = Path(path)
    if path == BUILTIN:
        return Table(path, datasets.Dataset.from_list(list(arithmetic_rows())))
    if local.is_file():
        return _from_files(path, [local])
    if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(path)
        saved.reset_format()  # a saved format would turn cells into tensors
        if isinstance(saved, dict):
            return Table(path, saved[_choose_split(path, list(saved), split)], has_splits=True)
        return Table(path, saved)
    if local.is_dir():
        if subset and not (local / "README.md").exists():  # only a dataset card declares subsets
            return _open(str(local / subset) if (local / subset).is_dir() else path, split, None, None)
        by_split = datasets.load_dataset_builder(path, subset).config.data_files
        files = [Path(file) for file in by_split[_choose_split(path, list(by_split), split)]]
        return replace(_from_files(path, files), has_splits=True)
    if re.search(r"[*?[]", path):
        return _from_files(path, sorted(map(Path, glob.glob(path, recursive=True))))
    if local.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise UserError(f"There is no file or folder {path}")
    split = split or _choose_split(path, datasets.get_dataset_split_names(path, subset, revision=revision), None)
    return Table(path, datasets.load_dataset(path, subset, split=split, revision=revision), has_splits=True)


def _choose_split(path: str, present: list[str], wanted: str | None) -> str:
    for name in [wanted] if wanted else ["test", "validation", *(present if len(present) == 1 else [])]:
        if name in present:
            return name
    raise UserError(
        f"{path} has no split '{wanted or 'test'}'. Its splits are {', '.join(map(str, present))}: "
        "choose with data.split and data.eval_split."
    )


def _from_files(name: str, files: list[Path]) -> Table:
    suffixes = {file.suffix.lower() for file in files}
    if not files:
        raise UserError(f"No file matches {name}")
    if suffixes == {".parquet"}:
        patterns = [glob.escape(str(file)) for file in files]
        # Without a batch size it reads a row group at once, which may be the whole file.
        return Table(name, datasets.Dataset.from_parquet(patterns, batch_size=10_000))
    if not suffixes <= READERS.keys():
        raise UserError(
            f"Cannot read {name} ({', '.join(sorted(suffixes))}): data files must all be .parquet, "
            f"or all among {', '.join(READERS)}."
        )
    return TextTable(name, datasets.Dataset.from_file(str(cached_rows(files))))
