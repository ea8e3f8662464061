"""Start-up, the model: load, adapt, snapshot, place and probe it, in the one order that works."""

import gc
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from typing import Any

from gspo_trainer.config.schema import Config, LoraConfig, ModelConfig
from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.data_parallel import DataParallelGroup
from gspo_trainer.engines.snapshot import LayerwiseSnapshot, LoadedModel, Snapshot
from gspo_trainer.jobs.inputs import Inputs, TaskInputs
from gspo_trainer.learn import memory
from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.teacher import Teacher
from gspo_trainer.model.loading import DTYPES, checkpoint_activations, fits_fp16, load_model, place, precisions_to_try
from gspo_trainer.model.lora import add_adapter, fit_embeddings, prepare_quantized, quantization_options
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource
from gspo_trainer.model.vision import Vision, encoder_modules
from gspo_trainer.probes.fast_paths import probe
from gspo_trainer.probes.kernels import probe_kernels
from gspo_trainer.tracking.summary import teacher_line
from gspo_trainer.types import ModelInput


def load_first_that_fits(
    load: Callable[[str], LoadedModel], precision: str, prompt: ModelInput, ranks: Communicator
) -> LoadedModel:
    """What `load` gives in the first precision that the model does not overflow on the prompt, on any of the ranks.

    One that overflows is loaded afresh, because its frozen weights are already rounded to fp16.
    """
    *preferred, widest = precisions_to_try(precision, ranks.device)
    for precision in preferred:
        loaded = load(precision)
        with loaded.snapshot.taken() as sampler:
            fits = fits_fp16(sampler, prompt.ids)
        if all(ranks.all_gather(fits)):
            return loaded
        del loaded, sampler
        gc.collect()
    return load(widest)._replace(overflows_fp16=bool(preferred))


def load_teachers(
    config: Config, inputs: Inputs, policy: Policy, trainers: DataParallelGroup, say: Callable[[str], None]
) -> list[Teacher]:
    """Each different teacher once: sharded as the policy is, or else parked on the host if it is large."""
    by_model: dict[tuple[str, str | None], dict[str, TaskInputs]] = {}
    for name, task in inputs.tasks.items():
        if task.teacher:
            by_model.setdefault((task.teacher.name, task.teacher.revision), {})[name] = task
    teachers = []
    for tasks in by_model.values():
        first = next(iter(tasks.values()))
        assert first.teacher
        settings = first.config.teacher_settings(inputs.source.sees)
        load = partial(
            load_in,
            first.teacher,
            settings,
            LoraConfig(),
            config.seed,
            trainers,
            trainable=False,
            by_layer=trainers.sharded,
        )
        loaded = load_first_that_fits(load, settings.precision, inputs.trial_prompt, trainers)
        model = loaded.policy
        tokens = config.optim.micro_batch_tokens or memory.default_micro_batch_tokens(policy)
        batcher = Batcher(1, tokens, model.fast_paths.shared_prompt, False, trainers.count, trainers.sharded)
        coefs = {name: task.config.teacher.coef for name, task in tasks.items()}
        teachers.append(Teacher(PassRunner(batcher, trainers, model, None, None), coefs))
        stays = trainers.sharded or config.rollout.lag > 0 or memory.has_room_to_stay(policy, model)
        if stays:
            policy.teachers_bytes += memory.weight_bytes(model)
        else:
            teachers[-1].park()
        say(teacher_line(first.teacher.name, loaded, list(tasks), is_parked=not stays))
    return teachers


def load_in(
    source: ModelSource,
    settings: ModelConfig,
    lora: LoraConfig,
    seed: int,
    ranks: DataParallelGroup,
    precision: str,
    trainable: bool = True,
    by_layer: bool = False,
) -> LoadedModel:
    """Load the model in one precision, and turn on the fast paths that hold for it. All ranks call this together."""
    options: dict[str, Any] = quantization_options(DTYPES[precision], ranks.device) if lora.quantize else {}
    model = load_model(source, **options)
    if lora.quantize:
        prepare_quantized(model)
    if settings.adapter:
        fit_embeddings(model, settings.adapter, source, seed)
    frozen = encoder_modules(model) if source.sees and not settings.train_vision else []
    if lora.rank or settings.adapter:
        add_adapter(model, lora, settings.adapter, seed, frozen)
    for module in frozen:
        module.requires_grad_(False)
    if not trainable:
        model.requires_grad_(False)
    vision = None
    if source.images and source.sees:
        vision = Vision(model, source.images, settings.train_vision, int(settings.image_cache_gb * 2**30))
    policy = Policy(model, DTYPES[precision], ranks.device, vision)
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
        fast_paths, failure = min(ranks.all_gather(probe(snapshot)), key=lambda found: astuple(found.fast_paths))
        snapshot.use(fast_paths)
    if ranks.device.type == "cuda" and settings.gpu_kernels:
        faults = probe_kernels(snapshot)
    policy.kernels.on_failure = lambda fault: ranks.tell(
        f"Leaving out a GPU kernel from now on, which costs only speed: {fault}."
    )
    return LoadedModel(policy, snapshot, precision, failure, faults)
