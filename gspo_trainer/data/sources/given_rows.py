"""Saves rows that were given from Python as a file, so that every rank and every later command can read them."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image

from gspo_trainer.errors import UserError
from gspo_trainer.pictures import Picture


def holds_rows(value: Any) -> bool:
    """Whether the value of `data.path` is the data itself, and not a path or a list of paths."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) for item in value)
    return isinstance(value, Iterable) and not isinstance(value, str)


def saved_rows(rows: Any) -> Path:
    """The file in the `datasets` cache that holds the rows. Its name follows from them, so that a run can resume."""
    import datasets  # slow to import

    if isinstance(rows, Mapping):
        raise UserError(f"The data must be a list of rows or one split, not a mapping of {', '.join(map(str, rows))}.")
    folder = Path(datasets.config.HF_DATASETS_CACHE, "gspo_trainer", "given").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{secrets.token_hex(8)}.partial"
    has_transform = isinstance(rows, datasets.Dataset) and rows.format["type"] == "custom"  # parquet would skip it
    is_table = hasattr(rows, "to_parquet") and not has_transform
    try:
        if is_table and isinstance(rows, datasets.Dataset):
            rows.to_parquet(unfinished, batch_size=100)  # to choose that itself, it would look up its images' URLs
        elif is_table:
            rows.to_parquet(unfinished)
        else:
            _write_lines(rows, unfinished)
        with unfinished.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        target = folder / f"rows-{digest}.{'parquet' if is_table else 'jsonl'}"
        if not target.exists():
            os.replace(unfinished, target)
        return target
    finally:
        unfinished.unlink(missing_ok=True)


def _write_lines(rows: Iterable[Any], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            try:
                file.write(json.dumps(row, default=_plain) + "\n")
            except (TypeError, ValueError) as error:
                raise UserError(f"Row {number} of the data cannot be saved as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if isinstance(value, Image):
        return Picture.of(value).as_url()
    raise TypeError(f"it holds a {type(value).__name__}.")
