"""From a config to the objects of a run. The only place that picks implementations."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial

from gspo_trainer.config.schema import Config, VllmConfig
from gspo_trainer.engines.budget import Budget, default_block_size, default_burst, default_cache_bytes
from gspo_trainer.engines.freshness import STALE_GAPS, FreshnessCheck
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.vllm.engine import VllmEngine
from gspo_trainer.engines.vllm.setup import require_vllm, samples_in_bf16, start_vllm
from gspo_trainer.inputs import Inputs, read_inputs
from gspo_trainer.learn.advantages import Advantages
from gspo_trainer.learn.algorithm import find_advantage, try_out
from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.memory import default_micro_batch_tokens, update_bytes
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.reference import Reference
from gspo_trainer.model.fingerprint import fingerprints
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.precision import precisions_to_try
from gspo_trainer.model.source import ModelSource
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.rollout.draws import PromptSchedule
from gspo_trainer.rollout.episodes.cast import Cast
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.rollout.exchange import Exchange
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.runtime.gpus import pinned_arithmetic
from gspo_trainer.runtime.ranks import ParallelGroup, Ranks
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.startup.assembly import Assembly, assemble, first_that_fits
from gspo_trainer.startup.compile_probe import compile_and_compare
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tasks.data.prompts import Purpose
from gspo_trainer.tracking.advice import Adviser
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.jsonl import JsonlLogs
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
    config: Config, context: RankContext, format_1_tokens: bool = False, purpose: Purpose = "training"
) -> Inputs:
    """Check all that can be checked before the model loads. If `epochs` is set, it becomes the config's `steps`."""
    display = context.display
    if config.rollout.engine == "vllm":
        require_vllm(config.vllm, context.ranks)
    if config.log.tensorboard:
        require_tensorboard()
    display.start_phase("loading the rewards and the data", 0)
    inputs = read_inputs(config, context.cleanup, display.warn, format_1_tokens, purpose)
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
    by_layer = ranks.sharded and config.rollout.engine == "vllm"

    def assemble_in(precision: str) -> Assembly:
        return assemble(inputs.source, config.model, config.lora, config.seed, ranks, precision, trainable, by_layer)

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
            yield from pass_lines(config.eval, task.scorer.names)


def build_stages(config: Config, inputs: Inputs, assembly: Assembly, context: RankContext) -> Stages:
    """All that a step goes through. Call it before a checkpoint is restored: the KL term's reference is taken now."""
    rollout = build_rollout_stages(config, inputs, assembly, context)
    settings = config.rollout
    truncation = Truncation(settings.top_k, settings.top_p)
    sampling = _sampling(inputs.tokens, settings.max_new_tokens, settings.temperature, truncation)
    schedule = PromptSchedule(settings, inputs.training, sampling, config.seed, config.scoring.max_unscored)
    learner = build_learner(config, assembly, context.ranks, rollout.sampler.engine, context.display.start_phase)
    for line in batch_plan(config, len(inputs.training), learner.passes.batcher.micro_batch_tokens):
        context.display.say(line)
    weights = {name: task.scorer.weights for name, task in inputs.tasks.items() if task.weight}
    advantages = Advantages(find_advantage(config.gspo.advantage), weights)
    return Stages(schedule, rollout.sampler, rollout.scoring, rollout.exchange, advantages, learner, context.ranks)


def build_rollout_stages(config: Config, inputs: Inputs, assembly: Assembly, context: RankContext) -> RolloutStages:
    """The engine that `rollout.engine` names, and the stages around it."""
    budget = _budget(config, assembly.policy)
    engine: Engine
    if config.rollout.engine == "vllm":
        engine, freshness = _build_vllm(config.vllm, inputs.source, assembly, budget, context)
        check = partial(freshness.try_engine, engine, inputs.trial_prompt, config.rollout.temperature)
    else:
        largest_pass = max(budget.prefill_tokens, config.rollout.max_new_tokens)
        engine = NativeEngine(assembly.snapshot, budget, update_bytes(assembly.policy, largest_pass))
        check = None
    start_phase = context.display.start_phase
    cast = Cast({name: task.player for name, task in inputs.tasks.items()})
    scorers = {name: task.scorer for name, task in inputs.tasks.items()}
    return RolloutStages(
        Sampler(engine, cast, context.ranks, context.stop, start_phase, check),
        Scoring(scorers, config.scoring.max_unscored, config.steps, context.stop, start_phase, context.display.warn),
        Exchange(context.ranks, context.stop),
    )


def _budget(config: Config, policy: Policy) -> Budget:
    cache_gb = config.rollout.cache_gb
    cache_bytes = int(cache_gb * 2**30) if cache_gb else default_cache_bytes(policy.device)
    return Budget(
        config.rollout.max_rows,
        cache_bytes,
        _pass_tokens(config, policy),
        default_burst(policy.device),
        default_block_size(policy.device),
    )


def _pass_tokens(config: Config, policy: Policy) -> int:
    return config.optim.micro_batch_tokens or default_micro_batch_tokens(policy)


def _build_vllm(
    settings: VllmConfig, source: ModelSource, assembly: Assembly, budget: Budget, context: RankContext
) -> tuple[Engine, FreshnessCheck]:
    context.display.start_phase("starting vLLM", 0)
    vllm = start_vllm(settings, source, assembly.policy, budget, context.ranks)
    engine = VllmEngine(vllm, assembly.policy, ParallelGroup(context.ranks, settings.tensor_parallel))
    context.cleanup.callback(engine.close)
    precision = assembly.precision
    if precision == "fp16" and samples_in_bf16(vllm):
        precision = "bf16"
        context.display.say("vLLM samples this model in bf16. The trainer stays in fp16, and so does the ratio.")
    return engine, FreshnessCheck(assembly.policy, context.ranks, settings.max_gap or STALE_GAPS[precision])


def build_learner(config: Config, assembly: Assembly, ranks: Ranks, engine: Engine, start_phase: StartPhase) -> Learner:
    """The learner, with the weights as they are now for its reference."""
    policy = assembly.policy
    gspo = config.gspo
    weights = policy.trained_weights()
    sampler_is_exact = config.rollout.engine == "native" and assembly.precision == "fp32" and not config.lora.quantize
    batcher = Batcher(
        gspo.minibatches,
        _pass_tokens(config, policy),
        shared_prompt=policy.shortcuts.shared_prompt,
        skip_zero_advantage=not gspo.needs_every_response(),
        rank=ranks.rank,
        ranks=ranks.count,
        in_lockstep=ranks.sharded,
        weighting=gspo.weighting,
        max_new_tokens=config.rollout.max_new_tokens,
    )
    return Learner(
        gspo,
        policy,
        Reference(weights.values()) if gspo.kl_coef else None,
        Optimizer(config.optim, weights, ranks, scale_loss=assembly.precision == "fp16"),
        PassRunner(batcher, ranks, engine.release_kept_memory, policy.rounded.stop_holding),
        ranks,
        config.rollout.temperature,
        config.steps,
        recompute_old_logprobs=gspo.old_logprobs == "trainer" and not sampler_is_exact,
        start_phase=start_phase,
    )


def build_evaluator(config: Config, inputs: Inputs, stages: Stages | RolloutStages) -> Evaluator:
    """The evaluator, which samples as the `eval` settings say."""
    settings = config.eval
    limit = settings.max_new_tokens or config.rollout.max_new_tokens
    sampling = _sampling(inputs.tokens, limit, config.eval_temperature(), Truncation(settings.top_k, settings.top_p))
    return Evaluator(settings, inputs.held_out, sampling, config.seed, stages.sampler, stages.scoring, stages.exchange)


def _sampling(tokens: ResponseTokens, limit: int, temperature: float, truncation: Truncation) -> Sampling:
    ends_turn = tokens.ends_turn if tokens.stop_strings else None
    return Sampling(limit, temperature, tokens.stop_ids, truncation, ends_turn)


def build_checkpoints(config: Config, inputs: Inputs, learner: Learner, warn: Callable[[str], None]) -> Checkpoints:
    """The run's checkpoints, which know the weights, the data and the rewards' code that it started from."""
    origins = inputs.origins(fingerprints(config.model))
    folder = RunFolder(str(config.output_dir))
    return Checkpoints(config.checkpoint, folder, learner.optimizer, learner.ranks, origins, warn)


def build_trackers(config: Config, folder: RunFolder, precision: str, context: RankContext) -> list[Tracker]:
    """All that hears about the run, on rank 0."""
    warn = context.display.warn
    adviser = Adviser(config.rollout, config.gspo, precision, folder.rows(METRICS), warn)
    trackers = [JsonlLogs(folder, config.log.sample_groups, warn), context.display, adviser]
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

        remote = WandbRun(config.wandb, asdict(config), config.log.sample_groups, folder, warn)
        context.cleanup.push(lambda error_type, *_: remote.close(failed=error_type is not None))
        trackers.append(remote)
    return trackers
