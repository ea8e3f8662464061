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
    text = ""
    others = {}
    for column in columns:
        value = row[column]
        if isinstance(value, str):  # the usual case, and far quicker than JSON
            text += f"{column}\0{value}\0"
        elif value is not None:
            others[column] = value
    if others:
        text += _as_json(others)
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    return zlib.crc32(text.encode("utf-8", "surrogatepass"), start)
