"""Finds a row's pictures, as they are saved for TRL and for verl, and gives each to the message that shows it."""

import base64
import re
from pathlib import Path
from typing import Any

from PIL import Image

from gspo_trainer.data.columns import BadRow
from gspo_trainer.pictures import MARK, Picture, from_parts
from gspo_trainer.types import Messages

IMAGE_PART_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")  # of a cell or a part that is a mapping, the best first
MAX_FILE_BYTES = 200_000_000


class FromTheColumn:
    """Stands for a part that only marks the place of the row's next image."""


def image_part(part: Any) -> Any:
    """A part of a message as an image that is still to be read, or None if it is no image."""
    if isinstance(part, Image.Image):
        return part
    if not (isinstance(part, dict) and part.get("type") in IMAGE_PART_TYPES):
        return None
    return part if any(part.get(key) is not None for key in SOURCE_KEYS) else FromTheColumn


def listed_images(cell: Any) -> list[Any]:
    """A cell's images. pandas leaves NaN in an empty cell."""
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [each for each in cells if each is not None and each == each and each != ""]


def with_pictures(messages: Messages, column: list[Picture], folder: Path | None) -> Messages:
    """The messages with their images read. Those of the row's column fill the empty parts, or else the marks.

    With neither, they open the user's first message, as in TRL.
    """
    slots = [_slots(message) for message in messages]
    if column and not any(FromTheColumn in own for own in slots):
        slots = [[FromTheColumn if slot is None else slot for slot in own] for own in slots]
    marks = sum(own.count(FromTheColumn) for own in slots)
    if column and not marks:
        first = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
        opened = messages[first] | {"content": MARK * len(column) + messages[first]["content"]}
        messages = [*messages[:first], opened, *messages[first + 1 :]]
        slots[first] = [FromTheColumn] * len(column) + slots[first]
    elif marks != len(column):
        raise BadRow(f"the prompt marks the places of {marks} images, and the row has {len(column)}.")

    waiting, result = iter(column), []
    for message, own in zip(messages, slots, strict=True):
        images = [slot and (next(waiting) if slot is FromTheColumn else read_picture(slot, folder)) for slot in own]
        result.append(message | {"images": images} if any(images) else message)
    return result


def read_picture(cell: Any, folder: Path | None) -> Picture:
    """A path is relative to `folder`. Without one, no file is read. Raises `BadRow` if it cannot be used."""
    while isinstance(cell, dict):
        cell = next((cell[key] for key in SOURCE_KEYS if cell.get(key) is not None), None)
    if isinstance(cell, Picture):
        return cell
    name = f"the image {cell!r:.200}" if isinstance(cell, str) and not cell.startswith("data:") else "an image"
    try:
        if isinstance(cell, str):
            cell = _bytes_at(cell, folder)
        if not isinstance(cell, bytes | Image.Image):
            raise ValueError(f"it must be a path, bytes or a Pillow image, not {cell!r:.60}")
        return Picture.of(cell)
    except (OSError, ValueError) as error:
        raise BadRow(f"{name} cannot be used: {getattr(error, 'strerror', None) or error}.") from None


def returned_content(value: Any) -> dict[str, Any] | None:
    """As a message's fields, what a tool or an environment returned, if that is an image or a list of parts."""
    parts = value if isinstance(value, list) else [value]
    if not any(map(image_part, parts)):
        return None
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return from_parts(
        read_picture(part, None) if image_part(part) else str(text) for part, text in zip(parts, texts, strict=True)
    )


def _slots(message: dict[str, Any]) -> list[Any]:
    """For each of its marks, an image to read or None."""
    return list(message.get("images") or [None] * message["content"].count(MARK))


def _bytes_at(place: str, folder: Path | None) -> bytes:
    if data := re.match(r"data:[\w/+.-]*;base64,", place):
        return base64.b64decode(place[data.end() :])
    if re.match(r"\w+://", place := place.removeprefix("file://")):
        raise ValueError("URLs are never fetched. Download it, and give its path")
    if folder is None:
        raise ValueError("here it must be a Pillow image, bytes or a data: URL, and no path")
    path = folder / Path(place).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
    return path.read_bytes()
