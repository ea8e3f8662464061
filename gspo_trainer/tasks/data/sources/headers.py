"""Finds the header among the first rows of a table, where people often put a title."""

import re
from collections.abc import Iterable, Sequence

OPENING_ROWS = 12  # how many rows that are not empty are searched
USUAL_COLUMNS = frozenset(
    ("prompt", "question", "problem", "instruction", "input", "query", "messages", "answer", "solution", "ground_truth")
)
COLUMN_NAME = re.compile(r"[^\W\d][\w.:/()%#-]*( [\w./()%#-]+){0,3}")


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
