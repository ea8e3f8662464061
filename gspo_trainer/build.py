"""From a config to the objects of a run. The only place that picks implementations."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config, VllmConfig
from gspo_trainer.engines.budget import Budget, default_block_size, default_burst, default_cache_bytes
from gspo_trainer.engines.freshness import STALE_GAPS, FreshnessCheck
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.vllm.engine import VllmEngine
from gspo_trainer.engines.vllm.setup import require_vllm, samples_in_bf16, start_vllm
from gspo_trainer.errors import UserError
from gspo_trainer.learn.advantages import Advantages
from gspo_trainer.learn.algorithm import find_advantage, try_out
from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.memory import default_micro_batch_tokens, update_bytes
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.reference import Reference
from gspo_trainer.model.fingerprint import fingerprints
from gspo_trainer.model.lora import check_adapter
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.precision import precisions_to_try
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rollout.draws import PromptSchedule
from gspo_trainer.rollout.episodes.player import Player
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.rollout.exchange import Exchange
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.runtime.gpus import pinned_arithmetic
from gspo_trainer.runtime.ranks import ParallelGroup, Ranks
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.sandbox.running import configured
from gspo_trainer.startup.assembly import Assembly, assemble, first_that_fits
from gspo_trainer.startup.compile_probe import compile_and_compare
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.origins import PROMPTS, ROWS, Origins
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.prompts import Prompts, load_prompts
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.environments.task import Task
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.tracking.advice import Adviser
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.jsonl import JsonlLogs
from gspo_trainer.tracking.summary import batch_plan, episode_lines, pass_lines, setup_lines, token_lines
from gspo_trainer.tracking.tensorboard_log import TensorBoardLog, require_tensorboard
from gspo_trainer.train import Stages
from gspo_trainer.types import Engine, Sampling, StartPhase, Tracker


@dataclass(frozen=True)
class RankContext:
    """What all the parts of a job share on one rank."""

    ranks: Ranks
    display: Display  # silent but on rank 0
    cleanup: ExitStack  # for what must be closed when the job ends
    stop: StopRequest


@dataclass(frozen=True)
class Inputs:
    """All that can be loaded and checked before the model's weights are."""

    source: ModelSource
    player: Player
    scorer: Scorer
    training: Prompts
    held_out: Prompts


@dataclass(frozen=True)
class RolloutStages:
    """The stages that training and evaluation have in common."""

    sampler: Sampler
    scoring: Scoring
    exchange: Exchange


def load_inputs(config: Config, context: RankContext, format_1_tokens: bool = False) -> Inputs:
    """Load the user's code, the tokenizer and the data, so that a mistake in any of them shows within seconds."""
    display = context.display
    if config.rollout.engine == "vllm":
        require_vllm(config.vllm, context.ranks)
    if config.log.tensorboard:
        require_tensorboard()
    display.start_phase("loading the rewards and the data", 0)
    context.cleanup.enter_context(configured(config.sandbox))
    task = Task(config.tool_names(), config.environment, config.agent, config.rollout)
    context.cleanup.callback(task.close)
    scorer = _build_scorer(config, task)
    context.cleanup.callback(scorer.close)
    try_out(config.gspo, scorer.names)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.lora)
    source = ModelSource(config.model, config.data.chat is not False, format_1_tokens)
    reader = RowReader(config.data, source.tokenizer, task.row_use())
    player = Player(task, source, reader)

    def check_row(row: Row) -> None:
        task.check_row(row)
        scorer.check_scorable(row)

    limit = _prompt_token_limit(config, source)
    training, held_out = load_prompts(
        reader, limit, check_row, display.warn, config.scoring.max_unscored, scorer.columns()
    )
    held_out = held_out.where(slice(config.eval.max_prompts))
    scorer.start_workers()
    return Inputs(source, player, scorer, training, held_out)


def _build_scorer(config: Config, task: Task) -> Scorer:
    entries = reward_entries(config.rewards)
    if not (entries or task.pays):
        raise UserError("The environment has no get_reward method, so rewards is required, as in rewards=my.py:score")
    episode_fields = []
    if task.has_turns:
        episode_fields.append("messages")
    if task.environments:
        episode_fields.append("environment")
    return Scorer(entries, config.scoring, tuple(episode_fields), config.payer() if task.pays else None)


def _prompt_token_limit(config: Config, source: ModelSource) -> int | None:
    context = source.context_length
    new_tokens = config.rollout.max_new_tokens
    if not context:
        return config.data.max_prompt_tokens
    if new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt: the context is {context}.")
    return min(context - new_tokens, config.data.max_prompt_tokens or context)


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
    assembly = first_that_fits(precisions, assemble_in, inputs.training[0].ids, ranks)
    if assembly.precision != precisions[0]:
        display.say(f"This model overflows fp16, so model.precision=auto takes {assembly.precision}.")
    if config.model.compile:
        display.start_phase("compiling", 0)
        compile_and_compare(assembly.policy, assembly.snapshot)
    for line in setup_lines(config, assembly, ranks, len(inputs.training), len(inputs.held_out)):
        display.say(line)
    for line in token_lines(inputs.source):
        display.say(line)
    for line in episode_lines(config, inputs.player.task.tool_names):
        display.say(line)
    if len(inputs.held_out):
        for line in pass_lines(config.eval, inputs.scorer.names):
            display.say(line)
    return assembly


def build_stages(config: Config, inputs: Inputs, assembly: Assembly, context: RankContext) -> Stages:
    """All that a step goes through. Call it before a checkpoint is restored: the KL term's reference is taken now."""
    rollout = build_rollout_stages(config, inputs, assembly, context)
    schedule = PromptSchedule(
        config.rollout, inputs.training, inputs.source.stop_ids, config.seed, config.scoring.max_unscored
    )
    learner = build_learner(config, assembly, context.ranks, rollout.sampler.engine, context.display.start_phase)
    for line in batch_plan(config, len(inputs.training), learner.passes.batcher.micro_batch_tokens):
        context.display.say(line)
    advantages = Advantages(find_advantage(config.gspo.advantage), inputs.scorer.weights)
    return Stages(schedule, rollout.sampler, rollout.scoring, rollout.exchange, advantages, learner, context.ranks)


def build_rollout_stages(config: Config, inputs: Inputs, assembly: Assembly, context: RankContext) -> RolloutStages:
    """The engine that `rollout.engine` names, and the stages around it."""
    budget = _budget(config, assembly.policy)
    engine: Engine
    if config.rollout.engine == "vllm":
        engine, check = _build_vllm(config.vllm, inputs.source, assembly, budget, context)
    else:
        largest_pass = max(budget.prefill_tokens, config.rollout.max_new_tokens)
        engine = NativeEngine(assembly.snapshot, budget, update_bytes(assembly.policy, largest_pass))
        check = None
    start_phase = context.display.start_phase
    return RolloutStages(
        Sampler(engine, inputs.player, context.ranks, context.stop, start_phase),
        Scoring(inputs.scorer, config.steps, context.stop, start_phase, context.display.warn),
        Exchange(context.ranks, context.stop, check),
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
    """The evaluator. Unless a temperature is set, one sample is greedy and several are drawn as in training."""
    temperature = config.eval.temperature
    if temperature is None:
        temperature = 0 if config.eval.samples == 1 else config.rollout.temperature
    sampling = Sampling(config.rollout.max_new_tokens, temperature, inputs.source.stop_ids)
    return Evaluator(
        config.eval, inputs.held_out, sampling, config.seed, stages.sampler, stages.scoring, stages.exchange
    )


def build_checkpoints(config: Config, inputs: Inputs, learner: Learner, warn: Callable[[str], None]) -> Checkpoints:
    """The run's checkpoints, which know the weights, the data and the rewards' code that it started from."""
    training = inputs.training
    origins = Origins(
        fingerprints(config.model) | {PROMPTS: training.fingerprint(), ROWS: training.rows_fingerprint()},
        inputs.scorer.code_digests(),
        inputs.player.task.code_digests(),
        training.corrections,
        inputs.source.format_1_tokens,
        _evaluation_digest(config, inputs),
    )
    folder = RunFolder(str(config.output_dir))
    return Checkpoints(config.checkpoint, folder, learner.optimizer, learner.ranks, origins, warn)


def _evaluation_digest(config: Config, inputs: Inputs) -> str:
    rewards = [(entry.name, entry.weight, entry.args) for entry in reward_entries(config.rewards)]
    held_out = inputs.held_out.fingerprint(), inputs.held_out.rows_fingerprint()
    settings = replace(config.eval, every=0, max_prompts=None), config.rollout.max_new_tokens, config.data.system_prompt
    parts: tuple[object, ...] = rewards, inputs.scorer.code_digests(), held_out, settings
    task = inputs.player.task
    if task.has_turns:
        parts += task.code_digests(), config.rollout.max_turns, config.rollout.max_result_chars
    return hashlib.sha256(repr(parts).encode()).hexdigest()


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
