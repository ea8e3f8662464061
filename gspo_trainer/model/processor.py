"""A model's own processor, for images: the tokens that stand for a picture, and the tensors that its encoder takes."""

import json
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PROCESSOR_MAPPING, __version__

from gspo_trainer.errors import UserError, suggestion, summary
from gspo_trainer.pictures import Picture, image_token

NEEDS_TRANSFORMERS = "5.27"


class Expansion(NamedTuple):
    """What the processor makes of a picture of some size."""

    text: str  # in place of the chat template's one token
    tokens: int  # how many in that text are the image's
    grid: tuple[int, ...]  # its frames, rows and columns of patches, if the model has a position for each


def can_see(config: Any) -> bool:
    """Whether models of this config take images, by a token that stands for them."""
    kind = type(config)
    is_known = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind in PROCESSOR_MAPPING
    return is_known and not config.is_encoder_decoder and getattr(config, "image_token_id", None) is not None


class ImageProcessor:
    """It is loaded only if a run needs it."""

    def __init__(
        self, name: str, config: Any, tokenizer: Any, loading: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.token_id: int = config.image_token_id
        self.token_text: str = tokenizer.convert_ids_to_tokens(self.token_id) or f"<token {self.token_id}>"
        self.options = options
        self.is_used = False  # otherwise the model is loaded as its language model alone
        self._name, self._config, self._loading = name, config, loading
        self._expansions: dict[tuple[int, int], Expansion] = {}

    @cached_property
    def processor(self) -> Any:
        """Without its part for videos, which would need torchvision."""
        model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self._config)]
        if "mm_encoder_outputs" not in signature(model_class.forward).parameters:
            raise UserError(
                f"Training on images needs a model that takes its encoder's outputs, and {model_class.__name__} of "
                f"transformers {__version__} does not. Run: pip install 'transformers>={NEEDS_TRANSFORMERS}'"
            )
        try:
            kind = PROCESSOR_MAPPING[type(self._config)]
            unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
            parts = {"video_processor": False} if "video_processor" in kind.get_attributes() else {}
            processor = unchecked.from_pretrained(self._name, **parts, **self._loading, **self.options)  # type: ignore[attr-defined]
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise UserError(f"Cannot load the processor of model.name={self._name}: {summary(error)}") from None
        known = {*processor.image_processor.valid_kwargs.__annotations__, *signature(kind.__init__).parameters}
        for name in self.options.keys() - known:
            raise UserError(f"model.processor: {kind.__name__} has no option '{name}'.{suggestion(name, known)}")
        return processor

    def tensors(self, images: Sequence[Image.Image]) -> Mapping[str, Any]:
        """All that the processor gives for a text of these images alone."""
        text = self.processor.image_token * len(images)
        options = {"add_special_tokens": False, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        return self.processor(text=[text], images=[list(images)], **options)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """It follows from the size alone. Raises `ValueError` for a size that the processor refuses."""
        if size not in self._expansions:
            blank = self.tensors([Image.new("RGB", size, "white")])
            text = sys.intern(blank["text_replacement_offsets"][0][0]["replacement"])
            grid = tuple(blank["image_grid_thw"][0].tolist()) if "image_grid_thw" in blank else ()
            self._expansions[size] = Expansion(text, text.count(self.token_text), grid)
        return self._expansions[size]

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """A chat template's text, with all the tokens of each picture. Raises `ValueError` if their counts differ."""
        first, *rest = text.split(self.processor.image_token)
        if len(rest) != len(pictures):
            raise ValueError(f"the chat template marks {len(rest)} of them, and there are {len(pictures)}")
        return first + "".join(
            self.expansion(each.size).text + after for each, after in zip(pictures, rest, strict=True)
        )

    def placed(self, ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """The ids of such a text, in which each image token is now its picture's own."""
        counts = [self.expansion(picture.size).tokens for picture in pictures]
        if ids.count(self.token_id) != sum(counts):
            raise ValueError(f"the text has {self.token_text} where there is no image")
        own = (
            image_token(each, index, self.token_id)
            for each, n in zip(pictures, counts, strict=True)
            for index in range(n)
        )
        return [next(own) if token == self.token_id else token for token in ids]

    def save_options(self, folder: Path) -> None:
        """Write the options over the copies of the processor's files, so that an export sees as training did."""
        file = folder / "processor_config.json"
        saved = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
        saved |= {name: value for name, value in self.options.items() if hasattr(self.processor, name)}
        saved["image_processor"] = json.loads(self.processor.image_processor.to_json_string())
        file.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
