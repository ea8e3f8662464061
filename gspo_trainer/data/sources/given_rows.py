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

TAG = "\0type"  # marks a value that JSON has no type for
TAGGED_SUFFIX = ".tagged.jsonl"  # of a file that has any
TYPES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}


def tagged(value: Any) -> Any:
    """In a form that JSON keeps whole: with its tuples, its sets, and its keys that are not text."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: tagged(item) for name, item in value.items()}
    if isinstance(value, Mapping):
        return {TAG: "dict", "items": [[tagged(name), tagged(item)] for name, item in value.items()]}
    if isinstance(value, set | frozenset):
        return {TAG: "set" if isinstance(value, set) else "frozenset", "items": sorted(map(tagged, value), key=repr)}
    if isinstance(value, tuple):
        return {TAG: "tuple", "items": list(map(tagged, value))}
    return list(map(tagged, value)) if isinstance(value, list) else value


def untagged(value: Any) -> Any:
    """The inverse."""
    if isinstance(value, dict) and TAG in value:
        return TYPES[value[TAG]](map(untagged, value["items"]))
    if isinstance(value, dict):
        return {name: untagged(item) for name, item in value.items()}
    return list(map(untagged, value)) if isinstance(value, list) else value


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
    suffix = ".parquet"
    try:
        if is_table and isinstance(rows, datasets.Dataset):
            rows.to_parquet(unfinished, batch_size=100)  # to choose that itself, it would look up its images' URLs
        elif is_table:
            rows.to_parquet(unfinished)
        else:
            suffix = TAGGED_SUFFIX if write_lines(rows, unfinished) else ".jsonl"
        with unfinished.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        target = folder / f"rows-{digest}{suffix}"
        if not target.exists():
            os.replace(unfinished, target)
        return target
    finally:
        unfinished.unlink(missing_ok=True)


def write_lines(rows: Iterable[Any], path: Path) -> bool:
    """Write JSONL, and return whether any value had to be tagged."""
    has_tags = False
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            try:
                line = json.dumps(tagged(row), default=_plain)
            except (TypeError, ValueError) as error:
                raise UserError(f"Row {number} of the data cannot be saved as JSON: {error}") from None
            has_tags |= json.dumps(TAG) in line
            file.write(line + "\n")
    return has_tags


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if isinstance(value, Image | Picture):
        return (value if isinstance(value, Picture) else Picture.of(value)).as_url()
    raise TypeError(f"it holds a {type(value).__name__}.")
