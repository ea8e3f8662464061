"""Which of a model's layers a new LoRA adapter goes into."""

from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from gspo_trainer.config.schema import ALL_LINEAR, LoraConfig
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.model.source import ModelSource
from gspo_trainer.runtime.ranks import weightless

# What the projections of experts were called before they were fused. peft still understands these.
UNFUSED_NAMES = {"w1", "w2", "w3", "gate_proj", "up_proj", "down_proj"}


def target_modules(lora: LoraConfig, model: Any) -> list[str]:
    """`lora.targets`, as peft needs it."""
    named = _named_targets(lora)
    if named and named == lora.targets:
        return named
    return _linear_layers(model) + named


def check_targets(lora: LoraConfig, source: ModelSource) -> None:
    """Refuse a target that names no layer, without loading any weights. peft would pass over it in silence."""
    targets = _named_targets(lora)
    if not lora.rank or not targets:
        return
    with weightless():
        model = AutoModelForCausalLM.from_config(source.config, trust_remote_code=source.options["trust_remote_code"])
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


def _named_targets(lora: LoraConfig) -> list[str]:
    if lora.targets == ALL_LINEAR:
        return []
    return [target for target in lora.targets if target != ALL_LINEAR]


def _linear_layers(model: Any) -> list[str]:
    """peft's "all-linear" would take routers and fused experts too, whose adapters it merges in every pass."""
    head = model.get_output_embeddings()
    return [name for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
