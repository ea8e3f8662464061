"""Any source of rows as a `Table`: an Arrow dataset mapped from disk, whose rows become objects only when read."""

import glob
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from datasets.exceptions import DatasetGenerationError

from gspo_trainer.data.arithmetic import arithmetic_rows
from gspo_trainer.data.text_files import READERS, read_rows
from gspo_trainer.errors import UserError

BUILTIN = "builtin:arithmetic"
SUFFIXES = (*READERS, ".parquet")
CACHE_VERSION = 1  # raise it when the text readers change what they give


@dataclass(frozen=True)
class Table:
    name: str
    dataset: Any
    as_json: bool = False  # each row is kept as JSON text, beside its place in its file

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.dataset[index]
        return json.loads(row["json"]) if self.as_json else row

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.dataset.with_format("arrow").iter(1000):
            yield from map(json.loads, batch["json"].to_pylist()) if self.as_json else self._decoded(batch)

    def _decoded(self, batch: Any) -> list[dict[str, Any]]:
        columns = self.dataset.features.decode_batch(batch.to_pydict())
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def place(self, index: int) -> str:
        return self.dataset[index]["place"] if self.as_json else f"{self.name}, row {index + 1}"


def open_table(path: str, split: str | None, subset: str | None = None, revision: str | None = None) -> Table:
    """`split=None` asks for held-out data: the test or validation split, or the only one."""
    try:
        table = _open(path, split, subset, revision)
    except DatasetGenerationError as error:
        cause = error.__cause__
        raise (cause if isinstance(cause, UserError) else UserError(f"Cannot read {path}: {cause}")) from None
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
        return Table(path, saved[_choose_split(path, list(saved), split)] if isinstance(saved, dict) else saved)
    if local.is_dir():
        by_split = datasets.load_dataset_builder(path, subset).config.data_files
        return _from_files(path, [Path(file) for file in by_split[_choose_split(path, list(by_split), split)]])
    if re.search(r"[*?[]", path):
        return _from_files(path, sorted(map(Path, glob.glob(path, recursive=True))))
    if local.suffix.lower() in SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        raise UserError(f"There is no file or folder {path}")
    split = split or _choose_split(path, datasets.get_dataset_split_names(path, subset, revision=revision), None)
    return Table(path, datasets.load_dataset(path, subset, split=split, revision=revision))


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
        return Table(name, datasets.Dataset.from_parquet([glob.escape(str(file)) for file in files]))
    if not suffixes <= READERS.keys():
        raise UserError(
            f"Cannot read {name} ({', '.join(sorted(suffixes))}): data files must all be .parquet, "
            f"or all among {', '.join(READERS)}."
        )
    if not any(next(read_rows(file), None) for file in files):
        raise UserError(f"{name} has no rows.")
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    dataset = datasets.Dataset.from_generator(
        _json_rows,
        features=datasets.Features(place=datasets.Value("string"), json=datasets.Value("large_string")),
        gen_kwargs={"files": tuple(files)},
        fingerprint=hashlib.sha256(repr((CACHE_VERSION, stamps)).encode()).hexdigest()[:32],
    )
    return Table(name, dataset, as_json=True)


def _json_rows(files: tuple[Path, ...]) -> Iterator[dict[str, str]]:
    for file in files:
        for place, row in read_rows(file):
            yield {"place": place, "json": json.dumps(row)}
