"""`gspo-check`: one real step at a learning rate of 0, and what it says about the run to come."""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from gspo_trainer import build
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import RunError
from gspo_trainer.jobs.rank import as_rank
from gspo_trainer.learn.exactness import gradient_error, sampler_gaps
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.startup.assembly import Assembly
from gspo_trainer.startup.shortcut_probe import applicable_shortcuts
from gspo_trainer.tracking.advice import flat_advice, noise_advice, truncation_advice
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.summary import batch_plan
from gspo_trainer.tracking.text import counted, figure, one_line
from gspo_trainer.train import take_step
from gspo_trainer.types import Metrics, ScoredGroup

RESPONSES_SHOWN = 4
# The most that rounding can explain: in the gradient, as a share of its norm, and in a token's log-probability.
GRADIENT_LIMITS = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.3}
GAP_LIMITS = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.15}
PLAIN_PATH = "Set model.fast_paths=false, which uses only the model's own forward."


class Finding(NamedTuple):
    topic: str
    fact: str
    advice: str | None = None
    is_fault: bool = False


def run_check(config: Config) -> None:
    config = replace(config, optim=replace(config.optim, lr=0.0))
    with as_rank(config) as (ranks, display, cleanup):
        task = build.load_task(config, ranks, display, cleanup)
        assembly = build.load_policy(config, task, ranks, display, cleanup)
        learner = build.build_learner(config, assembly, ranks)
        for line in batch_plan(config, len(task.training), learner.passes.batcher.micro_batch_tokens):
            display.say(line)
        responder = build.build_responder(config, task, assembly, ranks, display, StopRequest(), cleanup)
        groups, _, metrics = take_step(1, build.build_collector(config, task, responder), learner, display.start_phase)
        _show_group(groups[0], display)
        display.start_phase("comparing with the closed form", 0)
        metrics |= sampler_gaps(learner, groups)
        error = gradient_error(learner, groups)
        findings = [*_signal(config, metrics), *_exactness(config, assembly, metrics, error), _cost(config, metrics)]
        for finding in findings:
            verdict, style = (
                ("FAULT", "red") if finding.is_fault else ("warn", "yellow") if finding.advice else ("ok", None)
            )
            display.say(f"{verdict:6}{finding.topic:12}{finding.fact}", style)
            if finding.advice:
                display.say(f"{'':18}{finding.advice}")
    if faults := [finding.topic for finding in findings if finding.is_fault]:
        raise RunError(f"gspo-check found {counted(len(faults), 'fault')}: {', '.join(faults)}.")


def _show_group(group: ScoredGroup, display: Display) -> None:
    display.say(f"\nThe first prompt as the model sees it, {counted(len(group.prompt.ids), 'token')}:", "bold")
    display.say("\n".join(f"  | {line}" for line in group.prompt.text.split("\n")))
    display.say("\nResponses to it:", "bold")
    for response, completion, score in list(zip(group.responses, group.completions, group.scores, strict=True))[
        :RESPONSES_SHOWN
    ]:
        parts = ", ".join(f"{name} {figure(value, '.3g')}" for name, value in score.parts.items())
        ending = "cut off" if response.truncated else "stopped"
        display.say(
            f"  reward {figure(score.total, '.3g')} ({parts}), {ending} at {counted(len(response.ids), 'token')}"
        )
        display.say(f"  | {one_line(completion, 400)}")
    display.say("")


def _signal(config: Config, metrics: Metrics) -> Iterator[Finding]:
    flat, truncated, unscored = (
        metrics[name] or 0.0 for name in ("reward/flat_share", "length/truncated_share", "reward/unscored_share")
    )
    rewards = f"mean {figure(metrics['reward/mean'])}, {flat:.0%} of groups flat, {unscored:.0%} of responses unscored"
    yield Finding("rewards", rewards, flat_advice(flat))
    lengths = f"{metrics['length/mean']:.0f} tokens on average, {truncated:.0%} truncated"
    yield Finding("length", lengths, truncation_advice(truncated, config.rollout))


def _exactness(config: Config, assembly: Assembly, metrics: Metrics, error: float) -> Iterator[Finding]:
    shortcuts = applicable_shortcuts(assembly.policy)
    paths = ", ".join(f"{name.replace('_', ' ')} {'on' if on else 'off'}" for name, on in shortcuts.items())
    advice = assembly.plain_because and f"Exact but slower, because {assembly.plain_because}. No setting changes that."
    yield Finding("fast paths", paths, advice)

    rounding = "bf16" if config.lora.quantize else assembly.precision  # 4-bit kernels round as coarsely
    overflow = "The gradient is not finite: set model.precision=bf16 or fp32."
    wrong = not error <= GRADIENT_LIMITS[rounding]
    advice = (PLAIN_PATH if math.isfinite(error) else overflow) if wrong else None
    yield Finding("gradient", f"differs from the closed form by {error:.1e} of its norm", advice, wrong)

    gap, noise = metrics["sampler/gap"] or 0.0, metrics["sampler/sequence_gap"] or 0.0
    wrong = config.rollout.engine == "native" and not gap <= GAP_LIMITS[rounding]  # vLLM is checked in every rollout
    fact = f"its log-probs differ from the trainer's by {gap:.1e} a token"
    yield Finding("sampler", fact, PLAIN_PATH if wrong else None, wrong)
    low, high = config.gspo.clip_range()
    fact = f"{noise:.1e} in log s, against a clip range of {low:g} / {high:g}"
    yield Finding("rounding", fact, noise_advice(noise, config.gspo, assembly.precision))


def _cost(config: Config, metrics: Metrics) -> Finding:
    phases = ", ".join(f"{name} {metrics[f'time/{name}']:.1f}" for name in ("sample", "score", "update"))
    seconds = metrics["time/step"] or 0.0
    whole = f"about {timedelta(seconds=round(seconds * config.steps))} for {counted(config.steps, 'step')}"
    return Finding(
        "cost", f"{seconds:.1f} s a step ({phases}), {whole}; peak memory {metrics['memory/peak_gb']:.1f} GB"
    )
