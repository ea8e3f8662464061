"""Gets pictures into a pass: their features from the model's own encoder, and their positions.

A frozen encoder runs once for each picture. A packed row then gets the features of just those image tokens that it has.
"""

from collections import OrderedDict
from collections.abc import Sequence
from inspect import signature
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from gspo_trainer.errors import UserError
from gspo_trainer.model.processor import ImageProcessor
from gspo_trainer.model.tree import Span
from gspo_trainer.pictures import ImageToken, Picture, pictures_among

TYPE_IDS = ("mm_token_type_ids", "token_type_ids")  # the models' names for which tokens are an image's


def encoder_modules(model: Any) -> list[nn.Module]:
    """All beside the language model: the tower, and what projects its output."""
    return [module for module in model.base_model.children() if module is not model.get_decoder()]


def encoder_weights(model: Any) -> set[nn.Parameter]:
    """Those of `encoder_modules`."""
    return set(nn.ModuleList(encoder_modules(model)).parameters())


class Vision:
    """A policy and its snapshot share one, and so the features. Each call names the model whose weights count."""

    def __init__(self, model: Any, images: ImageProcessor, is_trained: bool, cache_bytes: int) -> None:
        self.images = images
        self.is_trained = is_trained
        accepted = signature(model.base_model.forward).parameters
        # Gemma's image tokens see each other, both ways. Start-up checks this guess.
        self.looks_ahead = "token_type_ids" in accepted
        self.has_grid_positions = hasattr(model.base_model, "get_rope_index")  # M-RoPE
        self._type_ids = [name for name in TYPE_IDS if name in accepted]
        self._encoder_takes = list(signature(model.base_model.get_image_features).parameters)
        self._cache_bytes = cache_bytes
        self._cached_bytes = 0
        self._features: OrderedDict[tuple[str, torch.dtype], Tensor] = OrderedDict()  # on the host, the oldest first
        self._offsets: dict[tuple[int, ...], list[list[int]]] = {}  # by the grid
        self._like: tuple[type, bool] = dict, False  # the type of the encoder's result, and whether it holds lists

    def __deepcopy__(self, memo: dict[int, Any]) -> "Vision":
        return self

    def own_inputs(self, rows: Sequence[Sequence[int]], input_ids: Tensor) -> dict[str, Tensor]:
        """For the model's own forward on these sequences, padded to `input_ids`: the pixels, and where they go."""
        pictures = [picture for ids in rows for picture in pictures_among(ids)]
        if not pictures:
            return {}
        is_image = (input_ids == self.images.token_id).long()
        return self._pixels(pictures, input_ids.device) | dict.fromkeys(self._type_ids, is_image)

    def encoder_outputs(self, model: Any, tokens: Sequence[ImageToken], dtype: torch.dtype) -> Any:
        """What the encoder would give, if these tokens were one image. Call this under the pass's autocast."""
        features = {each: self._features_of(model, each, dtype) for each in dict.fromkeys(t.picture for t in tokens)}
        runs = groupby(tokens, key=lambda token: token.picture)
        rows = torch.cat([features[picture][:, [token.index for token in run]] for picture, run in runs], dim=1)
        kind, holds_lists = self._like
        first, *deeper = rows  # Qwen3-VL adds further features after its first layers
        result = kind(pooler_output=[first] if holds_lists else first)
        if deeper:
            result["deepstack_features"] = [[each] for each in deeper]
        return {"image": result}

    def grid_positions(self, model: Any, tokens: Sequence[int], spans: Sequence[Span]) -> list[list[int]]:
        """For each token of the spans: its frame, row and column. Text has one number for all three."""
        positions = []
        for span in spans:
            shift = sum(self.shift(model, tokens[run.start : run.stop]) for run in span.context)
            for place, token in enumerate(tokens[span.start : span.start + span.length], span.context_length):
                if isinstance(token, ImageToken):
                    start = place - token.index - shift
                    positions.append([start + offset for offset in self._offsets_of(model, token)[token.index]])
                    shift += self.shift(model, [token])
                else:
                    positions.append([place - shift] * 3)
        return positions

    def shift(self, model: Any, ids: Sequence[int]) -> int:
        """By how much the pictures that end among these ids have fewer positions than tokens."""
        shift = 0
        for token in ids if self.has_grid_positions else ():
            if isinstance(token, ImageToken) and token.index == len(offsets := self._offsets_of(model, token)) - 1:
                shift += len(offsets) - max(offsets[-1]) - 1
        return shift

    def _offsets_of(self, model: Any, token: ImageToken) -> list[list[int]]:
        _, count, grid = self.images.expansion(token.picture.size)
        if grid not in self._offsets:
            ones = torch.ones(1, count, dtype=torch.long)
            given = {"mm_token_type_ids": ones, "image_grid_thw": torch.tensor([grid])}
            self._offsets[grid] = model.base_model.get_rope_index(ones * token.vocabulary_id, **given)[0][
                :, 0
            ].T.tolist()
        return self._offsets[grid]

    def _features_of(self, model: Any, picture: Picture, dtype: torch.dtype) -> Tensor:
        """As [layers that get any, tokens, width]. Each picture is encoded alone, so that no batch changes it."""
        device = model.get_input_embeddings().weight.device
        key = picture.key, dtype
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key].to(device)
        result = model.base_model.get_image_features(**self._pixels([picture], device), return_dict=True)
        self._like = type(result), not isinstance(result.pooler_output, Tensor)
        layers = [result.pooler_output, *(result.get("deepstack_features") or ())]
        features = torch.stack([torch.cat([part.flatten(0, -2) for part in parts]) for parts in layers])
        if features.shape[1] != (tokens := self.images.expansion(picture.size).tokens):
            raise UserError(
                f"The encoder gives {features.shape[1]} features for an image, and the processor {tokens} tokens. "
                "Check model.processor."
            )
        if not self.is_trained:
            self._features[key] = features.cpu()
            self._cached_bytes += features.nbytes
            while self._cached_bytes > self._cache_bytes:
                self._cached_bytes -= self._features.popitem(last=False)[1].nbytes
        return features

    def _pixels(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Tensor]:
        tensors = self.images.tensors([picture.open() for picture in pictures])
        return {name: tensors[name].to(device) for name in self._encoder_takes if name in tensors}


def tokens_ahead(ids: Sequence[int]) -> list[int]:
    """For each id, how many tokens of its image follow it."""
    runs = [(is_image, len(list(run))) for is_image, run in groupby(ids, lambda token: isinstance(token, ImageToken))]
    return [ahead * is_image for is_image, length in runs for ahead in reversed(range(length))]
