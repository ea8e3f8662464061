"""From a model's files to a `Policy` on its device, one layer at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from gspo_trainer.errors import UserError
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.rounding import dithered
from gspo_trainer.model.source import ModelSource
from gspo_trainer.runtime.holders import Holders, Rounding
from gspo_trainer.runtime.ranks import weightless


def load_model(source: ModelSource, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
    """The model on the host. In the files' own type, its weights are mapped from them, but for fused experts."""
    if getattr(source.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the soft cap out
    options["use_kernels"] = False  # or a model that loads onto a GPU would download code from the Hub
    with source.explaining_failure():
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name, dtype=dtype, use_safetensors=True, output_loading_info=True, **source.options, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.name={source.name} lacks weights that a causal LM needs: {', '.join(missing[:3])}")
    if model.dtype != torch.float32:
        _restore_constants(model, source)
    return model


def _restore_constants(model: Any, source: ModelSource) -> None:
    """Constants such as Gemma's embedding scale are rounded when a model is built in half precision."""
    with weightless():
        exact = AutoModelForCausalLM.from_config(
            source.config, dtype=torch.float32, trust_remote_code=source.options["trust_remote_code"]
        )
    saved = model.state_dict().keys()
    constants = dict(exact.named_buffers())
    for name, buffer in model.named_buffers():
        if name not in saved and name in constants:
            buffer.data = constants[name].to(buffer.device)


def place(policy: Policy, holders: Holders) -> None:
    """Give each weight its type and device. A layer is sharded before the next is widened to fp32."""
    compute_weights = policy.compute_weights()
    roundings = dict.fromkeys(_only_used_dithered(policy), partial(_rounded_shard, policy.compute_dtype))
    placed: set[int] = set()
    for module in [*policy.layers, policy]:
        own_roundings: dict[Tensor, Rounding] = {}
        for weight in module.parameters():
            if id(weight) in placed or not weight.is_floating_point():
                continue
            is_frozen_matrix = weight in compute_weights and not weight.requires_grad
            dtype = policy.compute_dtype if is_frozen_matrix else torch.float32
            weight.data = weight.data.to(holders.device, dtype, copy=weight.requires_grad)
            compute_weights.discard(weight)  # or the set would keep the unsharded weight alive
            rounding = roundings.pop(weight, None)
            if rounding and dtype != policy.compute_dtype:
                own_roundings[weight] = rounding
        for buffer in module.buffers():
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            buffer.data = buffer.data.to(holders.device, dtype)
        holders.shard(module, own_roundings)
        placed.update(map(id, module.parameters()))
    holders.gather_weights_for(policy, "distributions")


def _only_used_dithered(policy: Policy) -> set[Tensor]:
    """A tied head is the embedding too, and peft may merge an adapter's matrices in fp32."""
    if hasattr(policy.model, "peft_config"):
        return set()
    untied_head = {policy.head.weight} - {policy.model.get_input_embeddings().weight}
    return policy.dithered_weights() & (policy.compute_weights() | untied_head)


def _rounded_shard(dtype: torch.dtype, shard: Tensor, first_row: int) -> Tensor:
    return dithered(shard, dtype, first_row)


def checkpoint_activations(policy: Policy) -> None:
    """Recompute each layer in the backward pass. Transformers' own switch needs training mode, and so dropout."""
    for layer in policy.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    policy.recomputes_layers = True
    policy.kept_logits = 0
