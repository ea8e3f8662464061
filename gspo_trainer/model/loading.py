"""From a model's files to a `Policy` on its device: its precision, each layer's place, and how the layers run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from gspo_trainer.distributed.data_parallel import DataParallelGroup, Rounding
from gspo_trainer.distributed.ranks import weightless
from gspo_trainer.errors import UserError
from gspo_trainer.model.attention import IMPLEMENTATION, hand_over
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.rounding import dithered
from gspo_trainer.model.source import ModelSource
from gspo_trainer.model.vision import encoder_weights
from gspo_trainer.types import ModelInput, Response, Subgroup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Other text, and training, may need more range than one prompt shows.
FP16_SAFE_PEAK = torch.finfo(torch.float16).max / 2


def load_model(source: ModelSource, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
    """The model on the host. In the files' own type, its weights are mapped from them, but for fused experts."""
    if getattr(source.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the soft cap out
    options["use_kernels"] = False  # or a model that loads onto a GPU would download code from the Hub
    with source.explaining_failure():
        model, report = source.model_class.from_pretrained(
            source.name, dtype=dtype, use_safetensors=True, output_loading_info=True, **source.options, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.name={source.name} lacks weights that a causal LM needs: {', '.join(missing[:3])}")
    if model.dtype != torch.float32:
        _restore_constants(model, source)
    return model


def place(policy: Policy, ranks: DataParallelGroup) -> None:
    """Give each weight its type and device. A layer is sharded before the next is widened to fp32."""
    compute_weights = policy.compute_weights()
    compute_dtype = policy.compute_dtype
    sent_rounded = _only_used_dithered(policy)
    # A rank encodes a picture when it first meets it, which the other ranks cannot wait for.
    kept_whole = encoder_weights(policy.model) if policy.vision and not policy.vision.is_trained else set()
    placed: set[int] = set()
    for module in [*policy.layers, policy]:
        roundings: dict[Tensor, Rounding] = {}
        for weight in module.parameters():
            if id(weight) in placed or not weight.is_floating_point():
                continue
            is_frozen_matrix = weight in compute_weights and not weight.requires_grad
            dtype = compute_dtype if is_frozen_matrix else torch.float32
            weight.data = weight.data.to(ranks.device, dtype, copy=weight.requires_grad)
            if weight in sent_rounded and dtype != compute_dtype:
                roundings[weight] = lambda shard, first_row: dithered(shard, compute_dtype, first_row)
            compute_weights.discard(weight)  # or the sets would keep the unsharded weight alive
            sent_rounded.discard(weight)
        for buffer in module.buffers():
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            buffer.data = buffer.data.to(ranks.device, dtype)
        ranks.shard(module, roundings, kept_whole)
        placed.update(map(id, module.parameters()))
    ranks.gather_weights_for(policy, "distributions")


def checkpoint_activations(policy: Policy) -> None:
    """Recompute each layer in the backward pass. Transformers' own switch needs training mode, and so dropout."""
    for layer in policy.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)
    policy.recomputes_layers = True
    policy.kept_logits = 0


def precisions_to_try(precision: str, device: torch.device) -> list[str]:
    """The best first. fp16 rounds eight times more finely than bf16, at the same speed, but has a narrow range.

    docs/models.md has the measurements behind `auto`.
    """
    if precision != "auto":
        return [precision]
    if device.type == "cpu":
        return ["fp32"]
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return ["fp16", "bf16"]
    return ["fp16", "fp32"]


@torch.no_grad()
def fits_fp16(policy: Policy, prompt_ids: Sequence[int]) -> bool:
    """Whether every fp16 activation stays well in range on this prompt."""
    peaks = [torch.zeros((), device=policy.device)]

    def record(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.dtype == torch.float16 and output.numel():
            peaks.append(output.abs().max().float())

    with ExitStack() as undo:
        for module in policy.model.modules():
            undo.enter_context(module.register_forward_hook(record))
        logprobs = policy([Subgroup(ModelInput(list(prompt_ids)), [Response.all_sampled([0])])], 1.0)
    return bool(logprobs.isfinite().all() and torch.stack(peaks).max() <= FP16_SAFE_PEAK)


def compile_layers(policy: Policy) -> None:
    """Compile each layer, so that like layers share one compilation. The policy's decode step is then compiled too."""
    # Attention changes with every packing, so the compiled code stops on either side of it.
    AttentionInterface.register(IMPLEMENTATION, torch.compiler.disable(hand_over))
    # Training, scoring, prefill and decoding each need their own code, and sizes of 1 do too.
    torch._dynamo.config.recompile_limit = 64
    policy.use(replace(policy.fast_paths, fused_layers=False))  # the compiler fuses more
    for layer in policy.layers:
        # Fused experts are left alone: compiled code would skip the hooks that watch their routers.
        if all(weight.ndim < 3 for weight in layer.parameters()):
            layer.compile(dynamic=True)
    policy.compiled = True


def _restore_constants(model: Any, source: ModelSource) -> None:
    """Constants such as Gemma's embedding scale are rounded when a model is built in half precision."""
    with weightless():
        exact = source.model_class.from_config(
            source.config, dtype=torch.float32, trust_remote_code=source.options["trust_remote_code"]
        )
    saved = model.state_dict().keys()
    constants = dict(exact.named_buffers())
    for name, buffer in model.named_buffers():
        if name not in saved and name in constants:
            buffer.data = constants[name].to(buffer.device)


def _only_used_dithered(policy: Policy) -> set[Tensor]:
    """A tied head is the embedding too, and peft may merge an adapter's matrices in fp32."""
    if hasattr(policy.model, "peft_config"):
        return set()
    untied_head = {policy.head.weight} - {policy.model.get_input_embeddings().weight}
    return policy.dithered_weights() & (policy.compute_weights() | untied_head)
