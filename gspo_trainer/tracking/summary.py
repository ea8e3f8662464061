"""What start-up prints: the model, the data, the tasks and the plan of a step."""

import math
import os
from collections.abc import Iterator, Sequence

from gspo_trainer.config.schema import Config, EvalConfig, GspoConfig
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.base import Parking
from gspo_trainer.engines.snapshot import LoadedModel
from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.learn.step_size import LEAST_TARGET, MOST_TARGET
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rollout.evaluation import TOTAL
from gspo_trainer.tracking.text import counted
from gspo_trainer.types import TopKTopP


def setup_lines(config: Config, source: ModelSource, loaded: LoadedModel, ranks: Ranks) -> Iterator[str]:
    """The model, whatever was chosen for it or left out, and any tokenizer or stop token that is not its own."""
    yield f"Model    {config.model.name}: {_size(config, loaded.policy)}; {_placement(loaded.precision, ranks)}"
    chosen_for_the_user = config.model.precision == "auto" and loaded.precision != "fp32"
    if chosen_for_the_user and os.environ.get("ACCELERATE_MIXED_PRECISION") == "no":
        yield (
            f"Training in {loaded.precision}, although Accelerate's mixed_precision is 'no': it says that when it is "
            "unset too. For fp32, set model.precision=fp32."
        )
    if config.rollout.engine == "vllm":
        yield f"Engine   vLLM, each copy on {counted(config.vllm.tensor_parallel, 'rank')}"
    if loaded.plain_because:
        yield f"Taking the plain path, which is exact but slower: {loaded.plain_because}."
    if loaded.kernel_faults:
        yield f"Leaving out a GPU kernel, which costs only speed: {'; '.join(loaded.kernel_faults)}."
    if source.adapter_files:
        yield f"Using the adapter's own {' and '.join(source.adapter_files)}."
    if source.added_stop_id is not None:
        token = source.tokenizer.convert_ids_to_tokens(source.added_stop_id)
        yield f"The chat template ends a turn with {token}, so that is a stop token too, here and in final/."
    if source.format_1_tokens:
        yield (
            "This run began with an earlier release. It keeps the base model's tokenizer and stop tokens, "
            "and its rewards see no special tokens."
        )


def data_line(training: int | None, held_out: int) -> str:
    """The size of the data, where None is endless. An evaluation may have read no training prompts."""
    if training == 0:
        return f"Data     {counted(held_out, 'held-out prompt')}"
    return (
        f"Data     {counted(training, 'training prompt') if training else 'generated prompts'}, {held_out:,} held out"
    )


def task_line(
    name: str, share: float, training: int | None, held_out: int, rewards: Sequence[str], varies: bool
) -> str:
    """One task of a mixture."""
    source = counted(training, "prompt") if training else "a generator"
    use = (
        "only evaluated" if training == 0 else f"{share:.0%} of {'the first' if varies else 'each'} step, from {source}"
    )
    return f"Task     {name}: {use}; {held_out:,} held out; scored by {', '.join(rewards)}"


def episode_lines(config: Config, tool_names: Sequence[str]) -> Iterator[str]:
    """What takes part in an episode, if it can have several turns."""
    parts = []
    for kind, name in (("agent", config.agent), ("environment", config.environment)):
        if name:
            parts.append(f"the {kind} {name.rpartition(':')[2]}")
    if tool_names:
        parts.append(f"{counted(len(tool_names), 'tool')} ({', '.join(tool_names)})")
    if parts:
        max_turns = config.rollout.max_turns
        turns = f"up to {counted(max_turns, 'turn')}" if max_turns else "as many turns as fit"
        yield f"Episodes with {' and '.join(parts)}, {turns}"


def pass_lines(config: EvalConfig, names: Sequence[str], pass_reward: str | None) -> Iterator[str]:
    """What decides a pass for pass@k, where there is more than one thing that could."""
    if not pass_reward:
        yield f"pass@k   Not reported. Set eval.pass_reward to the one of {', '.join(names)} that judges correctness."
    elif pass_reward != TOTAL:
        threshold = f"{config.pass_threshold:g} (eval.pass_threshold)"
        yield f"pass@k   A response passes if '{pass_reward}' is at least {threshold}"


def warm_start_line(demonstrations: int, epochs: int, steps: int) -> str:
    """Its steps are numbered up to 0."""
    size = f"{counted(demonstrations, 'demonstration')}, for {counted(epochs, 'epoch')}"
    return f"Warm start on {size}: steps {1 - steps} to 0"


def teacher_line(name: str, teacher: LoadedModel, tasks: Sequence[str], is_parked: bool) -> str:
    """Where a teacher runs, and what it teaches."""
    size = f"{sum(weight.numel() for weight in teacher.policy.parameters()) / 1e6:,.1f}M weights in {teacher.precision}"
    taught = f"; for {', '.join(tasks)}" if all(tasks) else ""
    return f"Teacher  {name}: {size}{', on the host between its passes' if is_parked else ''}{taught}"


def cache_line(cache_bytes: int, parking: Parking | None) -> str:
    """The cache's limit on this rank."""
    if not parking:
        return f"Cache    up to {cache_bytes / 2**30:.1f} GB"
    above = max(0, parking.above) / 2**30
    return f"Cache    up to {parking.cache_bytes / 2**30:.1f} GB, with AdamW's moments on the host past {above:.1f} GB"


def batch_plan(config: Config, training_prompts: int | None, pass_tokens: int) -> Iterator[str]:
    """How much a step samples, and how it is split into updates."""
    rollout = config.rollout
    gspo = config.gspo
    epochs = config.steps * rollout.prompts / (training_prompts or math.inf)
    epochs_shown = f"{epochs:.2g}" if epochs < 10 else f"{epochs:,.0f}"
    yield (
        f"Rollout  {counted(rollout.prompts, 'prompt')} x {rollout.group_size} responses "
        f"of up to {counted(rollout.max_new_tokens, 'token')}, for {counted(config.steps, 'step')}"
    ) + (f" ({epochs_shown} times through the prompts)" if epochs else "")
    if TopKTopP(rollout.top_k, rollout.top_p).is_on:
        yield (
            "With rollout.top_p or rollout.top_k the sampler differs from the policy. The ratio and the gradient use "
            "the whole softmax, so the gradient is biased towards likely tokens."
        )
    if rollout.stop:
        yield f"Stop     at {' or '.join(map(repr, rollout.stop))}"
    if rollout.lag:
        cap = config.gspo_in_use().importance_cap
        weight = f"importance weights up to {cap:g}" if cap else "no importance weights"
        yield f"Lag      each step is sampled while the one before it trains, with {weight}"
    elif config.distributed.samplers:
        yield "The samplers and the trainers take turns. To have them work at the same time, set rollout.lag=1."
    updates = gspo.minibatches * gspo.epochs
    sizes = {len(members) * rollout.group_size for members in minibatch_ranges(rollout.prompts, gspo.minibatches)}
    yield (
        f"Updates  {updates} per step, each on {' or '.join(map(str, sorted(sizes)))} responses, "
        f"{pass_tokens:,} tokens per pass; {_algorithm(gspo)}"
    )
    if config.optim.lr == "auto":
        target = config.optim.target_kl
        by_length = f"{LEAST_TARGET:g} to {MOST_TARGET:g} per token, the less for longer responses"
        size = by_length if target == "auto" else f"{target:g} per token"
        yield f"Rate     auto: the one whose steps move the policy by a KL of {size}"
    if updates == 1:
        yield "With one update per step the ratio is always 1, so the clip cannot act. Raise gspo.minibatches."


def _size(config: Config, policy: Policy) -> str:
    weights = sum(weight.numel() for weight in policy.parameters())
    trained = sum(weight.numel() for weight in policy.trained_weights().values())
    size = "4-bit base" if config.lora.quantize else f"{weights / 1e6:,.1f}M weights"
    if 0 < trained < weights:
        by = " by LoRA" if config.lora.rank or config.model.adapter else ", with the image encoder frozen"
        return f"{size}, {trained / 1e6:,.1f}M trained{by}"
    return size


def _placement(precision: str, ranks: Ranks) -> str:
    placement = f"{precision} on {ranks.device.type}"
    if ranks.count == 1:
        return placement
    trainers = ranks.trainers
    strategy = "FSDP" if trainers.sharded else "DDP"
    if trainers.sharded and trainers.copies > 1:
        strategy += f" in {trainers.copies} copies"
    if ranks.has_own_samplers:
        roles = f"{trainers.count} to train with {strategy}, {ranks.samplers.count} to sample"
        return f"{placement}, {ranks.count} ranks: {roles}"
    return f"{placement}, {ranks.count} ranks with {strategy}"


def _algorithm(gspo: GspoConfig) -> str:
    parts = [gspo.objective.rpartition(":")[2]]
    bounds = [f"{bound:g}" for bound in gspo.clip_range() if math.isfinite(bound)]
    if bounds:
        parts.append(f"clip {' / '.join(bounds)}")
    if gspo.advantage != GspoConfig.advantage:
        parts.append(f"{gspo.advantage.rpartition(':')[2]} advantages")
    if gspo.weighting != GspoConfig.weighting:
        parts.append(f"{gspo.weighting} weighting")
    return ", ".join(parts)
