"""What lies beside a saved adapter's weights: a tokenizer, a chat template, stop tokens or larger embeddings."""

from contextlib import suppress
from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def saved_file(adapter: str | None, name: str, revision: str | None = None) -> str | None:
    """The path of one of an adapter's or a model's files, or None if there is no such thing."""
    if adapter:
        with suppress(OSError, ValueError):
            return cached_file(adapter, name, revision=revision)
    return None


def saved_embedding_rows(adapter: str, model: Any) -> int | None:
    """The vocabulary size of the embeddings that were saved with the adapter, or None if none were."""
    keys = []
    for name, module in model.named_modules():
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            keys += [f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight"]
    with safe_open(cached_file(adapter, ADAPTER_WEIGHTS), "pt") as file:
        for key in set(keys).intersection(file.keys()):
            return file.get_slice(key).get_shape()[0]
    return None
