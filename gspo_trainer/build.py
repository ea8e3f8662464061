"""From a config to the objects of a run. The only place that picks implementations."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config
from gspo_trainer.engines.budget import Budget, default_burst, default_cache_bytes
from gspo_trainer.engines.freshness import STALE_GAPS, FreshnessCheck
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.vllm.engine import VllmEngine
from gspo_trainer.engines.vllm.setup import require_vllm, samples_in_bf16, start_vllm
from gspo_trainer.errors import UserError
from gspo_trainer.learn.batching import Batcher, default_micro_batch_tokens, update_bytes
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.optimizer import Optimizer
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.learn.reference import Reference
from gspo_trainer.model.fingerprint import fingerprints
from gspo_trainer.model.lora import check_adapter
from gspo_trainer.model.precision import precisions_to_try
from gspo_trainer.model.source import ModelSource
from gspo_trainer.rollout.collect import Collector, Responder
from gspo_trainer.rollout.evaluation import Evaluator
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.runtime.gpus import pinned_arithmetic
from gspo_trainer.runtime.ranks import ParallelGroup, Ranks
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.startup.assembly import Assembly, assemble, first_that_fits
from gspo_trainer.startup.kernel_probe import compile_and_compare
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.storage.run_folder import METRICS, RunFolder
from gspo_trainer.tasks.data.prompts import Prompts, load_prompts
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.tracking.advice import Adviser
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.jsonl import JsonlLogs
from gspo_trainer.tracking.report import Report
from gspo_trainer.tracking.summary import setup_lines
from gspo_trainer.tracking.tensorboard_log import TensorBoardLog, require_tensorboard
from gspo_trainer.types import Sampling, Tracker

GOLD_ANSWERS_CHECKED = 2000  # of each kind of prompt; math-verify needs milliseconds for one


@dataclass
class Task:
    """All that can be loaded and checked before the model's weights are."""

    source: ModelSource
    scorer: Scorer
    training: Prompts
    held_out: Prompts


def load_task(config: Config, ranks: Ranks, display: Display, cleanup: ExitStack) -> Task:
    if config.rollout.engine == "vllm":
        require_vllm(config.vllm, ranks)
    if config.log.tensorboard:
        require_tensorboard()
    display.start_phase("loading the rewards and the data", 0)
    scorer = cleanup.enter_context(closing(Scorer(reward_entries(config.rewards), config.scoring)))
    source = ModelSource(config.model)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.lora)
    reader = RowReader(config.data, source.tokenizer)
    training, held_out = load_prompts(reader, _prompt_token_limit(config, source), scorer.check_row, display.warn)
    held_out = held_out.where(slice(config.eval.max_prompts))
    scorer.start_workers()
    for prompts in (training, held_out):
        _report_unusable_answers(scorer, prompts, display.warn)
    return Task(source, scorer, training, held_out)


def _prompt_token_limit(config: Config, source: ModelSource) -> int | None:
    context, new_tokens = source.context_length, config.rollout.max_new_tokens
    if context and new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt: the context is {context}.")
    return min(filter(None, [config.data.max_prompt_tokens, context and context - new_tokens]), default=None)


def _report_unusable_answers(scorer: Scorer, prompts: Prompts, warn: Callable[[str], None]) -> None:
    checked = min(len(prompts), GOLD_ANSWERS_CHECKED)
    if unusable := scorer.unusable_answers(prompts.placed_rows(checked)):
        report = f"{len(unusable)} of the {checked} answers checked cannot be scored against:\n  " + "\n  ".join(
            unusable[:3]
        )
        if len(unusable) > scorer.config.max_unscored * checked:
            raise UserError(f"{report}\nCheck data.answer_column, or choose another reward.")
        warn(report)


def load_policy(
    config: Config, task: Task, ranks: Ranks, display: Display, cleanup: ExitStack, trainable: bool = True
) -> Assembly:
    display.start_phase("loading the model", 0)
    keep_freed_memory(ranks.device)
    cleanup.enter_context(pinned_arithmetic())  # now that the user's reward files have been imported
    precisions = precisions_to_try(config.model.precision, ranks.device)
    by_layer = ranks.sharded and config.rollout.engine == "vllm"
    recipe = task.source, config.model, config.lora, config.seed, ranks
    assemble_in = partial(assemble, *recipe, trainable=trainable, by_layer=by_layer)
    assembly = first_that_fits(precisions, assemble_in, task.training[0].ids, ranks)
    if assembly.precision != precisions[0]:
        display.say(f"This model overflows fp16, so model.precision=auto takes {assembly.precision}.")
    if config.model.compile:
        display.start_phase("compiling", 0)
        compile_and_compare(assembly.snapshot)
    for line in setup_lines(config, assembly, ranks, len(task.training), len(task.held_out)):
        display.say(line)
    return assembly


def build_responder(
    config: Config,
    task: Task,
    assembly: Assembly,
    ranks: Ranks,
    display: Display,
    stop: StopRequest,
    cleanup: ExitStack,
) -> Responder:
    cache_gb = config.rollout.cache_gb
    cache_bytes = int(cache_gb * 2**30) if cache_gb else default_cache_bytes(ranks.device)
    budget = Budget(config.rollout.max_rows, cache_bytes, _pass_tokens(config, assembly), default_burst(ranks.device))
    shared = task.source.tokenizer, task.scorer, ranks, stop, display.start_phase
    if config.rollout.engine == "native":
        largest_pass = max(budget.prefill_tokens, config.rollout.max_new_tokens)
        return Responder(NativeEngine(assembly.snapshot, budget, update_bytes(assembly.policy, largest_pass)), *shared)
    display.start_phase("starting vLLM", 0)
    vllm = start_vllm(config.vllm, task.source, assembly.policy, budget, ranks)
    engine = cleanup.enter_context(
        closing(VllmEngine(vllm, assembly.policy, ParallelGroup(ranks, config.vllm.tensor_parallel)))
    )
    precision = assembly.precision
    if precision == "fp16" and samples_in_bf16(vllm):
        precision = "bf16"
        display.say("vLLM samples this model in bf16. The trainer stays in fp16, so the ratio is as exact as ever.")
    limit = config.vllm.max_gap or STALE_GAPS[precision]
    return Responder(engine, *shared, FreshnessCheck(assembly.policy, ranks, limit))


def _pass_tokens(config: Config, assembly: Assembly) -> int:
    return config.optim.micro_batch_tokens or default_micro_batch_tokens(assembly.policy)


def build_collector(config: Config, task: Task, responder: Responder) -> Collector:
    return Collector(config.rollout, responder, task.training, task.source.stop_ids, config.seed, config.steps)


def build_evaluator(config: Config, task: Task, responder: Responder) -> Evaluator:
    temperature = config.eval.temperature
    if temperature is None:
        temperature = 0 if config.eval.samples == 1 else config.rollout.temperature
    sampling = Sampling(config.rollout.max_new_tokens, temperature, task.source.stop_ids)
    return Evaluator(config.eval, responder, task.held_out, sampling, config.seed, config.steps)


def build_learner(config: Config, assembly: Assembly, ranks: Ranks) -> Learner:
    """Before a checkpoint is restored: the reference is whatever the weights are now."""
    policy, gspo = assembly.policy, config.gspo
    weights = policy.trained_weights()
    sampler_is_exact = config.rollout.engine == "native" and assembly.precision == "fp32" and not config.lora.quantize
    batcher = Batcher(
        gspo.minibatches,
        _pass_tokens(config, assembly),
        shared_prompt=policy.shortcuts.shared_prompt,
        skip_zero_advantage=not (gspo.kl_coef or gspo.router_coef),
        rank=ranks.rank,
        ranks=ranks.count,
        in_lockstep=ranks.sharded,
    )
    return Learner(
        gspo,
        policy,
        Reference(weights.values()) if gspo.kl_coef else None,
        Optimizer(config.optim, weights, ranks, scale_loss=assembly.precision == "fp16"),
        PassRunner(batcher, ranks, assembly.snapshot.release),
        ranks,
        config.rollout.temperature,
        config.steps,
        recompute_old_logprobs=gspo.old_logprobs == "trainer" and not sampler_is_exact,
    )


def build_checkpoints(config: Config, task: Task, learner: Learner) -> Checkpoints:
    sources = fingerprints(config.model) | {"data.path": task.training.fingerprint()}
    folder = RunFolder(str(config.output_dir))
    return Checkpoints(config.checkpoint, folder, learner.optimizer, learner.ranks, sources)


def build_trackers(
    config: Config, folder: RunFolder, precision: str, display: Display, cleanup: ExitStack
) -> list[Tracker]:
    report = Report(folder, config.eval.every, display.warn)
    cleanup.callback(report.refresh)
    adviser = Adviser(config.rollout, config.gspo, precision, folder.rows(METRICS), display.warn)
    trackers = [JsonlLogs(folder, config.log.sample_groups), display, adviser, report]
    if config.log.tensorboard:
        trackers.append(cleanup.enter_context(closing(TensorBoardLog(folder.path / "tensorboard", display.warn))))
    if config.wandb.project and config.wandb.mode != "disabled":
        from gspo_trainer.tracking.wandb_run import WandbRun  # slow to import, and it starts a service

        remote = WandbRun(config.wandb, asdict(config), config.log.sample_groups, folder, display.warn)
        cleanup.push(lambda kind, *_: remote.close(failed=kind is not None))
        trackers.append(remote)
    return trackers
