"""Reads a sheet of an Excel workbook. Its cells become text, as they do in a CSV file."""

import datetime
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gspo_trainer.data.sources.delimited import (
    OPENING_ROWS,
    PlacedCells,
    column_names,
    filled,
    has_usual_column,
    header_position,
    named_rows,
)
from gspo_trainer.data.sources.reading import Notes, PlacedRows, listed
from gspo_trainer.errors import UserError, summary

CHANGES_THE_NUMBER = re.compile(r"%|\?/|^00")  # formats that show 0.5 as 50% or 1/2, or 7 as 007


def workbook_rows(path: Path, notes: Notes) -> PlacedRows:
    """Read the first sheet that has a usual column, or else the first that is not empty."""
    try:
        with closing(_load(path, results=True)) as results, closing(_load(path, results=False)) as formulas:
            sheet = _choose_sheet(path, results, notes)
            if sheet is not None:
                yield from _sheet_rows(_placed_cells(path, sheet, formulas[sheet.title], notes), notes)
    except UserError:
        raise
    except Exception as error:  # a damaged workbook fails in the zip reader, the XML parser or openpyxl itself
        raise UserError(f"Cannot read {path} as a workbook ({summary(error)}). Save it again, or as .csv.") from None


def _load(path: Path, results: bool) -> Any:
    import openpyxl  # slow to import, and few runs need it

    workbook = openpyxl.load_workbook(path, read_only=True, data_only=results)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs state too small a size, which would cut rows off
    return workbook


def _choose_sheet(path: Path, workbook: Any, notes: Notes) -> Any:
    candidates = []
    for sheet in workbook.worksheets:
        rows = (list(map(_as_text, values)) for values in sheet.iter_rows(values_only=True))
        opening = list(islice(filter(filled, rows), OPENING_ROWS))
        if opening:
            is_hidden = sheet.sheet_state != "visible"
            is_unfamiliar = not has_usual_column(opening[header_position(opening)])
            candidates.append(((is_hidden, is_unfamiliar), sheet))
    if not candidates:
        return None
    _, chosen = min(candidates, key=lambda candidate: candidate[0])
    others = [sheet.title for _, sheet in candidates if sheet is not chosen]
    if others:
        notes.add(str(path), f"read the sheet '{chosen.title}', and left out the others: {listed(others)}.")
    return chosen


def _placed_cells(path: Path, results: Any, formulas: Any, notes: Notes) -> Iterator[PlacedCells]:
    for number, (row, formula_row) in enumerate(zip(results.iter_rows(), formulas.iter_rows(), strict=True), 1):
        place = f"{path}, sheet '{results.title}', row {number}"
        for cell, formula in zip(row, formula_row, strict=True):
            _check_cell(place, cell, formula, notes)
        cells = [_as_text(cell.value) for cell in row]
        if filled(cells):
            yield place, cells


def _check_cell(place: str, cell: Any, formula: Any, notes: Notes) -> None:
    if cell.value is None:
        if formula.data_type == "f" and cell.data_type != "str":  # "str" marks a result that is empty text
            raise UserError(
                f"{place}: the formula in {formula.coordinate} has no stored result. "
                "Open the workbook in a spreadsheet program and save it, or store the cell as text."
            )
    elif cell.data_type == "e":
        notes.add(place, "a cell holds an error such as #N/A, which is read as that text.")
    elif cell.is_date:
        notes.add(place, "a cell is stored as a date or a time, and is read in ISO form. Excel makes a date of 1/2.")
    elif cell.data_type == "n" and CHANGES_THE_NUMBER.search(cell.number_format):
        notes.add(place, "a number is read without its format: 50% and 1/2 as 0.5, and 007 as 7.")


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel shows, so 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_\n", "\n")  # how Excel stores a Windows line break


def _sheet_rows(rows: Iterator[PlacedCells], notes: Notes) -> PlacedRows:
    opening = list(islice(rows, OPENING_ROWS))
    width = max(len(cells) for _, cells in opening)
    position = header_position([_padded(cells, width) for _, cells in opening])
    names = column_names(*opening[position])

    def body() -> Iterator[PlacedCells]:
        for place, cells in chain(opening[position + 1 :], rows):
            if filled(cells[len(names) :]):
                notes.add(place, "left out a cell whose column has no name.")
            if filled(cells[: len(names)]):
                yield place, _padded(cells, len(names))

    return named_rows(opening[:position], names, body(), notes)


def _padded(cells: list[str], width: int) -> list[str]:
    """Add the empty cells at the end of a row, which a workbook does not store."""
    return cells + [""] * (width - len(cells))
