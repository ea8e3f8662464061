"""From a config to the objects of a run. The only place that picks implementations."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import datasets
import transformers

from gspo_trainer.config.schema import Config, VllmConfig
from gspo_trainer.config.secrets import masked
from gspo_trainer.data.prompts import Purpose
from gspo_trainer.distributed.ranks import HOST, Ranks, joined
from gspo_trainer.engines.base import Budget, default_block_size, default_burst, default_cache_bytes
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.vllm import VllmEngine, require_vllm, samples_in_bf16, start_vllm
from gspo_trainer.engines.weight_sync import STALE_GAPS, FreshnessCheck, TakingTurns, WeightReceiver, WeightSender
from gspo_trainer.errors import RunError
from gspo_trainer.jobs.inputs import Inputs, read_inputs
from gspo_trainer.jobs.loading import Assembly, assemble, first_that_fits
from gspo_trainer.learn import memory
from gspo_trainer.learn.algorithm import Advantages, find_advantage, try_out
from gspo_trainer.learn.balance import attention_span
from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.learner import Learner, NoLearner
from gspo_trainer.learn.memory import update_bytes
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.weight_copies import PreviousWeights, Reference
from gspo_trainer.model.loading import precisions_to_try
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import ModelSource, fingerprints
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.probes.fast_paths import compile_and_compare
from gspo_trainer.rollout.episodes import Cast
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.rollout.prefetcher import Lookahead
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.schedule import PromptSchedule
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.rollout.sharder import Exchange
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.runtime.device_lock import DeviceTurns
from gspo_trainer.runtime.gpus import pinned_arithmetic
from gspo_trainer.runtime.out_of_memory import is_out_of_memory, out_of_memory_message
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.storage.checkpoints import Checkpoints, TrainerCheckpoints
from gspo_trainer.storage.provenance import past_of
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tracking.advice import Adviser
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.logs import JsonlLogs
from gspo_trainer.tracking.summary import (
    batch_plan,
    data_line,
    episode_lines,
    pass_lines,
    setup_lines,
    task_line,
    token_lines,
)
from gspo_trainer.tracking.tensorboard_log import TensorBoardLog, require_tensorboard
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode
from gspo_trainer.train import Stages
from gspo_trainer.types import Engine, Sampling, StartPhase, Tracker, Truncation


@dataclass(frozen=True)
class RankContext:
    """What all the parts of a job share on one rank."""

    ranks: Ranks
    display: Display  # silent but on rank 0
    cleanup: ExitStack  # for what must be closed when the job ends
    stop: StopRequest


@dataclass(frozen=True)
class RolloutStages:
    """The stages that training and evaluation have in common."""

    sampler: Sampler
    scoring: Scoring
    exchange: Exchange


def load_inputs(
    config: Config,
    context: RankContext,
    format_1_tokens: bool = False,
    purpose: Purpose = "training",
    weights: Path | None = None,
) -> Inputs:
    """Check all that can be checked before the model loads. If `epochs` is set, it becomes the config's `steps`.

    `weights` is the run or the checkpoint that will be loaded over the model. What it trained on is not held out.
    """
    display = context.display
    if config.rollout.engine == "vllm":
        require_vllm(config.vllm, context.ranks)
    if config.log.tensorboard:
        require_tensorboard()
    display.start_phase("loading the rewards and the data", 0)
    past = context.ranks.from_main(lambda: past_of(config.model.name, config.model.adapter, weights))
    inputs = read_inputs(config, context.cleanup, display.warn, format_1_tokens, purpose, past)
    try_out(config.gspo, [name for task in inputs.tasks.values() for name in task.scorer.names])
    if config.epochs and purpose == "training":
        config.steps = display.steps = inputs.steps_for(config.epochs, config.rollout.prompts)
        config.epochs = None
    return inputs


def load_policy(config: Config, inputs: Inputs, context: RankContext, trainable: bool = True) -> Assembly:
    """Load the model in the best precision that it fits, choose its fast paths, and say what was chosen."""
    ranks = context.ranks
    display = context.display
    display.start_phase("loading the model", 0)
    keep_freed_memory(ranks.device)
    context.cleanup.enter_context(pinned_arithmetic())  # now that the user's reward files have been imported
    holders = ranks.holders
    by_layer = holders.sharded and (config.rollout.engine == "vllm" or ranks.has_own_samplers)
    trainable = trainable and ranks.trainers.is_member

    def assemble_in(precision: str) -> Assembly:
        return assemble(inputs.source, config.model, config.lora, config.seed, holders, precision, trainable, by_layer)

    precisions = precisions_to_try(config.model.precision, ranks.device)
    assembly = first_that_fits(precisions, assemble_in, inputs.trial_prompt, ranks)
    if assembly.precision != precisions[0]:
        display.say(f"This model overflows fp16, so model.precision=auto takes {assembly.precision}.")
    if config.model.compile:
        display.start_phase("compiling", 0)
        compile_and_compare(assembly.policy, assembly.snapshot)
    for line in [*setup_lines(config, assembly, ranks), *token_lines(inputs.source), *_task_lines(config, inputs)]:
        display.say(line)
    return assembly


def _task_lines(config: Config, inputs: Inputs) -> Iterator[str]:
    yield data_line(len(inputs.training), sum(map(len, inputs.held_out)))
    for name, task in inputs.tasks.items():
        if name:
            share = inputs.training.shares.get(name, 0)
            yield task_line(name, float(share), len(task.training), len(task.held_out), task.scorer.names)
        yield from episode_lines(task.config, task.player.task.tool_names)
        if len(task.held_out):
            yield from pass_lines(config.eval, task.scorer.names, task.pass_reward)


def build_stages(config: Config, inputs: Inputs, assembly: Assembly, context: RankContext) -> Stages:
    """All that a step goes through. Call it before a checkpoint is restored: the KL term's reference is taken now."""
    ranks = context.ranks
    settings = config.rollout
    sizes = sizes_for(config, assembly.policy, ranks)
    turns = DeviceTurns(ranks.device)
    rollout = build_rollout_stages(config, inputs, assembly, context, turns)
    truncation = Truncation(settings.top_k, settings.top_p)
    sampling = _sampling(inputs.tokens, settings.max_new_tokens, settings.temperature, truncation)
    max_unscored = config.scoring.max_unscored
    schedule = PromptSchedule(settings, inputs.training, sampling, config.seed, max_unscored, config.steps)
    learner: Learner | NoLearner = NoLearner()
    if ranks.trainers.is_member:
        learner = build_learner(config, assembly, ranks, rollout.sampler.engine, context.display.start_phase)
        learner.passes.give_way = turns.give_way
        if learner.previous:
            rollout.sampler.as_after = learner.previous.as_after
    for line in batch_plan(config, len(inputs.training), sizes.pass_tokens):
        context.display.say(line)
    if settings.prompts < ranks.samplers.count and not rollout.exchange.may_split_groups:
        context.display.warn(
            f"Only {settings.prompts} of {ranks.samplers.count} ranks will sample. A group stays on one rank if it has "
            "an environment, or with rollout.lag=1 and no distributed.samplers. Raise rollout.prompts."
        )
    weights = {name: task.scorer.weights for name, task in inputs.tasks.items() if task.weight}
    advantages = Advantages(find_advantage(config.gspo.advantage), weights)
    lookahead = Lookahead(rollout.sampler, turns)
    return Stages(schedule, rollout.sampler, rollout.scoring, rollout.exchange, advantages, learner, lookahead, ranks)


def build_rollout_stages(
    config: Config, inputs: Inputs, assembly: Assembly, context: RankContext, turns: DeviceTurns | None = None
) -> RolloutStages:
    """The engine, and the stages around it."""
    engine, check = _build_engine(config, inputs, assembly, context)
    if turns and overlaps_on_one_device(config):
        assembly.snapshot.outlives_updates = True
        engine = TakingTurns(engine, turns)
    start_phase = context.display.start_phase
    cast = Cast({name: task.player for name, task in inputs.tasks.items()}, context.stop)
    scorers = {name: task.scorer for name, task in inputs.tasks.items()}
    # An environment cannot be sent to the rank that scores its group, and nothing can while an update is under way.
    has_environments = any(task.config.environment for task in inputs.tasks.values())
    exchange = Exchange(context.ranks, context.stop, not (has_environments or overlaps_on_one_device(config)))
    return RolloutStages(
        Sampler(engine, cast, exchange, start_phase, check),
        Scoring(scorers, config.scoring.max_unscored, config.steps, context.stop, start_phase, context.display.warn),
        exchange,
    )


def _build_engine(
    config: Config, inputs: Inputs, assembly: Assembly, context: RankContext
) -> tuple[Engine, Callable[[], None] | None]:
    """The one that `rollout.engine` names, and how to check it once it is loaded."""
    ranks = context.ranks
    policy = assembly.policy
    sizes = sizes_for(config, policy, ranks)
    budget = sizes.budget
    engine: Engine
    if config.rollout.engine == "vllm":  # on ranks that only train too: vLLM forms its groups among all ranks
        engine, freshness = _build_vllm(config.vllm, inputs.source, assembly, budget, context)
        check = partial(freshness.try_engine, engine, inputs.trial_prompt, config.rollout.temperature)
    else:
        largest_pass = max(budget.prefill_tokens, config.rollout.max_new_tokens)
        needed_elsewhere = update_bytes(policy, largest_pass, sizes.holds_whole_gradients)
        engine = NativeEngine(assembly.snapshot, budget, needed_elsewhere)
        check = None
    if not ranks.has_own_samplers:
        return engine, check
    link = ranks.team([0, *ranks.samplers.members])
    if ranks.trainers.is_member:
        return WeightSender(policy, assembly.snapshot, link), None
    return WeightReceiver(engine, policy, link), check


def _build_vllm(
    settings: VllmConfig, source: ModelSource, assembly: Assembly, budget: Budget, context: RankContext
) -> tuple[Engine, FreshnessCheck]:
    ranks = context.ranks
    context.display.start_phase("starting vLLM", 0)
    vllm = start_vllm(settings, source, assembly.policy, budget, ranks)
    engine = VllmEngine(vllm, assembly.policy, ranks.in_blocks_of(settings.tensor_parallel))
    context.cleanup.callback(engine.close)
    precision = assembly.precision
    if precision == "fp16" and samples_in_bf16(vllm):
        precision = "bf16"
        context.display.say("vLLM samples this model in bf16. The trainer stays in fp16, and so does the ratio.")
    return engine, FreshnessCheck(assembly.policy, ranks.holders, settings.max_gap or STALE_GAPS[precision])


def build_learner(config: Config, assembly: Assembly, ranks: Ranks, engine: Engine, start_phase: StartPhase) -> Learner:
    """The learner, with the weights as they are now for its reference."""
    policy = assembly.policy
    trainers = ranks.trainers
    gspo = config.gspo_in_use()
    lag = config.rollout.lag
    weights = policy.trained_weights()
    sizes = sizes_for(config, policy, ranks)
    sampler_is_exact = config.rollout.engine == "native" and assembly.precision == "fp32" and not config.lora.quantize
    batcher = Batcher(
        gspo.minibatches,
        sizes.pass_tokens,
        shared_prompt=policy.shortcuts.shared_prompt,
        skip_zero_advantage=not gspo.needs_every_response(),
        ranks=trainers.count,
        in_lockstep=trainers.sharded,
        weighting=gspo.weighting,
        max_new_tokens=config.rollout.max_new_tokens,
        attention_span=attention_span(policy),
    )
    return Learner(
        gspo,
        policy,
        Reference(weights.values()) if gspo.kl_coef else None,
        Optimizer(config.optim, weights, trainers, scale_loss=assembly.precision == "fp16"),
        PassRunner(batcher, trainers, engine.release_kept_memory, policy.rounded.stop_holding),
        trainers,
        config.rollout.temperature,
        config.steps,
        recompute_old_logprobs=gspo.old_logprobs == "trainer" and (lag > 0 or not sampler_is_exact),
        start_phase=start_phase,
        previous=PreviousWeights(weights) if lag else None,
        holds_whole_gradients=all(trainers.gather(sizes.holds_whole_gradients)),
    )


def build_evaluator(config: Config, inputs: Inputs, stages: Stages | RolloutStages) -> Evaluator:
    """The evaluator, which samples as the `eval` settings say."""
    settings = config.eval
    limit = settings.max_new_tokens or config.rollout.max_new_tokens
    sampling = _sampling(inputs.tokens, limit, config.eval_temperature(), Truncation(settings.top_k, settings.top_p))
    pass_rewards = {name: task.pass_reward for name, task in inputs.tasks.items()}
    parts = stages.sampler, stages.scoring, stages.exchange
    return Evaluator(settings, inputs.held_out, sampling, config.seed, *parts, pass_rewards)


def _sampling(tokens: ResponseTokens, limit: int, temperature: float, truncation: Truncation) -> Sampling:
    ends_turn = tokens.ends_turn if tokens.stop_strings else None
    return Sampling(limit, temperature, tokens.stop_ids, truncation, ends_turn)


def build_checkpoints(config: Config, inputs: Inputs, stages: Stages, warn: Callable[[str], None]) -> Checkpoints:
    """The run's checkpoints, which know the weights, the data and the rewards' code that it started from."""
    trainers = stages.ranks.trainers
    writers = stages.ranks.team(trainers.members, HOST, "checkpoints")
    learner = stages.learner
    if isinstance(learner, NoLearner):
        return Checkpoints(config.checkpoint)
    origins = inputs.origins(fingerprints(config.model))
    folder = RunFolder(str(config.output_dir))
    return TrainerCheckpoints(
        config.checkpoint, folder, learner.optimizer, learner.previous, trainers, writers, origins, warn
    )


def build_trackers(
    config: Config, inputs: Inputs, folder: RunFolder, precision: str, context: RankContext
) -> list[Tracker]:
    """All that hears about the run, on rank 0."""
    warn = context.display.warn
    adviser = Adviser(config, precision, folder.rows(METRICS), warn)
    logs = JsonlLogs(folder, config.log.sample_groups, inputs.evaluation_digest(), inputs.marks_of, warn)
    context.display.store_warnings_with(logs.log_warning)
    trackers = [logs, context.display, adviser]
    if config.log.report:
        from gspo_trainer.tracking.report import Report  # matplotlib is slow to import, and other ranks do without

        report = Report(folder, config.eval.every, warn)
        context.cleanup.callback(report.refresh)
        trackers.append(report)
    if config.log.tensorboard:
        tensorboard = TensorBoardLog(folder.path / "tensorboard", warn)
        context.cleanup.callback(tensorboard.close)
        trackers.append(tensorboard)
    if config.wandb.project and config.wandb.mode != "disabled":
        from gspo_trainer.tracking.wandb_run import WandbRun  # slow to import, and it starts a service

        remote = WandbRun(config.wandb, masked(asdict(config)), config.log.sample_groups, folder, warn)
        context.cleanup.push(lambda error_type, *_: remote.close(failed=error_type is not None))
        trackers.append(remote)
    return trackers


# MERGED: What every job sets up around its work.
TALKATIVE = "transformers", "datasets", "huggingface_hub", "accelerate", "bitsandbytes", "matplotlib"


@contextmanager
def as_rank(config: Config, stderr: bool = False) -> Iterator[RankContext]:
    """Join the other ranks and start the display. Running out of memory inside becomes advice."""
    escape_what_stdout_cannot_encode()
    # The native engine samples from a whole copy, so shards would only add to that.
    samplers_may_shard = config.rollout.engine == "vllm"
    with quiet_libraries(), joined(config.distributed, samplers_may_shard) as ranks, ExitStack() as cleanup:
        display = Display(config.steps, quiet=not ranks.is_main, stderr=stderr)
        ranks.on_notice = display.warn
        try:
            with display.live():
                yield RankContext(ranks, display, cleanup, StopRequest())
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise RunError(out_of_memory_message(display.phase)) from None
            raise


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide their loading bars and advice, which are about other ways of using them. The caller's settings come back."""
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"(torch|transformers|peft|datasets|accelerate|bitsandbytes|vllm)\b")
        warnings.filterwarnings("ignore", message="Glyph .* missing from")  # the browser sets a chart's text
        for logger in map(logging.getLogger, TALKATIVE):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers.logging.is_progress_bar_enabled():
            undo.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        if not datasets.are_progress_bars_disabled():
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        yield


# MERGED: How a rank divides its memory between the sampler and the updates, where the config leaves that open.
class Sizes(NamedTuple):
    """They follow from the config and the shapes alone."""

    pass_tokens: int
    budget: Budget
    holds_whole_gradients: bool


def overlaps_on_one_device(config: Config) -> bool:
    """Whether a rank samples while it trains, and so needs the memory of both at once."""
    return config.rollout.lag > 0 and not config.distributed.samplers


def sizes_for(config: Config, policy: Policy, ranks: Ranks) -> Sizes:
    """This rank's."""
    device = policy.device
    overlaps = overlaps_on_one_device(config)
    has_memory_to_itself = ranks.holders.sharded and not overlaps
    pass_tokens = config.optim.micro_batch_tokens or memory.default_micro_batch_tokens(policy, has_memory_to_itself)

    is_native = config.rollout.engine == "native"
    weights = memory.snapshot_bytes(policy)
    if not is_native:
        weights = sum(weight.numel() for weight in policy.parameters()) * policy.compute_dtype.itemsize
    cache = default_cache_bytes(device)
    if config.rollout.cache_gb:
        cache = int(config.rollout.cache_gb * 2**30)
    elif is_native or overlaps:
        updates = memory.update_bytes(policy, pass_tokens) if overlaps else 0
        cache = memory.cache_that_fits(policy, cache, beside=weights + updates)
    budget = Budget(config.rollout.max_rows, cache, pass_tokens, default_burst(device), default_block_size(device))

    during_updates = weights + cache if overlaps else 0
    holds_whole = ranks.holders.sharded and memory.has_room_for_whole_gradients(policy, pass_tokens, during_updates)
    return Sizes(pass_tokens, budget, holds_whole)
