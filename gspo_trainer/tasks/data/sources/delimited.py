"""Reads CSV and TSV files. Every value stays the text that was written."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.sources import limits
from gspo_trainer.tasks.data.sources.decoding import read_lines
from gspo_trainer.tasks.data.sources.grids import PlacedCells, PlacedRows, column_names, named_rows
from gspo_trainer.tasks.data.sources.headers import OPENING_ROWS, filled, header_position
from gspo_trainer.tasks.data.sources.notes import Notes

QUOTING_ADVICE = 'Put the whole cell in double quotes, and write each " in it as "".'
EXCELS_DELIMITER_NOTE = re.compile(r"sep=([,;|\t])[,;|\t]*\s*")


class OpeningLine(NamedTuple):
    """Holds one of a file's first lines, split as it would be if it were the header."""

    number: int
    text: str
    delimiter: str
    cells: list[str]


def opening_lines(path: Path, usual_delimiter: str) -> list[OpeningLine]:
    """Read the first lines that have text, among which the header must be."""
    csv.field_size_limit(limits.MAX_ROW_SIZE)
    lines: list[OpeningLine] = []
    stated_delimiter = None
    for number, text in enumerate(read_lines(path), 1):
        if not lines and (match := EXCELS_DELIMITER_NOTE.fullmatch(text)):
            stated_delimiter = match[1]
            continue
        start = text[:100_000].rstrip("\n")  # enough for any header, and a huge row is not split twice
        delimiter = stated_delimiter or _likeliest_delimiter(start, usual_delimiter)
        cells = next(csv.reader([start], delimiter=delimiter))
        if filled(cells):
            lines.append(OpeningLine(number, start, delimiter, cells))
        if len(lines) == OPENING_ROWS:
            break
    return lines


def delimited_rows(path: Path, notes: Notes, usual_delimiter: str) -> PlacedRows:
    """Read a table of text. Only its header decides the delimiter, because prompts are full of commas."""
    opening = opening_lines(path, usual_delimiter)
    if not opening:
        return iter(())
    position = header_position([line.cells for line in opening])
    titles = [(f"{path}, line {line.number}", line.cells) for line in opening[:position]]
    splitter = _Splitter(path, opening[position], notes)
    return named_rows(titles, splitter.names, splitter.body, notes)


def _likeliest_delimiter(line: str, usual_delimiter: str) -> str:
    unquoted = _without_quoted_text(line)
    if "\t" in unquoted:
        return "\t"
    candidates = [usual_delimiter, ",", ";", "|"]  # the first wins a tie
    return max(candidates, key=unquoted.count)


def _without_quoted_text(line: str) -> str:
    return re.sub(r'"[^"]*"', "", line)


class _Splitter:
    """Splits a file into cells from its header on, and watches for quotes that were meant as text."""

    def __init__(self, path: Path, header: OpeningLine, notes: Notes) -> None:
        self._path = path
        self._header = header
        self._notes = notes
        self._delimiter = header.delimiter
        self._space_follows = f"{header.delimiter} " in _without_quoted_text(header.text)
        self._last_line = ""
        self._width = 0  # the number of the header's cells, with or without a name
        self.names: list[str] = []
        self.body = self._records()
        place, cells = next(self.body)
        self._width = len(cells)
        self.names = column_names(place, cells)

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(read_lines(self._path), 1):
            if number < self._header.number:
                line = "\n"  # a title need not be well-formed, but it still counts as a line
            self._last_line = line
            yield line

    def _records(self) -> Iterator[PlacedCells]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=self._space_follows, strict=True)
        prefix = f"{self._path}, line "
        while True:
            number = reader.line_num + 1
            place = f"{prefix}{number}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = self._cells_as_typed(place, error, on_one_line=reader.line_num == number)
            if not cells or (not cells[0].strip() and not filled(cells)):  # the first cell nearly always settles it
                continue
            if self.names and (len(cells) != len(self.names) or reader.line_num != number):
                self._check_shape(place, cells)
            yield place, cells

    def _cells_as_typed(self, place: str, error: csv.Error, on_one_line: bool) -> list[str]:
        """Split a line whose quotes are text, as in `"To be" is from which play?`. Many TSV files know no quoting."""
        if "field limit" in str(error):
            raise limits.row_too_large(place) from None
        cells = self._last_line.rstrip("\n").split("\t")
        text_follows_quote = on_one_line and "expected after" in str(error)
        if self._delimiter != "\t" or not text_follows_quote or len(cells) != self._width:
            raise UserError(f"{place}: bad quoting ({error}). {QUOTING_ADVICE}") from None
        self._notes.add(place, "read as typed, with its quotes. In other rows, quotes around a whole cell are removed.")
        return cells

    def _check_shape(self, place: str, cells: list[str]) -> None:
        if filled(cells[len(self.names) :]):
            raise UserError(
                f"{place}: {len(cells)} cells, but the header has {len(self.names)} ({', '.join(self.names)}). "
                f"A cell that holds {self._delimiter!r} must be in double quotes."
            )
        if not self._header.text.startswith('"'):  # whoever quotes the header means the other quotes too
            self._check_for_merged_rows(place, cells)

    def _check_for_merged_rows(self, place: str, cells: list[str]) -> None:
        """Catch a quote that was left open and closed by chance, as by `6"`. That is well-formed, yet joins rows."""
        if any('"' in cell and "\n" in cell for cell in cells):  # a doubled quote shows that the quoting is meant
            return
        lines = filled(self._delimiter.join(cells).split("\n"))
        whole_rows = sum(map(self._could_be_a_row, lines))
        is_short = len(cells) < len(self.names)
        if self._delimiter == "\t":
            is_refused = whole_rows == len(lines) and (is_short or whole_rows > 1)
        else:  # a cell such as "It costs $1,000.\nWhat is half?" is too common to refuse
            is_refused = is_short and whole_rows > 1
        if is_refused:
            raise UserError(
                f"{place}: a quote opens here and joins what look like separate cells or rows. If the quote is part "
                f"of the text: {QUOTING_ADVICE} If it is all one cell, put the header's names in double quotes too."
            )
        if whole_rows > 1 and 2 * whole_rows > len(lines):
            self._notes.add(
                place, "a quoted cell spans lines that look like rows of their own. Check that no quote was left open."
            )

    def _could_be_a_row(self, line: str) -> bool:
        cells = line.split(self._delimiter)
        is_indented = not cells[0].strip()
        return len(self.names) <= len(cells) <= self._width and not is_indented and not self._is_prose(cells)

    def _is_prose(self, cells: list[str]) -> bool:
        if self._space_follows or self._delimiter == "\t":
            return False
        return any(cell.startswith(" ") for cell in cells[1:])
