"""Opens any source of rows as a `Table`: files, a folder, a saved dataset, a dataset on the Hub, or a list of them."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import datasets
from datasets.exceptions import DatasetGenerationError

from gspo_trainer.data.sources.arrow import ArrowTable, JoinedTable, Table, TextTable, cached_rows, parquet_datasets
from gspo_trainer.data.sources.builtin import BUILTIN_DATA
from gspo_trainer.data.sources.folders import declared_subsets, folder_contents
from gspo_trainer.data.sources.reading import COMPRESSIONS, listed
from gspo_trainer.data.sources.text_files import SUFFIXES, format_suffix
from gspo_trainer.errors import UserError

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def open_table(
    path: str | list[str], split: str | None, subset: str | None = None, revision: str | None = None
) -> Table:
    """Open a source of rows, or join a list of them in its order.

    `split=None` asks for held-out data: the test or validation split, or the only one.
    """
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


def _from_list(paths: list[str], split: str | None, subset: str | None, revision: str | None) -> Table:
    if not paths:
        raise UserError("The list of data files is empty.")
    table = _joined(", ".join(paths), [open_table(path, split, subset, revision) for path in paths])
    times_read = Counter(file.resolve() for file in table.files)
    repeated = [file for file, count in times_read.items() if count > 1]
    if repeated:
        return _with_notes(table, f"These files are listed more than once, so their rows repeat: {listed(repeated)}.")
    return table


def _open(path: str, split: str | None, subset: str | None, revision: str | None) -> Table:
    local = Path(path)
    if path in BUILTIN_DATA:
        return ArrowTable(name=path, dataset=datasets.Dataset.from_list(list(BUILTIN_DATA[path]())))
    if local.is_file():
        return _from_files(path, [local])
    if (local / "state.json").exists() or (local / "dataset_dict.json").exists():
        return _from_saved_dataset(path, split)
    if local.is_dir():
        return _from_folder(path, split, subset)
    if glob.has_magic(path):
        return _from_glob(path)
    if format_suffix(local) in SUFFIXES or not HUB_ID.fullmatch(path):
        raise UserError(f"There is no file or folder {path}")
    return _from_hub(path, split, subset, revision)


def _from_saved_dataset(path: str, split: str | None) -> Table:
    saved = datasets.load_from_disk(path)
    saved.reset_format()  # a saved format would turn cells into tensors
    if isinstance(saved, dict):
        split = _choose_split(path, list(saved), split)
        return ArrowTable(name=path, dataset=saved[split], has_splits=True)
    return ArrowTable(name=path, dataset=saved)


def _from_folder(path: str, split: str | None, subset: str | None) -> Table:
    folder = Path(path)
    subsets = declared_subsets(folder)
    notes = []
    if subset and not subsets:
        if (folder / subset).is_dir():
            return _open(str(folder / subset), split, subset=None, revision=None)
        notes.append(f"{path} has no subset '{subset}', so the whole folder is read.")
    contents = folder_contents(folder, subsets, subset)
    notes += contents.notes
    try:
        split = _choose_split(path, list(contents.files_by_split), split)
    except UserError as error:
        raise UserError(" ".join([str(error), *contents.notes])) from None
    table = _from_files(path, contents.files_by_split[split])
    return _with_notes(replace(table, has_splits=True), *notes)


def _from_glob(pattern: str) -> Table:
    # The part that exists is a name and no pattern, even if it is `dir[1]`.
    root = next(parent for parent in Path(pattern).parents if parent.is_dir())
    names = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True)
    matches = sorted({root / name for name in names})
    files = [match for match in matches if not match.is_dir()]
    if not files:
        raise UserError(f"No file matches {pattern}")
    table = _from_files(pattern, files)

    accounted_for = set(files)
    for file in files:
        accounted_for.update(file.parents)
    folders = [match for match in matches if match not in accounted_for]
    if folders:
        return _with_notes(table, f"{pattern}: left out the folders {listed(folders)}. Write ** to look inside them.")
    return table


def _from_hub(path: str, split: str | None, subset: str | None, revision: str | None) -> Table:
    if not split:
        present = datasets.get_dataset_split_names(path, subset, revision=revision)
        split = _choose_split(path, present, wanted=None)
    dataset = datasets.load_dataset(path, subset, split=split, revision=revision)
    return ArrowTable(name=path, dataset=dataset, has_splits=True)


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
    unreadable = [file for file in files if format_suffix(file) not in SUFFIXES]
    if unreadable:
        raise UserError(
            f"Cannot read {listed(unreadable)}: a data file's name must end in {', '.join(SUFFIXES)}. "
            f"A text file's may also have {', '.join(COMPRESSIONS)} after that."
        )
    parts: list[Table] = []
    for is_parquet, neighbours in groupby(files, key=lambda file: format_suffix(file) == ".parquet"):
        if is_parquet:
            parts += _parquet_tables(tuple(neighbours))
        else:
            parts.append(_text_table(name, tuple(neighbours)))
    return _joined(name, parts)


def _parquet_tables(files: tuple[Path, ...]) -> list[Table]:
    tables: list[Table] = []
    for file, dataset in zip(files, parquet_datasets(files), strict=True):
        tables.append(ArrowTable(name=str(file), dataset=dataset, files=(file,)))
    return tables


def _text_table(name: str, files: tuple[Path, ...]) -> Table:
    dataset, notes = cached_rows(files)
    return TextTable(name=name, dataset=dataset, notes=tuple(notes), files=files)


def _joined(name: str, parts: Sequence[Table]) -> Table:
    if len(parts) == 1 and parts[0].name == name:
        return parts[0]
    notes: list[str] = []
    files: list[Path] = []
    for part in parts:
        notes += part.notes
        files += part.files
    has_splits = all(part.has_splits for part in parts)
    return JoinedTable(name=name, parts=tuple(parts), has_splits=has_splits, notes=tuple(notes), files=tuple(files))


def _with_notes(table: Table, *notes: str) -> Table:
    return replace(table, notes=(*notes, *table.notes))
