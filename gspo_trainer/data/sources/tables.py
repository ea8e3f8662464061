"""Opens any source of rows as a `Table`: files, a folder, a saved dataset, a dataset on the Hub, or a list of them.

A file is read by the function that `formats.READERS` has for its suffix. A new format is one more entry there.
"""

import glob
import os
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, islice
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError

from gspo_trainer.data.columns import Row
from gspo_trainer.data.sources import reading
from gspo_trainer.data.sources.arrow import ROWS_PER_BLOCK, cached_parquet, cached_rows, rows_per_batch, unpacked
from gspo_trainer.data.sources.builtin import BUILTIN_DATA
from gspo_trainer.data.sources.folders import declared_subsets, folder_contents
from gspo_trainer.data.sources.formats import SUFFIXES, format_suffix
from gspo_trainer.data.sources.given_rows import TAGGED_SUFFIX, untagged
from gspo_trainer.data.sources.reading import COMPRESSIONS, listed
from gspo_trainer.errors import UserError
from gspo_trainer.pictures import IMAGE_COLUMNS

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
PART_OF_A_SPLIT = re.compile(r"(\w+)\[(-?\d+%?)?:(-?\d+%?)?\]")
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

    def folder_of(self, index: int) -> Path:
        """The folder at which a row's relative paths start: that of its file."""
        if len(self._folders) > 1:
            return next(file.parent for file in self.files if self.place(index).startswith(str(file)))
        return self._folders[0]

    @cached_property
    def _folders(self) -> list[Path]:
        return list({file.parent for file in self.files}) or [Path(self.name if os.path.isdir(self.name) else "")]


@dataclass(frozen=True, kw_only=True)
class RowsTable(Table):
    """Gives rows that are in memory."""

    rows: Sequence[Row]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def place(self, index: int) -> str:
        """Give the source and the row's number in it."""
        return f"{self.name}, row {index + 1}"


def open_table(
    path: str | list[str], split: str | None, subset: str | None = None, revision: str | None = None
) -> Table:
    """Open a source of rows, or join a list of them in its order.

    `split=None` asks for held-out data: the test or validation split, or the only one.
    """
    if part := PART_OF_A_SPLIT.fullmatch(split or ""):
        return _part_of(open_table(path, part[1], subset, revision), part[2], part[3])
    if not isinstance(path, str):
        return _from_list(path, split, subset, revision)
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
    if path in BUILTIN_DATA:
        return _ArrowTable(name=path, dataset=datasets.Dataset.from_list(list(BUILTIN_DATA[path]())))
    if local.is_file():
        table = _from_files(path, [local])
        return RowsTable(name=path, rows=list(map(untagged, table))) if path.endswith(TAGGED_SUFFIX) else table
    if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
        return _from_saved_dataset(path, split)
    if local.is_dir():
        return _from_folder(path, split, subset)
    if glob.has_magic(path):
        return _from_glob(path)
    if format_suffix(local) in SUFFIXES or not HUB_ID.fullmatch(path):
        raise UserError(f"There is no file or folder {path}")
    return _from_hub(path, split, subset, revision)


def _part_of(table: Table, *bounds: str | None) -> Table:
    """As in `datasets`, a percentage is rounded to the nearest row."""
    start, stop = (
        round(int(each.rstrip("%")) * (len(table) / 100 if "%" in each else 1)) if each else None for each in bounds
    )
    rows = range(len(table))[slice(start, stop)]
    if not rows:
        raise UserError(f"That part of the {len(table):,} rows of {table.name} is empty.")
    return _PartTable(name=table.name, has_splits=table.has_splits, notes=table.notes, table=table, rows=rows)


def _from_list(paths: list[str], split: str | None, subset: str | None, revision: str | None) -> Table:
    if not paths:
        raise UserError("The list of data files is empty.")
    table = _joined(", ".join(paths), [open_table(path, split, subset, revision) for path in paths])
    times_read = Counter(file.resolve() for file in table.files)
    repeated = [file for file, count in times_read.items() if count > 1]
    if repeated:
        return _with_notes(table, f"These files are listed more than once, so their rows repeat: {listed(repeated)}.")
    return table


def _from_files(name: str, files: list[Path]) -> Table:
    unreadable = [file for file in files if format_suffix(file) not in SUFFIXES]
    if unreadable:
        raise UserError(
            f"Cannot read {listed(unreadable)}: a data file's name must end in {', '.join(SUFFIXES)}. "
            f"A text file's may also have {', '.join(COMPRESSIONS)} after that."
        )
    parts: list[Table] = []
    for is_parquet, group in groupby(files, key=lambda file: format_suffix(file) == ".parquet"):
        neighbours = tuple(group)
        if is_parquet:
            for file, (shard, notes) in zip(neighbours, cached_parquet(neighbours), strict=True):
                parts.append(_ArrowTable(name=str(file), dataset=shard, notes=tuple(notes), files=(file,)))
        else:
            blocks, notes = cached_rows(neighbours)
            parts.append(_TextTable(name=name, dataset=blocks, notes=tuple(notes), files=neighbours))
    return _joined(name, parts)


def _from_saved_dataset(path: str, split: str | None) -> Table:
    saved = datasets.load_from_disk(path)
    saved.reset_format()  # a saved format would turn cells into tensors
    if isinstance(saved, dict):
        split = _choose_split(path, list(saved), split)
        return _ArrowTable(name=path, dataset=saved[split], has_splits=True)
    return _ArrowTable(name=path, dataset=saved)


def _from_folder(path: str, split: str | None, subset: str | None) -> Table:
    folder = Path(path)
    subsets = declared_subsets(folder)
    notes = []
    if subset and not subsets:
        if (folder / subset).is_dir():
            return _open(str(folder / subset), split, subset=None, revision=None)
        notes.append(f"{path} has no subset '{subset}', so the whole folder is read.")
    files_by_split, left_out = folder_contents(folder, subsets, subset)
    try:
        split = _choose_split(path, list(files_by_split), split)
    except UserError as error:
        raise UserError(" ".join([str(error), *left_out])) from None
    table = _from_files(path, files_by_split[split])
    return _with_notes(replace(table, has_splits=True), *notes, *left_out)


def _from_glob(pattern: str) -> Table:
    # The part that exists is a name and no pattern, even if it is `dir[1]`.
    root = next(parent for parent in Path(pattern).parents if parent.is_dir())
    names = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True)
    matches = sorted({root / name for name in names})
    files = [match for match in matches if not match.is_dir()]
    if not files:
        raise UserError(f"No file matches {pattern}")
    table = _from_files(pattern, files)

    accounted_for = set(files).union(*(file.parents for file in files))
    folders = [match for match in matches if match not in accounted_for]
    if folders:
        return _with_notes(table, f"{pattern}: left out the folders {listed(folders)}. Write ** to look inside them.")
    return table


def _from_hub(path: str, split: str | None, subset: str | None, revision: str | None) -> Table:
    if not split:
        present = datasets.get_dataset_split_names(path, subset, revision=revision)
        split = _choose_split(path, present, wanted=None)
    dataset = datasets.load_dataset(path, subset, split=split, revision=revision)
    return _ArrowTable(name=path, dataset=dataset, has_splits=True)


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


def _joined(name: str, parts: Sequence[Table]) -> Table:
    if len(parts) == 1 and parts[0].name == name:
        return parts[0]
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    files = tuple(file for part in parts for file in part.files)
    has_splits = all(part.has_splits for part in parts)
    return _JoinedTable(name=name, parts=tuple(parts), has_splits=has_splits, notes=notes, files=files)


def _leave_images_encoded(feature: Any) -> None:
    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):  # a list
        _leave_images_encoded(feature.feature)


def _with_notes(table: Table, *notes: str) -> Table:
    return replace(table, notes=(*notes, *table.notes))


@dataclass(frozen=True, kw_only=True)
class _ArrowTable(Table):
    """Gives the rows of a `datasets.Dataset`."""

    dataset: Any

    def __post_init__(self) -> None:
        """`datasets` would fetch URLs to decode images, and name no row for a bad one. So we read them ourselves."""
        features = self.dataset.features
        for name, feature in features.items():
            if name.strip().lower() in IMAGE_COLUMNS or not isinstance(feature, datasets.Image):
                _leave_images_encoded(feature)
        self.dataset.info.features = datasets.Features(features)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        return self.dataset[index]

    def __iter__(self) -> Iterator[Row]:
        size = rows_per_batch(ROWS_PER_BATCH, self.dataset.data.num_rows, self.dataset.data.nbytes)
        batches = self.dataset.with_format("arrow").iter(size)  # far quicker than the dataset's own iterator
        for number, batch in enumerate(batches):
            self._check_sizes(batch, start=number * size)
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
class _TextTable(Table):
    """Gives the rows of text files and workbooks, from the blocks that `cached_rows` writes."""

    dataset: Any

    def __len__(self) -> int:
        if len(self.dataset) == 0:
            return 0
        last = len(self.dataset) - 1  # every block before it is full
        return last * ROWS_PER_BLOCK + len(self._block(last))

    def __getitem__(self, index: int) -> Row:
        number, offset = divmod(index, ROWS_PER_BLOCK)
        _, row = self._block(number)[offset]
        return row

    def __iter__(self) -> Iterator[Row]:
        for block in self.dataset.data["block"]:
            for _, row in unpacked(block.as_py()):
                yield row

    def place(self, index: int) -> str:
        """Give the row's file, and its line there."""
        number, offset = divmod(index, ROWS_PER_BLOCK)
        place, _ = self._block(number)[offset]
        return place

    def _block(self, number: int) -> list[Any]:
        return unpacked(self.dataset.data["block"][number].as_py())


@dataclass(frozen=True, kw_only=True)
class _PartTable(Table):
    """Gives a run of a table's rows."""

    table: Table
    rows: range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.table[self.rows[index]]

    def __iter__(self) -> Iterator[Row]:
        return islice(self.table, self.rows.start, self.rows.stop)

    def place(self, index: int) -> str:
        return self.table.place(self.rows[index])

    def folder_of(self, index: int) -> Path:
        return self.table.folder_of(self.rows[index])


@dataclass(frozen=True, kw_only=True)
class _JoinedTable(Table):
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

    def folder_of(self, index: int) -> Path:
        """That of the part that the row comes from."""
        part, offset = self._locate(index)
        return part.folder_of(offset)

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self.parts), initial=0))

    def _locate(self, index: int) -> tuple[Table, int]:
        number = bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]
