"""Turns a file, which may be compressed, into text."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.sources import limits

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")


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


def read_text(path: Path) -> str:
    """Read the whole of a file's text."""
    with open_text(path) as file:
        return file.read()


def read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines. One that is too long for a row is refused before the rest of it is read."""
    limit = limits.MAX_ROW_SIZE
    number = 1
    with open_text(path) as file:
        while 0 < len(line := file.readline(limit + 1)) <= limit:
            yield line
            number += 1
    if line:
        raise limits.row_too_large(f"{path}, line {number}")
