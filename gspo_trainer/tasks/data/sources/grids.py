"""Turns the cells of a CSV file or a sheet into rows, by naming them after the header."""

from collections import Counter
from collections.abc import Iterable, Iterator

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.sources.headers import filled, plain_name
from gspo_trainer.tasks.data.sources.notes import Notes

PlacedCells = tuple[str, list[str]]  # a place, such as "data.csv, line 3", and the cells found there
PlacedRows = Iterator[tuple[str, Row]]
CODE_FENCE = "```"
MAX_PADDING = 40  # spaces and quotes around a name in a repeated header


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
            _note_unnamed_cells(place, names, cells, notes)
        yield place, row


def _note_unnamed_cells(place: str, names: list[str], cells: list[str], notes: Notes) -> None:
    for name, cell in zip(names, cells, strict=False):
        if not name and cell.strip():
            notes.add(place, "left out a cell whose column has no name.")
