"""What the readers of all formats share: a file's text, the limit on a row's size, and notes for the user."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from gspo_trainer.data.columns import Row
from gspo_trainer.errors import UserError

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
# In characters, or in bytes for Arrow data. It is this high because code datasets keep whole test suites in one cell.
MAX_ROW_SIZE = 250_000_000
MAX_NAMES_SHOWN = 10
PlacedRows = Iterator[tuple[str, Row]]  # each row after its place, such as "data.csv, line 3"


class Notes:
    """What the readers skip or fill in: one sentence for each kind of finding, however many rows it concerns."""

    def __init__(self) -> None:
        self._first_places: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, place: str, finding: str) -> None:
        """Record a finding, such as "skipped a repeated header.", and where it was made."""
        self._first_places.setdefault(finding, place)
        self._counts[finding] += 1

    def sentences(self) -> list[str]:
        """Give each finding with its first place, and the number of other places."""
        sentences = []
        for finding, place in self._first_places.items():
            others = self._counts[finding] - 1
            if others:
                place += f" and {others:,} more"
            sentences.append(f"{place}: {finding}")
        return sentences


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as UTF-8, or as the UTF-16 or UTF-32 that its first bytes announce. Only read it in this context."""
    try:
        binary: Any = xopen(path, "rb", threads=0)
        with binary:
            encoding = json.detect_encoding(binary.peek(4))
            yield io.TextIOWrapper(binary, encoding)
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 20, 0) : error.end + 20].decode(error.encoding, "replace")
        raise UserError(
            f"{path} is not UTF-8 text, near {nearby!r}. Save it as UTF-8: in Excel, choose Save As and 'CSV UTF-8'. "
            "Or convert it from its code page, as in `iconv -f cp1252 -t utf-8`."
        ) from None
    except Exception as error:  # each decompressor has error types of its own
        raise UserError(f"Cannot read {path}: {error}") from None


def read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines. One that is too long for a row is refused before the rest of it is read."""
    limit = MAX_ROW_SIZE
    number = 1
    with open_text(path) as file:
        while 0 < len(line := file.readline(limit + 1)) <= limit:
            yield line
            number += 1
    if line:
        raise row_too_large(f"{path}, line {number}")


def row_too_large(place: str) -> UserError:
    """Make the error for a row that is over the limit."""
    return UserError(
        f"{place}: the row is over the limit of {MAX_ROW_SIZE:,} characters. "
        "Keep such data in a file of its own, and put that file's path in the cell."
    )


def listed(names: Sequence[object]) -> str:
    """Join names for a message, and count those that would make it too long."""
    text = ", ".join(map(str, names[:MAX_NAMES_SHOWN]))
    if len(names) > MAX_NAMES_SHOWN:
        text += f" and {len(names) - MAX_NAMES_SHOWN:,} more"
    return text
