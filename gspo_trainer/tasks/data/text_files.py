"""Reads the rows of JSONL, JSON, CSV, TSV and text files, each with its place in the file.

Arrow's readers give a column one type, which turns `007` into 7, `7` into 7.0 and `2024-01-01`
into a timestamp. These readers keep every value as it was written.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from gspo_trainer.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any]]]
MAX_CELL_CHARACTERS = 1 << 30


def read_rows(path: Path) -> Rows:
    """Yield each row of a file after its place, such as "data.csv, line 3". The file's suffix decides its format."""
    prefix = f"{path}, "
    try:
        with path.open(encoding="utf-8-sig") as file:
            for place, row in READERS[path.suffix.lower()](file):
                yield prefix + place, row
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{path}, {error}") from None


def _text(file: TextIO) -> Rows:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield f"line {number}", {"prompt": line.rstrip()}


def _json_lines(file: TextIO) -> Rows:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                message = f"line {number}: not valid JSON ({error.msg}, column {error.colno})."
                if line.strip() in ("[", "{"):
                    message += " If the file is one JSON document, name it .json."
                raise ValueError(message) from None
            yield _require_object(f"line {number}", row)


def _json(file: TextIO) -> Rows:
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"line {error.lineno}: not valid JSON ({error.msg}).") from None
        file.seek(0)  # `Dataset.to_json` writes one object per line, whatever the file is called
        yield from _json_lines(file)
        return
    if not isinstance(document, list):
        document = [document]
    for number, row in enumerate(document, 1):
        yield _require_object(f"item {number}", row)


def _require_object(place: str, row: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(row, dict):
        raise ValueError(f'{place}: expected an object such as {{"prompt": "..."}}, but found {row!r:.60}.')
    return place, row


def _delimited(file: TextIO, usual_delimiter: str) -> Rows:
    delimiter, space_follows = _detect_delimiter(file, usual_delimiter)
    file.seek(0)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=space_follows, strict=True)
    header: list[str] = []
    lines_read = 0  # a quoted cell may span several lines
    try:
        for cells in reader:
            place = f"line {lines_read + 1}"
            lines_read = reader.line_num
            if not "".join(cells).strip():
                continue
            if not header:
                if cells[0] != "sep=":  # Excel's note of the delimiter
                    header = _header(place, cells)
                continue
            surplus_text = "".join(cells[len(header) :]).strip()
            if len(cells) < len(header) or surplus_text:
                raise ValueError(
                    f"{place}: {len(cells)} cells, but the header has {len(header)} ({', '.join(header)}). "
                    f"The header must come first, and a cell that holds {delimiter!r} must be in double quotes."
                )
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ValueError(
            f"line {lines_read + 1}: bad quoting ({error}). "
            'Put the whole cell in double quotes, and write each " in it as "".'
        ) from None


def _detect_delimiter(file: TextIO, usual_delimiter: str) -> tuple[str, bool]:
    """Find the delimiter, and whether a space follows it. Only the header decides: prompts are full of commas."""
    header = re.sub(r'"[^"]*"', "", _first_line_with_text(file))
    if "\t" in header:
        delimiter = "\t"
    else:
        candidates = [usual_delimiter, ",", ";", "|"]  # the first wins a tie
        delimiter = max(candidates, key=header.count)
    return delimiter, f"{delimiter} " in header


def _first_line_with_text(file: TextIO) -> str:
    for line in file:
        if line.strip():
            return line
    return ""


def _header(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"{place}: the header names the column '{name}' twice.")
    return names


READERS: dict[str, Callable[[TextIO], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": lambda file: _delimited(file, ","),
    ".tsv": lambda file: _delimited(file, "\t"),
    ".txt": _text,
}
