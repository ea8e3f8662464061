"""A picture, and the tokens that stand for it. Imports no torch.

An image token's id is its own: a negative number made of the picture's digest and the token's place in it. So whatever
compares ids tells pictures apart, and shares the text before them. The picture travels with its tokens.
"""

import base64
import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

MARK = "<image>"  # in a message's text. Its "images" has an entry for each: a picture, or None where this is only text
IMAGE_COLUMNS = ("image", "images")
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would run a program to read some others
MAX_PIXELS = 80_000_000
THUMBNAIL_PIXELS = 320  # on its longer side


@dataclass(frozen=True)
class Picture:
    """An image file's bytes, which are known to decode."""

    key: str  # their digest
    size: tuple[int, int] = field(compare=False)  # width and height, upright
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, image: "bytes | Image.Image") -> "Picture":
        """Raises `ValueError` with the reason, if it is no picture that a model can be shown."""
        data = image if isinstance(image, bytes) else _encoded(_in_rgb(ImageOps.exif_transpose(image)), "PNG")
        return cls(hashlib.blake2b(data, digest_size=8).hexdigest(), _decoded(data).size, data)

    def open(self) -> Image.Image:
        """Upright and in RGB, on white where it is transparent."""
        return _decoded(self.data)

    def thumbnail(self) -> bytes:
        """A small JPEG of it."""
        image = self.open()
        image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        return _encoded(image, "JPEG")

    def as_url(self) -> str:
        """As a chat request holds it."""
        kind = Image.open(io.BytesIO(self.data), formats=FORMATS).get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.data).decode()}"

    def __str__(self) -> str:
        """In the logs: where the run folder keeps its thumbnail."""
        return f"images/{self.key}.jpg"


class ImageToken(int):
    """One of a picture's tokens."""

    picture: Picture
    index: int  # among that picture's tokens
    vocabulary_id: int  # the model's own, which is the same for all of them


def image_token(picture: Picture, index: int, vocabulary_id: int) -> ImageToken:
    """Too large for any tensor, so that it cannot reach a model by mistake."""
    token = ImageToken(-((1 << 64 | int(picture.key, 16)) << 32 | index))
    token.picture, token.index, token.vocabulary_id = picture, index, vocabulary_id
    return token


def vocabulary_ids(ids: Iterable[int]) -> list[int]:
    """The ids as the model and its tokenizer know them."""
    return [token.vocabulary_id if isinstance(token, ImageToken) else token for token in ids]


def pictures_among(ids: Iterable[int]) -> list[Picture]:
    """Those whose tokens begin among these, in order."""
    return [token.picture for token in ids if isinstance(token, ImageToken) and token.index == 0]


def pictures_in(messages: str | Iterable[dict[str, Any]]) -> list[Any]:
    """Those of a conversation, in order. In a log's rows they are the paths of their thumbnails."""
    if isinstance(messages, str):
        return []
    return [picture for message in messages for picture in message.get("images", ()) if picture is not None]


def opened(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a user's function, with Pillow images for the pictures of a row's column."""

    def image(value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, Picture | list) for each in value):
            return list(map(image, value))
        return value.open() if isinstance(value, Picture) else value

    return {name: image(value) if name.strip().lower() in IMAGE_COLUMNS else value for name, value in arguments.items()}


def as_parts(message: dict[str, Any]) -> list[str | Picture]:
    """A message's texts and pictures, in order."""
    if "images" not in message:
        return [message["content"]]
    first, *texts = message["content"].split(MARK)
    parts: list[Any] = [first]
    for picture, text in zip(message["images"], texts, strict=True):
        parts += [parts.pop() + MARK + text] if picture is None else [picture, text]
    return [part for part in parts if part != ""]


def from_parts(parts: Iterable[Any]) -> dict[str, Any]:
    """The inverse: a message's "content", and its "images" if it has any. A part that is no text is an image."""
    content, images = "", list[Any]()
    for part in parts:
        content += part if isinstance(part, str) else MARK
        images += [None] * (content.count(MARK) - len(images)) if isinstance(part, str) else [part]
    return {"content": content} | ({"images": images} if any(each is not None for each in images) else {})


def _decoded(data: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's second frame is a preview
            raise ValueError("it has several frames")
        return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is in none of the formats {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        raise ValueError("it has over 8 bits per channel, which would be clipped")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _encoded(image: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()
