"""Opens any source of rows as a `Table`: files, a folder, a saved dataset or a dataset on the Hub."""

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
from gspo_trainer.tasks.data.cache import ROWS_PER_BLOCK, cached_rows
from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.text_files import READERS

BUILTIN = "builtin:arithmetic"
SUFFIXES = (*READERS, ".parquet")
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Table:
    """Gives the rows of an Arrow dataset that is mapped from disk. A row becomes an object only when it is read."""

    name: str
    dataset: Any
    has_splits: bool = False  # its source holds named splits, of which this is one
    notes: tuple[str, ...] = ()  # warnings for the user, such as what was skipped

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        return self.dataset[index]

    def __iter__(self) -> Iterator[Row]:
        for batch in self.dataset.with_format("arrow").iter(1000):  # far quicker than the dataset's own iterator
            columns = self.dataset.features.decode_batch(batch.to_pydict())
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))

    def place(self, index: int) -> str:
        """Say where a row is, for use in messages."""
        return f"{self.name}, row {index + 1}"


class TextTable(Table):
    """Gives the rows of text files, from the blocks that `cached_rows` writes."""

    def __len__(self) -> int:
        if len(self.dataset) == 0:
            return 0
        last = len(self.dataset) - 1  # every block before it is full
        return last * ROWS_PER_BLOCK + len(self._block(last))

    def __getitem__(self, index: int) -> Row:
        _, row = self._place_and_row(index)
        return row

    def __iter__(self) -> Iterator[Row]:
        for text in self.dataset.data["block"]:
            for _, row in json.loads(text.as_py()):
                yield row

    def place(self, index: int) -> str:
        place, _ = self._place_and_row(index)
        return place

    def _place_and_row(self, index: int) -> list[Any]:
        number, offset = divmod(index, ROWS_PER_BLOCK)
        return self._block(number)[offset]

    def _block(self, number: int) -> list[Any]:
        return json.loads(self.dataset.data["block"][number].as_py())


def open_table(
    path: str | list[str], split: str | None, subset: str | None = None, revision: str | None = None
) -> Table:
    """Open a source of rows. `split=None` asks for held-out data: the test or validation split, or the only one."""
    if not isinstance(path, str):
        return _from_files(", ".join(path), [Path(entry).expanduser() for entry in path])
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
        return _from_saved_dataset(path, split)
    if local.is_dir():
        return _from_folder(path, split, subset)
    if re.search(r"[*?[]", path):
        matches = glob.glob(path, recursive=True)
        return _from_files(path, sorted(map(Path, matches)))
    if local.suffix.lower() in SUFFIXES or not HUB_ID.fullmatch(path):
        raise UserError(f"There is no file or folder {path}")
    return _from_hub(path, split, subset, revision)


def _from_saved_dataset(path: str, split: str | None) -> Table:
    saved = datasets.load_from_disk(path)
    saved.reset_format()  # a saved format would turn cells into tensors
    if isinstance(saved, dict):
        split = _choose_split(path, list(saved), split)
        return Table(path, saved[split], has_splits=True)
    return Table(path, saved)


def _from_folder(path: str, split: str | None, subset: str | None) -> Table:
    folder = Path(path)
    if subset and not (folder / "README.md").exists():  # only a dataset card declares subsets
        if (folder / subset).is_dir():
            path = str(folder / subset)
        return _open(path, split, subset=None, revision=None)
    files_by_split = datasets.load_dataset_builder(path, subset).config.data_files
    split = _choose_split(path, list(files_by_split), split)
    files = [Path(file) for file in files_by_split[split]]
    return replace(_from_files(path, files), has_splits=True)


def _from_hub(path: str, split: str | None, subset: str | None, revision: str | None) -> Table:
    if not split:
        present = datasets.get_dataset_split_names(path, subset, revision=revision)
        split = _choose_split(path, present, wanted=None)
    dataset = datasets.load_dataset(path, subset, split=split, revision=revision)
    return Table(path, dataset, has_splits=True)


def _choose_split(path: str, present: list[str], wanted: str | None) -> str:
    if wanted:
        candidates = [wanted]
    elif len(present) == 1:
        candidates = present
    else:
        candidates = ["test", "validation"]
    for name in candidates:
        if name in present:
            return name
    raise UserError(
        f"{path} has no split '{wanted or 'test'}'. Its splits are {', '.join(map(str, present))}: "
        "choose with data.split and data.eval_split."
    )


def _from_files(name: str, files: list[Path]) -> Table:
    if not files:
        raise UserError(f"No file matches {name}")
    suffixes = {file.suffix.lower() for file in files}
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
