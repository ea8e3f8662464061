"""Reads CSV and TSV files. Every value stays the text that was written.

People often put a title above the header, or join files. Finding the header and naming the cells serve workbooks too.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gspo_trainer.data.sources import reading
from gspo_trainer.data.sources.reading import Notes, PlacedRows, read_lines
from gspo_trainer.errors import UserError

OPENING_ROWS = 12  # how many rows that are not empty are searched
USUAL_COLUMNS = frozenset(
    ("prompt", "question", "problem", "instruction", "input", "query", "messages", "answer", "solution", "ground_truth")
)
COLUMN_NAME = re.compile(r"[^\W\d][\w.:/()%#-]*( [\w./()%#-]+){0,3}")
CODE_FENCE = "```"
MAX_PADDING = 40  # spaces and quotes around a name in a repeated header
QUOTING_ADVICE = 'Put the whole cell in double quotes, and write each " in it as "".'
EXCELS_DELIMITER_NOTE = re.compile(r"sep=([,;|\t])[,;|\t]*\s*")
PlacedCells = tuple[str, list[str]]  # a place, such as "data.csv, line 3", and the cells found there


class OpeningLine(NamedTuple):
    """Holds one of a file's first lines, split as it would be if it were the header."""

    number: int
    text: str
    delimiter: str
    cells: list[str]


def delimited_rows(path: Path, notes: Notes, usual_delimiter: str) -> PlacedRows:
    """Read a table of text. Only its header decides the delimiter, because prompts are full of commas."""
    opening = opening_lines(path, usual_delimiter)
    if not opening:
        return iter(())
    position = header_position([line.cells for line in opening])
    titles = [(f"{path}, line {line.number}", line.cells) for line in opening[:position]]
    splitter = _Splitter(path, opening[position], notes)
    return named_rows(titles, splitter.names, splitter.body, notes)


def opening_lines(path: Path, usual_delimiter: str) -> list[OpeningLine]:
    """Read the first lines that have text, among which the header must be."""
    csv.field_size_limit(reading.MAX_ROW_SIZE)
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


def header_position(rows: Sequence[list[str]]) -> int:
    """Give the header's index among the opening rows. It is 0 unless the rows above a later one are plainly a title."""
    if not rows or has_usual_column(rows[0]):
        return 0
    for position in range(1, len(rows)):
        if not _is_title(rows[position - 1]):
            break
        if _is_header_below_title(rows, position):
            return position
    return 0


def has_usual_column(names: Iterable[str]) -> bool:
    """Tell whether any of the names is one that datasets commonly give to a prompt or an answer."""
    return any(plain_name(name) in USUAL_COLUMNS for name in names)


def are_column_names(cells: list[str]) -> bool:
    """Tell whether every cell with text could name a column: a few words, and no number or question."""
    return all(COLUMN_NAME.fullmatch(cell.strip()) for cell in filled(cells))


def filled(cells: list[str]) -> list[str]:
    """Leave out the cells that have no text."""
    return [cell for cell in cells if cell.strip()]


def plain_name(cell: str) -> str:
    """Drop a name's letter case and padding. Where files were joined, it may also have a byte-order mark."""
    return cell.strip(' \t\ufeff"').casefold()


def column_names(place: str, cells: list[str]) -> list[str]:
    """Read a header, up to its last name. A column with no name is given as ""."""
    names = [cell.strip().removeprefix("\ufeff") for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise UserError(f"{place}: the header names the column '{name}' twice.")
    return names


def named_rows(titles: list[PlacedCells], names: list[str], body: Iterable[PlacedCells], notes: Notes) -> PlacedRows:
    """Yield the rows below a header, without its repeats or those of the title. Cells past the last name are unused."""
    for place, _ in titles:
        notes.add(place, "skipped a title above the header.")
    title_texts = [filled(cells) for _, cells in titles]
    name_of = {plain_name(name): name for name in names}
    openings = set(name_of)  # only a row that opens with one of these needs a closer look
    for _, cells in titles:
        openings.add(plain_name(cells[0]))
        if cells[0].startswith(CODE_FENCE):  # a table copied from a chat ends with a fence too
            openings.add(CODE_FENCE)
            title_texts.append([CODE_FENCE])
    longest_opening = max(map(len, openings)) + MAX_PADDING

    for place, cells in body:  # this may run millions of times
        if len(cells[0]) <= longest_opening and plain_name(cells[0]) in openings:
            if filled(cells) in title_texts:
                notes.add(place, "skipped a repeated title.")
                continue
            plain_cells = list(map(plain_name, cells))
            if sorted(filled(plain_cells)) == sorted(map(plain_name, filled(names))):
                notes.add(place, "skipped a repeated header.")
                if filled(plain_cells) != list(map(plain_name, filled(names))):  # joined files may differ in order
                    names = column_names(place, [name_of.get(cell, "") for cell in plain_cells])
                continue
        if len(cells) < len(names):
            notes.add(place, "the row has fewer cells than the header, so its last columns are read as empty.")
            cells = cells + [""] * (len(names) - len(cells))
        row = dict(zip(names, cells))  # noqa: B905 (a keyword makes this call much slower)
        if "" in row:
            del row[""]
            for name, cell in zip(names, cells, strict=False):
                if not name and cell.strip():
                    notes.add(place, "left out a cell whose column has no name.")
        yield place, row


def _is_title(cells: list[str]) -> bool:
    first, *others = filled(cells)
    is_comment = first.startswith("#")
    is_label = first.rstrip().endswith(":")
    is_prose = all(cell.startswith(" ") for cell in others)  # one cell, or a sentence that was split at its commas
    return is_comment or is_label or is_prose


def _is_header_below_title(rows: Sequence[list[str]], position: int) -> bool:
    cells = rows[position]
    if not are_column_names(cells):
        return False
    has_several_names = len(filled(cells)) > 1
    top = filled(rows[0])
    top_is_a_phrase = " " in top[0].strip()  # one word is more likely the header of a table with one column
    if has_usual_column(cells):
        return has_several_names or top_is_a_phrase

    # With unfamiliar names, the table's shape must bear the guess out.
    next_rows = rows[position + 1 :]
    same_shape = bool(next_rows) and all(len(row) == len(cells) for row in next_rows)
    return len(top) == 1 and top_is_a_phrase and not _is_title(cells) and same_shape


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
            raise reading.row_too_large(place) from None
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
