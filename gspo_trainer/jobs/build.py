"""Start-up, in order: join the ranks, read the inputs, load the model, build the stages, restore a checkpoint.

It is the only place that picks implementations. All ranks call each function together.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import datasets
import transformers

from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import task_configs
from gspo_trainer.data.prompts import Purpose
from gspo_trainer.distributed.ranks import HOST, Ranks, joined
from gspo_trainer.engines.base import (
    Budget,
    ColocatedEngine,
    Parking,
    default_block_size,
    default_burst,
    default_cache_bytes,
)
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.snapshot import LoadedModel
from gspo_trainer.engines.vllm import VllmEngine, require_vllm, samples_in_bf16, start_vllm
from gspo_trainer.engines.weight_sync import STALE_GAPS, FreshnessCheck, WeightSync
from gspo_trainer.errors import RunError, UserError
from gspo_trainer.jobs.inputs import Inputs, read_inputs
from gspo_trainer.jobs.loading import load_first_that_fits, load_in, load_teachers
from gspo_trainer.learn import memory
from gspo_trainer.learn.algorithm import Advantages, find_advantage, try_out
from gspo_trainer.learn.balance import attention_span
from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.warm_start import WarmStart
from gspo_trainer.learn.weight_copies import PreviousWeights, Reference
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.source import fingerprints
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.probes.fast_paths import compile_and_compare
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.rollout.sampler import RolloutSharder, Sampler
from gspo_trainer.rollout.schedule import PromptSchedule
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.runtime.device_lock import DeviceLock
from gspo_trainer.runtime.gpus import pinned_arithmetic
from gspo_trainer.runtime.out_of_memory import is_out_of_memory, out_of_memory_message
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.formats import Progress
from gspo_trainer.storage.provenance import began_in_format_1, past_of
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tracking import summary
from gspo_trainer.tracking.advice import Adviser
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.logs import JsonlLogs, TensorBoardLog, require_tensorboard
from gspo_trainer.tracking.results import starting_score
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode
from gspo_trainer.train import Run, Stages
from gspo_trainer.types import Engine, OnStep, SamplingParams, StartPhase, TopKTopP, Tracker

TALKATIVE = "transformers", "datasets", "huggingface_hub", "accelerate", "bitsandbytes", "matplotlib"


@dataclass(frozen=True)
class RankContext:
    """What all the parts of a job share on one rank."""

    ranks: Ranks
    display: Display  # silent but on rank 0
    cleanup: ExitStack  # for what must be closed when the job ends
    stop: StopRequest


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


def load_inputs(
    config: Config, context: RankContext, purpose: Purpose = "training", weights: Path | None = None
) -> Inputs:
    """Check all that can be checked before the model loads.

    `weights` is the run, checkpoint or model to go on from or to score. What it trained on is not held out.
    """
    display = context.display
    if config.rollout.engine == "vllm":
        require_vllm(config.vllm, context.ranks)
    if config.log.tensorboard:
        require_tensorboard()
    display.start_phase("loading the rewards and the data", 0)
    past = context.ranks.broadcast_result(past_of, config.model.name, config.model.adapter, weights)
    format_1_tokens = weights is not None and context.ranks.broadcast_result(began_in_format_1, weights)
    inputs = read_inputs(config, context.cleanup, display.warn, format_1_tokens, purpose, past)
    try_out(config.gspo, [name for task in inputs.tasks.values() for name in task.scorer.names])
    return inputs


def with_steps(config: Config, inputs: Inputs) -> Config:
    """Now that the data is known: `epochs` as a number of steps, and whether the model is loaded to see."""
    config = config.changed({"model.vision": inputs.source.sees})
    if not config.epochs:
        return config
    return config.changed({"steps": inputs.steps_for(config.epochs, config.rollout.prompts), "epochs": None})


def load_policy(config: Config, inputs: Inputs, context: RankContext, trainable: bool = True) -> LoadedModel:
    """Load the model in the best precision that it fits, choose its fast paths, and say what was chosen."""
    ranks = context.ranks
    display = context.display
    display.start_phase("loading the model", 0)
    keep_freed_memory(ranks.device)
    context.cleanup.enter_context(pinned_arithmetic())  # now that the user's reward files have been imported
    group = ranks.data_parallel
    by_layer = group.sharded and (config.rollout.engine == "vllm" or ranks.has_own_samplers)
    trainable = trainable and ranks.trainers.is_member
    load = partial(
        load_in, inputs.source, config.model, config.lora, config.seed, group, trainable=trainable, by_layer=by_layer
    )
    loaded = load_first_that_fits(load, config.model.precision, inputs.trial_prompt, ranks)
    if loaded.overflows_fp16:
        display.say(f"This model overflows fp16, so model.precision=auto takes {loaded.precision}.")
    if config.model.compile:
        display.start_phase("compiling", 0)
        compile_and_compare(loaded.policy, loaded.snapshot)
    for line in [*summary.setup_lines(config, inputs.source, loaded, ranks), *_task_lines(config, inputs)]:
        display.say(line)
    return loaded


def _task_lines(config: Config, inputs: Inputs) -> Iterator[str]:
    yield summary.data_line(inputs.training_count, sum(map(len, inputs.held_out)))
    if shown := inputs.demonstrations:
        yield summary.warm_start_line(len(shown.prompts), shown.config.epochs, shown.steps)
    for name, task in inputs.tasks.items():
        if name:
            share = float(inputs.training.shares(1).get(name, 0))
            count = None if task.generator and task.weight else len(task.training)
            varies = any(isinstance(weight, dict) for weight in inputs.training.weights.values())
            yield summary.task_line(name, share, count, len(task.held_out), task.scorer.names, varies)
        yield from summary.episode_lines(task.config, task.runner.task.tool_names)
        if len(task.held_out):
            yield from summary.pass_lines(config.eval, task.scorer.names, task.pass_reward)


class Sizes(NamedTuple):
    """How much memory the passes and the engine may take. It follows from the config and the shapes."""

    pass_tokens: int
    budget: Budget
    holds_whole_gradients: bool
    parking: Parking | None


def overlaps_on_one_device(config: Config) -> bool:
    """Whether a rank samples while it trains, and so needs the memory of both at once."""
    return config.rollout.lag > 0 and not config.distributed.samplers


def sizes_for(config: Config, policy: Policy, ranks: Ranks) -> Sizes:
    """The sizes for this rank."""
    device = policy.device
    overlaps = overlaps_on_one_device(config)
    has_memory_to_itself = ranks.data_parallel.sharded and not overlaps
    pass_tokens = config.optim.micro_batch_tokens or memory.default_micro_batch_tokens(policy, has_memory_to_itself)

    weights = memory.snapshot_bytes(policy)
    if config.rollout.engine == "vllm":
        whole = sum(weight.numel() for weight in policy.parameters()) * policy.compute_dtype.itemsize
        weights = whole // config.vllm.tensor_parallel
    cache, parking = _cache_size(config, policy, weights, pass_tokens)
    budget = Budget(config.rollout.max_rows, cache, pass_tokens, default_burst(device), default_block_size(device))

    during_updates = weights + cache if overlaps else 0
    holds_whole = ranks.data_parallel.sharded and memory.has_room_for_whole_gradients(
        policy, pass_tokens, during_updates
    )
    return Sizes(pass_tokens, budget, holds_whole, parking)


def _cache_size(config: Config, policy: Policy, engine_weights: int, pass_tokens: int) -> tuple[int, Parking | None]:
    """Only the paged cache may have all that is left: it grows with its use, and what its passes need is known."""
    rollout = config.rollout
    if rollout.cache_gb:
        return int(rollout.cache_gb * 2**30), None
    overlaps = overlaps_on_one_device(config)
    reference = memory.trained_bytes(policy) if config.gspo_in_use().kl_coef else 0
    beside = engine_weights + reference + (memory.update_bytes(policy, pass_tokens) if overlaps else 0)
    cache = memory.cache_that_fits(policy, default_cache_bytes(policy.device), beside)
    is_paged = rollout.engine == "native" and policy.fast_paths.shared_cache
    # Without the flash kernel, a long prompt's attention takes memory by the square of its length.
    if overlaps or not is_paged or Kernel.FLASH_ATTENTION not in policy.kernels or not memory.has_gpu_to_itself(policy):
        return cache, None
    longest = config.data.max_prompt_tokens or memory.LONG_PROMPT_TOKENS
    longest += max(
        config.eval.max_new_tokens or 0, *(task.rollout.max_new_tokens for task in task_configs(config).values())
    )
    left = memory.left_for_cache(policy, beside, rollout.max_rows, max(pass_tokens, longest))
    cache = max(cache, left)
    if config.optim.name != "adamw":
        return cache, None
    return cache, memory.parking_for(policy, cache, left, beside, rollout.max_new_tokens)


def build_stages(config: Config, inputs: Inputs, loaded: LoadedModel, context: RankContext) -> Stages:
    """All that a step goes through. Call it before a checkpoint is restored: the KL term's reference is taken now."""
    ranks = context.ranks
    settings = config.rollout
    say = context.display.say
    teachers = load_teachers(config, inputs, loaded.policy, ranks.trainers, say) if ranks.trainers.is_member else []
    sizes = sizes_for(config, loaded.policy, ranks)
    sampling = _sampling(
        inputs.tokens, settings.max_new_tokens, settings.temperature, TopKTopP(settings.top_k, settings.top_p)
    )
    max_unscored = config.scoring.max_unscored
    schedule = PromptSchedule(settings, inputs.training, sampling, config.seed, max_unscored, config.steps)
    lock = DeviceLock(ranks.device)
    previous = PreviousWeights(loaded.policy.trained_weights()) if settings.lag and ranks.trainers.is_member else None
    sampler = build_sampler(config, inputs, loaded, context, lock, previous)
    weights = {name: task.scorer.weights for name, task in inputs.tasks.items() if task.weight}
    advantages = Advantages(find_advantage(config.gspo.advantage), weights)
    learner = warm_start = None
    if ranks.trainers.is_member:
        learner = build_learner(config, loaded, ranks, sampler.engine, context.display.start_phase, lock, previous)
        learner.teachers = teachers
        for teacher in teachers:
            teacher.passes.engine, teacher.passes.lock = sampler.engine, lock
        if inputs.demonstrations:
            warm_start = WarmStart.before(learner, inputs.demonstrations.steps, config.warm_start.lr)

    for line in summary.batch_plan(config, inputs.training_count, sizes.pass_tokens) if config.steps else []:
        say(line)
    if ranks.device.type == "cuda" and not ranks.has_own_samplers:
        say(summary.cache_line(sizes.budget.cache_bytes, sizes.parking))
    if settings.prompts < ranks.samplers.count and not sampler.sharder.may_split_groups:
        context.display.warn(
            f"Only {settings.prompts} of {ranks.samplers.count} ranks will sample. A group stays on one rank if it has "
            "an environment, or with rollout.lag=1 and no distributed.samplers. Raise rollout.prompts."
        )
    scoring = build_scoring(config, inputs, context)
    return Stages(
        ranks, schedule, sampler.sharder, sampler, scoring, advantages, learner, lock, inputs.demonstrations, warm_start
    )


def build_sampler(
    config: Config,
    inputs: Inputs,
    loaded: LoadedModel,
    context: RankContext,
    lock: DeviceLock | None = None,
    previous: PreviousWeights | None = None,
) -> Sampler:
    """The engine that `rollout.engine` names, and all around it. Only a run with a lag needs the last two."""
    ranks = context.ranks
    policy = loaded.policy
    sizes = sizes_for(config, policy, ranks)
    overlaps = overlaps_on_one_device(config)
    engine: Engine | None
    check = None
    if config.rollout.engine == "vllm":  # on ranks that only train too: vLLM forms its groups among all ranks
        engine, check = _build_vllm(config, inputs, loaded, sizes.budget, context)
    else:
        largest_pass = max(sizes.budget.prefill_tokens, config.rollout.max_new_tokens)
        needed_elsewhere = memory.update_bytes(policy, largest_pass, sizes.holds_whole_gradients)
        engine = NativeEngine(loaded.snapshot, sizes.budget, needed_elsewhere, outlives_updates=overlaps)
    if not ranks.samplers.is_member:
        engine = None
    elif lock and overlaps:
        engine = ColocatedEngine(engine, lock)
    link = ranks.communicator([0, *ranks.samplers.members]) if ranks.has_own_samplers else None
    weights = WeightSync(policy, loaded.snapshot, engine, link, previous.as_after if previous else None, check)
    # An environment cannot be sent to the rank that scores its group, and nothing can while an update is under way.
    tasks = [task.runner.task for task in inputs.tasks.values()]
    stays_whole = overlaps or any(task.environments or (task.agent and task.agent.scores_groups) for task in tasks)
    sharder = RolloutSharder(ranks, context.stop, may_split_groups=not stays_whole)
    runners = {name: task.runner for name, task in inputs.tasks.items()}
    return Sampler(engine, weights, runners, sharder, context.display.start_phase)


def _build_vllm(
    config: Config, inputs: Inputs, loaded: LoadedModel, budget: Budget, context: RankContext
) -> tuple[Engine, FreshnessCheck]:
    ranks = context.ranks
    context.display.start_phase("starting vLLM", 0)
    vllm = start_vllm(config.vllm, inputs.source, loaded.policy, budget, ranks)
    engine = VllmEngine(vllm, loaded.policy, ranks.in_blocks_of(config.vllm.tensor_parallel))
    context.cleanup.callback(engine.close)
    precision = loaded.precision
    if precision == "fp16" and samples_in_bf16(vllm):
        precision = "bf16"
        context.display.say("vLLM samples this model in bf16. The trainer stays in fp16, and so does the ratio.")
    limit = config.vllm.max_gap or STALE_GAPS[precision]
    check = FreshnessCheck(loaded.policy, ranks.data_parallel, limit, inputs.trial_prompt, config.rollout.temperature)
    return engine, check


def build_scoring(config: Config, inputs: Inputs, context: RankContext) -> Scoring:
    """Each task's rewards, as one stage."""
    scorers = {name: task.scorer for name, task in inputs.tasks.items()}
    display = context.display
    limits = {name: task.limits for name, task in inputs.tasks.items()}
    return Scoring(
        scorers, limits, config.scoring.max_unscored, config.steps, context.stop, display.start_phase, display.warn
    )


def build_learner(
    config: Config,
    loaded: LoadedModel,
    ranks: Ranks,
    engine: Engine | None,
    start_phase: StartPhase,
    lock: DeviceLock | None = None,
    previous: PreviousWeights | None = None,
) -> Learner:
    """The learner, with the weights as they are now for its reference."""
    policy = loaded.policy
    trainers = ranks.trainers
    gspo = config.gspo_in_use()
    lag = config.rollout.lag
    weights = policy.trained_weights()
    sizes = sizes_for(config, policy, ranks)
    sampler_is_exact = config.rollout.engine == "native" and loaded.precision == "fp32" and not config.lora.quantize
    batcher = Batcher(
        gspo.minibatches,
        sizes.pass_tokens,
        shared_prompt=policy.fast_paths.shared_prompt,
        skip_zero_advantage=not gspo.needs_every_response(),
        ranks=trainers.count,
        in_lockstep=trainers.sharded,
        weighting=gspo.weighting,
        max_new_tokens=config.rollout.max_new_tokens,
        attention_span=attention_span(policy),
    )
    optimizer = Optimizer(config.optim, weights, trainers, scale_loss=loaded.precision == "fp16")
    if sizes.parking and isinstance(engine, NativeEngine):
        engine.allow_parking(sizes.parking, optimizer.park_moments)
    return Learner(
        gspo,
        policy,
        Reference(weights.values()) if gspo.kl_coef else None,
        optimizer,
        PassRunner(batcher, trainers, policy, engine, lock),
        trainers,
        config.rollout.temperature,
        config.steps,
        recompute_old_logprobs=gspo.old_logprobs == "trainer" and (lag > 0 or not sampler_is_exact),
        start_phase=start_phase,
        previous=previous,
        holds_whole_gradients=all(trainers.all_gather(sizes.holds_whole_gradients)),
    )


def build_evaluator(config: Config, inputs: Inputs, sampler: Sampler, scoring: Scoring) -> Evaluator:
    """The evaluator, which samples as the `eval` settings say."""
    settings = config.eval
    limit = settings.max_new_tokens or config.rollout.max_new_tokens
    sampling = _sampling(inputs.tokens, limit, config.eval_temperature(), TopKTopP(settings.top_k, settings.top_p))
    pass_rewards = {name: task.pass_reward for name, task in inputs.tasks.items()}
    return Evaluator(settings, inputs.held_out, sampling, config.seed, sampler, scoring, pass_rewards)


def _sampling(tokens: ResponseTokens, limit: int, temperature: float, truncation: TopKTopP) -> SamplingParams:
    ends_turn = tokens.ends_turn if tokens.stop_strings else None
    return SamplingParams(limit, temperature, tokens.stop_ids, truncation, ends_turn)


def restore_run(
    config: Config, inputs: Inputs, stages: Stages, precision: str, context: RankContext, on_step: OnStep | None
) -> Run:
    """The run as its newest sound checkpoint left it, if it has one, with its logs open."""
    ranks = context.ranks
    warn = context.display.warn
    folder = RunFolder(str(config.output_dir))
    writers = ranks.communicator(ranks.trainers.members, HOST, "checkpoints")
    checkpoints, progress, log_sizes = None, Progress(), dict[str, int]()
    provenance = inputs.provenance(fingerprints(config.model) | _teachers_fingerprints(inputs))
    if not ranks.on_one_machine:
        ranks.require_same(provenance.by_setting())
    if learner := stages.learner:
        state = learner.optimizer, learner.previous, learner.reference
        checkpoints = Checkpoints(
            config.checkpoint, folder, *state, ranks.trainers, writers, provenance, warn, stages.first_step
        )
        progress, log_sizes = checkpoints.restore()
    progress = ranks.broadcast_object(progress)
    if progress.step < 0 and not stages.demonstrations:
        raise UserError(f"The run in {folder.path} is in its warm start, so it needs warm_start.path.")
    stages = replace(stages, schedule=replace(stages.schedule, history=progress.history))
    resuming = f", resuming after step {progress.step}" if progress.step != stages.first_step else ""
    context.display.say(f"Folder   {folder.path}{resuming}\n")

    trackers = []
    if ranks.is_main:
        folder.start(config, log_sizes, warn)
        trackers = build_trackers(config, inputs, folder, precision, context)
    metric = config.checkpoint.best_metric
    best = progress.best if progress.best and progress.best.metric == metric else None
    start = ranks.broadcast_result(starting_score, folder, metric, inputs.evaluation_digest())
    if start and not (best and best.beats(start)):  # as in a branch
        best = start
    evaluator = build_evaluator(config, inputs, stages.sampler, stages.scoring)
    return Run(config, stages, evaluator, checkpoints, trackers, warn, on_step, replace(progress, best=best))


def _teachers_fingerprints(inputs: Inputs) -> dict[str, str]:
    teachers = [task.config.teacher_settings(sees=False) for task in inputs.tasks.values() if task.teacher]
    return {"teacher.name": " ".join(fingerprints(each)["model.name"] for each in teachers)} if teachers else {}


def build_trackers(
    config: Config, inputs: Inputs, folder: RunFolder, precision: str, context: RankContext
) -> list[Tracker]:
    """All that hears about the run, on rank 0."""
    warn = context.display.warn
    adviser = Adviser(config, precision, folder.rows(METRICS), warn)
    logs = JsonlLogs(folder, config.log.sample_groups, inputs.evaluation_digest(), warn)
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

        remote = WandbRun(config, folder, warn)
        context.cleanup.push(lambda error_type, *_: remote.close(failed=error_type is not None))
        trackers.append(remote)
    return trackers
