"""The formats of data files: `READERS`, at the end, has a function for each suffix but .parquet.

Arrow's readers give a column one type, which turns `007` into 7, `7` into 7.0 and `2024-01-01`
into a timestamp. These readers keep every value as it was written.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gspo_trainer.data.sources.delimited import (
    OpeningLine,
    are_column_names,
    delimited_rows,
    filled,
    has_usual_column,
    header_position,
    opening_lines,
    plain_name,
)
from gspo_trainer.data.sources.reading import COMPRESSIONS, Notes, PlacedRows, listed, open_text, read_lines
from gspo_trainer.data.sources.workbooks import workbook_rows
from gspo_trainer.errors import UserError


def read_rows(path: Path, notes: Notes | None = None) -> PlacedRows:
    """Yield each row of a file after its place, such as "data.csv, line 3". What is skipped is added to `notes`."""
    return READERS[format_suffix(path)](path, notes or Notes())


def format_suffix(path: Path) -> str:
    """Give the suffix that decides a file's format, which is .jsonl for data.jsonl.gz."""
    suffix = path.suffix.lower()
    inner_suffix = Path(path.stem).suffix.lower()
    if suffix in COMPRESSIONS and inner_suffix in TEXT_READERS:
        return inner_suffix
    return suffix


def _json_lines_rows(path: Path, notes: Notes) -> PlacedRows:
    """Read a file that has one object per line."""
    prefix = f"{path}, line "
    decode = json.JSONDecoder().decode  # `json.loads` would look at its options for every row
    for number, line in enumerate(read_lines(path), 1):
        line = line.removeprefix("\ufeff")  # each of several joined files may bring a byte-order mark
        if not line.strip():
            continue
        place = f"{prefix}{number}"
        try:
            row = decode(line)
        except json.JSONDecodeError as error:
            message = f"{place}: not valid JSON ({error.msg}, column {error.colno})."
            if line.strip() in ("[", "{"):
                message += " If the file is one JSON document, name it .json."
            raise UserError(message) from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{place}: cannot read the JSON ({error}).") from None
        if not isinstance(row, dict):
            raise _not_an_object(place, row)
        yield place, row


def _json_rows(path: Path, notes: Notes) -> PlacedRows:
    """Read a file that is one JSON document."""
    with open_text(path) as file:
        text = file.read()
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `Dataset.to_json` writes one object per line, whatever the file is called
            return _json_lines_rows(path, notes)
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: cannot read the JSON ({error}).") from None
    if isinstance(document, dict):
        return _placed_items(path, _items_of_object(path, document, notes))
    if isinstance(document, list):
        return _placed_items(path, document)
    raise _not_an_object(f"{path}, item 1", document)


def _placed_items(path: Path, items: list[Any]) -> PlacedRows:
    prefix = f"{path}, item "
    for number, item in enumerate(items, 1):
        place = f"{prefix}{number}"
        if not isinstance(item, dict):
            raise _not_an_object(place, item)
        yield place, item


def _items_of_object(path: Path, document: dict[str, Any], notes: Notes) -> list[Any]:
    """Find the rows in an object that wraps a list of them, that holds columns, or that is the only row."""
    if _holds_columns(document):
        labels = next(iter(document.values()))
        return [{name: column[label] for name, column in document.items()} for label in labels]
    keys = [key for key, value in document.items() if _is_list_of_rows(value)]
    if not keys or has_usual_column(document):
        return [document]
    if "data" in keys:
        keys = ["data"]
    if len(keys) > 1:
        raise UserError(f"{path} holds several lists of rows ({listed(keys)}). Save each in a file of its own.")
    others = [key for key in document if key not in keys]
    if others:
        notes.add(str(path), f"read the rows under '{keys[0]}', and left out the other keys: {listed(others)}.")
    return document[keys[0]]


def _is_list_of_rows(value: Any) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    is_chat = value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"}
    return not is_chat


def _holds_columns(document: dict[str, Any]) -> bool:
    """Recognize what pandas writes by default: {"prompt": {"0": ..., "1": ...}, "answer": {"0": ..., "1": ...}}."""
    columns = list(document.values())
    if not columns or not all(isinstance(column, dict) for column in columns):
        return False
    labels = columns[0].keys()
    return all(map(str.isdigit, labels)) and all(column.keys() == labels for column in columns)


def _not_an_object(place: str, value: Any) -> UserError:
    return UserError(f'{place}: expected an object such as {{"prompt": "..."}}, but found {value!r:.60}.')


def _txt_rows(path: Path, notes: Notes) -> PlacedRows:
    opening = opening_lines(path, usual_delimiter="\t")
    if opening and _is_table(opening):
        return delimited_rows(path, notes, usual_delimiter="\t")
    if opening and all("\t" in line.text.strip() for line in opening):
        notes.add(str(path), "its lines have tabs but no header, so each whole line is read as a prompt.")
    return _one_prompt_per_line(path)


def _is_table(opening: list[OpeningLine]) -> bool:
    """Tell whether a .txt file has a header, as one that a spreadsheet saved does."""
    if plain_name(opening[0].text) == "prompt":
        return True
    header, *body = opening[header_position([line.cells for line in opening]) :]
    names = filled(header.cells)
    if len(names) < 2 or not are_column_names(names):
        return False
    if header.delimiter != "\t":
        return has_usual_column(names) and " " not in header.text  # "Think, answer" is a prompt
    if has_usual_column(names):
        return True
    tab_counts = {line.text.count("\t") for line in body}
    return " " not in header.text and tab_counts == {header.text.count("\t")}


def _one_prompt_per_line(path: Path) -> PlacedRows:
    prefix = f"{path}, line "
    for number, line in enumerate(read_lines(path), 1):
        if prompt := line.rstrip():
            yield f"{prefix}{number}", {"prompt": prompt}


# To add a format, write a function that yields (place, row) with values that JSON could hold, and list it here.
# Folders, globs and the cache then take it, and so does compression if it is among the text readers.
Reader = Callable[[Path, Notes], PlacedRows]
TEXT_READERS: dict[str, Reader] = {
    ".jsonl": _json_lines_rows,
    ".ndjson": _json_lines_rows,
    ".json": _json_rows,
    ".csv": partial(delimited_rows, usual_delimiter=","),
    ".tsv": partial(delimited_rows, usual_delimiter="\t"),
    ".txt": _txt_rows,
}
READERS: dict[str, Reader] = TEXT_READERS | {".xlsx": workbook_rows, ".xlsm": workbook_rows}
SUFFIXES = (*READERS, ".parquet")
