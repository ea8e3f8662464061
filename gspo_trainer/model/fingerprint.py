"""Tells one set of starting weights from another by their files, so that type and quantization play no part."""

import hashlib
import json
from pathlib import Path

from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from gspo_trainer.config.schema import ModelConfig
from gspo_trainer.model.adapter_files import ADAPTER_WEIGHTS

VALUES_A_TENSOR = 64


def fingerprints(model: ModelConfig) -> dict[str, str]:
    """A digest of the starting weights, by the setting that names them. Call this once they have loaded."""
    adapter = [cached_file(model.adapter, ADAPTER_WEIGHTS)] if model.adapter else []
    return {"model.name": _digest(_weight_files(str(model.name), model.revision)), "model.adapter": _digest(adapter)}


def _weight_files(name: str, revision: str | None) -> list[str]:
    try:
        return [cached_file(name, SAFE_WEIGHTS_NAME, revision=revision)]
    except OSError:
        index = Path(cached_file(name, SAFE_WEIGHTS_INDEX_NAME, revision=revision))
        shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
        return [cached_file(name, shard, revision=revision) for shard in shards]


def _digest(files: list[str]) -> str:
    values = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                values[key] = file.get_tensor(key).flatten()[:VALUES_A_TENSOR].float().tolist()
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
