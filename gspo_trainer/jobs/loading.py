"""Puts a model together, in the one order that works: load, adapt, snapshot, place, probe."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from gspo_trainer.config.schema import LoraConfig, ModelConfig
from gspo_trainer.distributed.data_parallel import Holders
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.model.loading import DTYPES, checkpoint_activations, fits_fp16, load_model, place
from gspo_trainer.model.lora import add_adapter, fit_embeddings, prepare_quantized, quantization_options
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource
from gspo_trainer.probes.fast_paths import probe
from gspo_trainer.probes.kernels import LayerwiseSnapshot, probe_kernels


class Assembly(NamedTuple):
    """A model that is ready to train, and what was chosen for it."""

    policy: Policy
    snapshot: Snapshot
    precision: str
    plain_because: str | None  # why a fast path that was asked for is off
    kernel_faults: Sequence[str] = ()


def assemble(
    source: ModelSource,
    settings: ModelConfig,
    lora: LoraConfig,
    seed: int,
    ranks: Holders,
    precision: str,
    trainable: bool = True,
    by_layer: bool = False,
) -> Assembly:
    """Load the model in one precision, and turn on the fast paths that hold for it. All ranks call this together."""
    options: dict[str, Any] = quantization_options(DTYPES[precision], ranks.device) if lora.quantize else {}
    model = load_model(source, **options)
    if lora.quantize:
        prepare_quantized(model)
    if settings.adapter:
        fit_embeddings(model, settings.adapter, source, seed)
    if lora.rank or settings.adapter:
        add_adapter(model, lora, settings.adapter, seed)
    if not trainable:
        model.requires_grad_(False)
    policy = Policy(model, DTYPES[precision], ranks.device)
    snapshot = LayerwiseSnapshot(policy) if by_layer else Snapshot(policy)
    place(policy, ranks)
    if settings.activation_checkpointing:
        checkpoint_activations(policy)
    if ranks.sharded:  # a rank has no room for a whole copy
        policy.rounded.stop_holding()
    failure = None
    faults = []
    if settings.fast_paths:
        # Ranks must agree, because the path decides how they split a minibatch.
        shortcuts, failure = min(ranks.gather(probe(snapshot)), key=lambda found: astuple(found.shortcuts))
        snapshot.use(shortcuts)
    if ranks.device.type == "cuda" and settings.gpu_kernels:
        faults = probe_kernels(snapshot)
    policy.kernels.on_failure = lambda fault: ranks.tell(
        f"Leaving out a GPU kernel from now on, which costs only speed: {fault}."
    )
    return Assembly(policy, snapshot, precision, failure, faults)


def first_that_fits(
    precisions: Sequence[str], assemble_in: Callable[[str], Assembly], prompt_ids: Sequence[int], ranks: Ranks
) -> Assembly:
    """The model in the first precision that it does not overflow.

    One that overflows is loaded afresh, because its frozen weights are already rounded to fp16.
    """
    for precision in precisions[:-1]:
        assembly = assemble_in(precision)
        with assembly.snapshot.taken() as sampler:
            fits = fits_fp16(sampler, prompt_ids)
        if all(ranks.gather(fits)):
            return assembly
        del assembly, sampler
        gc.collect()
    return assemble_in(precisions[-1])
