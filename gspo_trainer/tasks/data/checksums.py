"""Checksums of a row's cells, by which a resumed run tells that an answer or another column has changed."""

import datetime
import json
import numbers
import zlib
from collections.abc import Sequence
from typing import Any

from gspo_trainer.tasks.data.columns import Row


def _stand_in(value: Any) -> str:
    """Describe a value that JSON has no form for. Most objects' text holds an address, which differs by process."""
    if isinstance(value, bytes | numbers.Number | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return type(value).__name__


_as_json = json.JSONEncoder(sort_keys=True, check_circular=False, default=_stand_in).encode


def value_checksum(value: Any, start: int = 0) -> int:
    """Continue the checksum `start` with any value. The order of a mapping's keys does not count."""
    return zlib.crc32(_as_json(value).encode(), start)


def cells_checksum(row: Row, columns: Sequence[str], start: int) -> int:
    """Continue the checksum `start` with some of a row's cells. An empty cell counts as an absent one."""
    text = cells_text(row, columns)
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    try:
        return zlib.crc32(text.encode(), start)
    except UnicodeEncodeError:  # JSON can hold half of a surrogate pair, which is no harm outside the prompt
        return value_checksum(text, start)


def cells_text(cells: Row, names: Sequence[str]) -> str:
    """Write cells as text. JSON would do for all, but one call to it costs as much as the rest of a row's checks."""
    text = ""
    for name in names:
        value = cells[name]
        if isinstance(value, str):
            text += f"{name}'{value}\0"
        elif isinstance(value, dict):
            text += f"{name}({cells_text(value, sorted(value))})"
        elif isinstance(value, int | float):
            text += f"{name}={value}\0"
        elif value is not None:
            text += f"{name}={_as_json(value)}\0"
    return text
