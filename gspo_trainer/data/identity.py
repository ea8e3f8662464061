"""Which rows are the same.

Keys know a prompt in any spelling, template or task, so that what is held out is never trained on. Checksums are
exact, so that a resumed run can tell that an answer or another column has changed.
"""

import datetime
import hashlib
import json
import numbers
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gspo_trainer.data.columns import Row
from gspo_trainer.data.sources.given_rows import tagged
from gspo_trainer.pictures import Picture

# A row has three keys: of its prompt, of the cells that a template makes that from, and of all that an environment or
# an agent reads. The last is 0 without those.
TEXT, CELLS, EPISODE = range(3)
NO_KEY = bytes(8)
OF_AN_EPISODE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Past:
    """What some weights have trained on."""

    marks: list[int] = field(default_factory=list)
    # Of the training data of runs that have steps with no record of their prompts.
    unrecorded_fingerprints: list[str] = field(default_factory=list)
    unrecorded_paths: list[object] = field(default_factory=list)


def key_of(text: str) -> bytes:
    """Letter case, spacing and the Unicode form do not make another prompt."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    words = " ".join(text.replace("\0", " | ").casefold().split())
    return hashlib.blake2b(words.encode(errors="replace"), digest_size=8).digest()


def identities(keys: np.ndarray) -> np.ndarray:
    """One number for each row of one task, equal for rows that are the same prompt."""
    return np.where(keys[:, EPISODE] != 0, keys[:, EPISODE], keys[:, TEXT])


def marks_of(keys: np.ndarray) -> np.ndarray:
    """The numbers by which `is_marked` knows these rows in any task."""
    is_episode = keys[:, EPISODE] != 0
    episodes = keys[is_episode]
    parts = keys[~is_episode, :EPISODE], episodes[:, :EPISODE] ^ OF_AN_EPISODE, episodes[:, EPISODE]
    return np.unique(np.concatenate([part.ravel() for part in parts]))


def is_marked(keys: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """For each row, whether it is the same prompt as a marked one.

    Two episodes may share their prompt and still be different games. Against a plain prompt, the text decides.
    """
    is_episode = keys[:, EPISODE] != 0
    texts = keys[:, :EPISODE]
    in_an_episode = np.where(is_episode, np.isin(keys[:, EPISODE], marks), np.isin(texts ^ OF_AN_EPISODE, marks).any(1))
    return np.isin(texts, marks).any(1) | in_an_episode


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
            text += f"{name}({cells_text(value, sorted(value, key=str))})"
        elif isinstance(value, int | float):
            text += f"{name}={value}\0"
        elif value is not None:
            text += f"{name}={_as_json(value)}\0"
    return text


def _stand_in(value: Any) -> str:
    """Describe a value that JSON has no form for. Most objects' text holds an address, which differs by process."""
    if isinstance(value, Picture | bytes | numbers.Number | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return type(value).__name__


_encode = json.JSONEncoder(sort_keys=True, check_circular=False, default=_stand_in).encode


def _as_json(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # a mapping with keys that JSON does not take
        return _encode(tagged(value))
