"""Reads the rows of any data file but parquet, each with its place in the file.

Arrow's readers give a column one type, which turns `007` into 7, `7` into 7.0 and `2024-01-01`
into a timestamp. These readers keep every value as it was written.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from gspo_trainer.tasks.data.sources.decoding import COMPRESSIONS, read_lines
from gspo_trainer.tasks.data.sources.delimited import OpeningLine, delimited_rows, opening_lines
from gspo_trainer.tasks.data.sources.grids import PlacedRows
from gspo_trainer.tasks.data.sources.headers import (
    are_column_names,
    filled,
    has_usual_column,
    header_position,
    plain_name,
)
from gspo_trainer.tasks.data.sources.json_files import json_lines_rows, json_rows
from gspo_trainer.tasks.data.sources.notes import Notes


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


def _workbook_rows(path: Path, notes: Notes) -> PlacedRows:
    from gspo_trainer.tasks.data.sources.workbooks import (
        workbook_rows,  # few runs need openpyxl, which is slow to import
    )

    return workbook_rows(path, notes)


Reader = Callable[[Path, Notes], PlacedRows]
TEXT_READERS: dict[str, Reader] = {
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
    ".json": json_rows,
    ".csv": partial(delimited_rows, usual_delimiter=","),
    ".tsv": partial(delimited_rows, usual_delimiter="\t"),
    ".txt": _txt_rows,
}
READERS: dict[str, Reader] = TEXT_READERS | {".xlsx": _workbook_rows, ".xlsm": _workbook_rows}
SUFFIXES = (*READERS, ".parquet")
