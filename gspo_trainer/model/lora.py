"""LoRA through peft: a new adapter and the layers that it goes into, one to continue, and a 4-bit base."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists
from safetensors import safe_open
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from gspo_trainer.config.schema import ALL_LINEAR, LoraConfig
from gspo_trainer.distributed.ranks import weightless
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.model.linear import in_compute_type
from gspo_trainer.model.source import ADAPTER_WEIGHTS, ModelSource

# What the projections of experts were called before they were fused. peft still understands these.
UNFUSED_NAMES = {"w1", "w2", "w3", "gate_proj", "up_proj", "down_proj"}


def check_adapter(adapter: str, lora: LoraConfig) -> None:
    """Refuse an adapter that cannot be continued, before the model loads."""
    import peft  # slow to import, and most runs do without

    try:
        config = peft.PeftConfig.from_pretrained(adapter)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load model.adapter={adapter}: {error}") from None
    if config.peft_type != "LORA":
        raise UserError(f"model.adapter={adapter} is of type {config.peft_type.value}; only LoRA is supported.")
    if lora.rank not in (0, config.r):
        raise UserError(f"lora.rank={lora.rank}, but model.adapter has rank {config.r}. Leave lora.rank out.")
    folder = Path(adapter)
    has_safetensors = (folder / ADAPTER_WEIGHTS).exists() if folder.is_dir() else file_exists(adapter, ADAPTER_WEIGHTS)
    if not has_safetensors:  # peft would fall back on a pickle
        raise UserError(f"model.adapter={adapter} has no {ADAPTER_WEIGHTS}; pickled weights are never loaded.")


def check_targets(lora: LoraConfig, source: ModelSource) -> None:
    """Refuse a target that names no layer, without loading any weights. peft would pass over it in silence."""
    targets = _named_targets(lora)
    if not lora.rank or not targets:
        return
    with weightless():
        model = source.model_class.from_config(source.config, trust_remote_code=source.options["trust_remote_code"])
    names = [name for name, _ in model.named_modules()]
    if fused := [name for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]:
        names += [*fused, *UNFUSED_NAMES]
    for target in targets:
        if not any(name == target or name.endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in _linear_layers(model)})
            raise UserError(
                f"lora.targets: the model has no module '{target}'.{suggestion(target, known)} "
                f"Its linear layers are {', '.join(known)}."
            )


def add_adapter(model: Any, lora: LoraConfig, adapter: str | None, seed: int, spared: Sequence[nn.Module] = ()) -> Any:
    """Freeze `model` and put the adapter's layers into it. Returns peft's wrapper, which can save and merge.

    A new adapter leaves out the `spared` modules.
    """
    import peft

    torch.manual_seed(seed)
    try:
        if adapter:
            adapted = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
        else:
            named = _named_targets(lora)
            targets = named if named and named == lora.targets else _linear_layers(model) + named
            alpha = lora.alpha or 2 * lora.rank
            config = peft.LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")
            if names := [re.escape(name) for name, module in model.named_modules() if module in spared]:
                config.exclude_modules = rf"({'|'.join(names)})(\..*)?"
            adapted = peft.get_peft_model(model, config)
    except (ValueError, RuntimeError) as error:
        setting = f"model.adapter={adapter}" if adapter else f"lora.targets={lora.targets}"
        raise UserError(f"{setting} does not fit this model: {' '.join(str(error).splitlines()[:2])}") from None
    saved = adapted.active_peft_config
    if not saved.target_parameters and any(weight.ndim == 3 for weight in model.parameters()):
        # peft shortens the names to the likes of "down_proj", and on loading would take that for fused experts too.
        saved.target_modules = set(adapted.base_model.targeted_module_names)
    return adapted


def fit_embeddings(model: Any, adapter: str, source: ModelSource, seed: int) -> bool:
    """Give the model the vocabulary that the adapter was trained with. Call this before `add_adapter`.

    Returns whether the adapter needs embeddings other than the base model's, which must then be saved with it.
    """
    rows = model.get_input_embeddings().weight.shape[0]
    saved_rows = _saved_embedding_rows(adapter, model)
    wanted = saved_rows or rows
    if not saved_rows and "tokenizer" in source.adapter_files:
        wanted = max(rows, len(source.tokenizer))
    if wanted != rows:
        torch.manual_seed(seed)  # for new rows that the adapter does not hold
        model.resize_token_embeddings(wanted)
    return bool(saved_rows) or wanted != rows


def quantization_options(compute_dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """What `from_pretrained` needs to load the base in 4 bits."""
    if not find_spec("bitsandbytes"):
        raise UserError("lora.quantize needs bitsandbytes: pip install bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)
    return {"quantization_config": config, "device_map": {"": device}}


def prepare_quantized(model: nn.Module) -> None:
    """Make the 4-bit layers fit for training in the compute type."""
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            # On a CPU with bf16 units it would repack the weights for good, in a form with no backward pass.
            layer.support_avx512bf16_for_cpu = False
            # It returns its input's type, which would leave attention and the activations in fp32.
            layer.register_forward_pre_hook(lambda _, inputs: in_compute_type(inputs[0]))


def _saved_embedding_rows(adapter: str, model: Any) -> int | None:
    """The vocabulary size of the embeddings that were saved with the adapter, or None if none were."""
    keys = []
    for name, module in model.named_modules():
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            keys += [f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight"]
    with safe_open(cached_file(adapter, ADAPTER_WEIGHTS), "pt") as file:
        for key in set(keys).intersection(file.keys()):
            return file.get_slice(key).get_shape()[0]
    return None


def _named_targets(lora: LoraConfig) -> list[str]:
    if lora.targets == ALL_LINEAR:
        return []
    return [target for target in lora.targets if target != ALL_LINEAR]


def _linear_layers(model: Any) -> list[str]:
    """peft's "all-linear" would take routers and fused experts too, whose adapters it merges in every pass."""
    head = model.get_output_embeddings()
    return [name for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
