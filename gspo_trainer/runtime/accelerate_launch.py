"""Fits in with `accelerate launch` and torchrun, which pass their settings in the environment. Imports no torch."""

import os

from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import check_combinations
from gspo_trainer.errors import UserError

# What `accelerate launch` can ask for and we would not do, with what to use instead.
NOT_HONOURED = {
    "ACCELERATE_USE_DEEPSPEED": ("DeepSpeed", "distributed.strategy=fsdp"),
    "ACCELERATE_USE_MEGATRON_LM": ("Megatron-LM", "distributed.strategy=fsdp"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("tensor or context parallelism", "distributed.strategy=fsdp"),
    "ACCELERATE_DYNAMO_BACKEND": ("a dynamo backend", "dynamo_backend=no"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient accumulation steps", "optim.micro_batch_tokens"),
    "FSDP_OFFLOAD_PARAMS": ("CPU offload", "more ranks, or lora.rank"),
}


def adopt_launcher_settings(config: Config) -> None:
    """Take over what `accelerate launch` was told, or refuse it."""
    asked = {name: value.lower() for name, value in os.environ.items()}
    _refuse_what_we_would_ignore(asked)
    _adopt_precision(config, asked.get("ACCELERATE_MIXED_PRECISION", "no"))
    if asked.get("ACCELERATE_USE_FSDP") == "true":
        _adopt_sharding(config, asked)
    if "WORLD_SIZE" in asked and config.distributed.processes not in ("auto", int(asked["WORLD_SIZE"])):
        raise UserError(
            f"distributed.processes={config.distributed.processes}, but the launcher started {asked['WORLD_SIZE']}. "
            "Set distributed.processes=auto."
        )


def _refuse_what_we_would_ignore(asked: dict[str, str]) -> None:
    for name, (what, instead) in NOT_HONOURED.items():
        neutral_number = "1" if name.endswith("STEPS") else "0"
        if asked.get(name, "no") not in ("no", "false", neutral_number):
            raise UserError(f"Accelerate is set to use {what} ({name}), which gspo-train does not. Use {instead}.")


def _adopt_precision(config: Config, precision: str) -> None:
    if precision == "no":  # Accelerate says that when nothing is set too
        return
    if precision not in ("bf16", "fp16") or config.model.precision not in ("auto", precision):
        raise UserError(f"Accelerate is set to {precision}. Set its mixed_precision to no, and use model.precision.")
    config.model.precision = precision


def _adopt_sharding(config: Config, asked: dict[str, str]) -> None:
    if config.distributed.strategy == "ddp":
        raise UserError("Accelerate is set to use FSDP, but distributed.strategy is ddp. Change one of them.")
    if "hybrid_shard" in (asked.get("FSDP_SHARDING_STRATEGY"), asked.get("FSDP_RESHARD_AFTER_FORWARD")):
        config.distributed.shard_size = config.distributed.shard_size or "machine"
    elif not _shards_fully(asked):
        raise UserError(
            "gspo-train shards fully, with FSDP2. Set fsdp_version: 2 and fsdp_reshard_after_forward: true."
        )
    config.distributed.strategy = "fsdp"
    config.model.activation_checkpointing |= asked.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    check_combinations(config)


def _shards_fully(asked: dict[str, str]) -> bool:
    """Accelerate's default is FSDP1 with full sharding, which asks for just what FSDP2 does."""
    strategy = asked.get("FSDP_SHARDING_STRATEGY", "full_shard") if asked.get("FSDP_VERSION") == "1" else "full_shard"
    resharding = asked.get("FSDP_RESHARD_AFTER_FORWARD", "true")
    return strategy in ("full_shard", "1") and resharding in ("true", "full_shard")
