"""`gspo-check`: one real step at a learning rate of 0, and what it says about the run to come."""

import math
from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.engines.snapshot import LoadedModel
from gspo_trainer.errors import RunError
from gspo_trainer.jobs import build
from gspo_trainer.model.lora import check_targets
from gspo_trainer.model.source import ModelSource
from gspo_trainer.pictures import vocabulary_ids
from gspo_trainer.probes.exactness import gradient_error, sampler_gaps
from gspo_trainer.probes.fast_paths import applicable_fast_paths
from gspo_trainer.tracking.advice import flat_advice, noise_advice, tool_advice, truncation_advice
from gspo_trainer.tracking.console import Display
from gspo_trainer.tracking.logs import sample_row, training_rows
from gspo_trainer.tracking.text import counted, format_number, one_line, shown_response
from gspo_trainer.train import take_step
from gspo_trainer.types import Episode, Metrics, ScoredGroup, Step

RESPONSES_SHOWN = 4
# The most that rounding can explain: in the gradient, as a share of its norm, and in a token's log-probability.
GRADIENT_LIMITS = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.3}
GAP_LIMITS = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.15}
PLAIN_PATH = "Set model.fast_paths=false, which uses only the model's own forward."


class Finding(NamedTuple):
    """A line of the check's output. With advice it is a warning, or a fault."""

    topic: str
    fact: str
    advice: str | None = None
    is_fault: bool = False


def run_check(config: Config) -> None:
    """This rank's part of the trial step. Raises if it finds a fault."""
    has_overlap = config != config.without_overlap()
    config = config.without_overlap().changed({"optim.lr": 0.0})
    with build.as_rank(config) as context:
        display = context.display
        inputs = build.load_inputs(config, context)
        config = build.with_steps(config, inputs)
        check_targets(config.lora, inputs.source)
        loaded = build.load_policy(config, inputs, context)
        stages = build.build_stages(config, inputs, loaded, context)
        assert stages.learner
        if inputs.demonstrations:
            title = "A demonstration as the model sees it. It learns the lines with >, and reads those with |."
            _show_episode(title, inputs.demonstrations.batch(0)[0].episodes[0], inputs.source, display)
            if not config.steps:
                return
            display.warn("This step samples from the model as it is before the warm start.")
        step = take_step(1, stages)
        first_groups = context.ranks.broadcast_object(step.groups[:2])
        _show_group(first_groups[0], inputs.source, display)
        display.start_phase("comparing with the closed form", 0)
        metrics = step.metrics | sampler_gaps(stages.learner, step.groups)
        rounding = "bf16" if config.lora.quantize else loaded.precision  # 4-bit kernels round as coarsely
        findings = [
            _rewards(metrics),
            _length(config, metrics),
            *context.ranks.broadcast_result(list, _turns(step)),
            _fast_paths(loaded),
            _gradient(gradient_error(stages.learner, first_groups), rounding),
            _sampler(config, metrics, rounding),
            _rounding(config, metrics, loaded.precision),
            _cost(config, metrics),
        ]
        for topic, fact, advice, is_fault in findings:
            label, style = ("FAULT", "red") if is_fault else ("warn", "yellow") if advice else ("ok", None)
            display.say(f"{label:6}{topic:12}{fact}", style)
            if advice:
                display.say(f"{'':18}{advice}")
        if has_overlap:
            display.warn("This step ran without rollout.lag and distributed.samplers. They change its time and memory.")
    faults = [finding.topic for finding in findings if finding.is_fault]
    if faults:
        raise RunError(f"gspo-check found {counted(len(faults), 'fault')}: {', '.join(faults)}.")


def _show_group(group: ScoredGroup, source: ModelSource, display: Display) -> None:
    if group.episodes[0].dialogue:
        title = "The first episode as the model sees it. It sampled the lines with >, and got those with |."
        _show_episode(title, group.episodes[0], source, display)
    else:
        display.say(f"\nThe first prompt as the model sees it, {counted(len(group.prompt.ids), 'token')}:", "bold")
        display.say(_quoted(group.prompt.text, "|"))
    display.say("\nResponses to it:", "bold")
    for sample, episode in enumerate(group.episodes[:RESPONSES_SHOWN]):
        score = group.scores[sample]
        parts = ", ".join(f"{name} {format_number(value, '.3g')}" for name, value in score.parts.items())
        parts += "".join(f", {one_line(outcome, 60)}" for outcome in score.outcomes.values())
        ending = "cut off" if episode.truncated else "stopped"
        length = counted(sum(len(segment.response.ids) for segment in episode.segments), "token")
        display.say(f"  reward {format_number(score.total, '.3g')} ({parts}), {ending} at {length}")
        display.say(f"  | {one_line(shown_response(sample_row(group, sample)), 400)}")
    display.say("")


def _show_episode(title: str, episode: Episode, source: ModelSource, display: Display) -> None:
    """Decoded from the very ids that training gets."""
    display.say(f"\n{title}", "bold")
    for number, segment in enumerate(episode.segments):
        if number:
            display.say("Here the history was rewritten, so a new sequence starts:", "bold")
        ids = vocabulary_ids(segment.prompt.ids + segment.response.ids)
        sampled = [False] * len(segment.prompt.ids) + segment.response.sampled
        for is_sampled, stretch in groupby(zip(ids, sampled, strict=True), key=itemgetter(1)):
            text = source.tokenizer.decode([token for token, _ in stretch], clean_up_tokenization_spaces=False)
            display.say(_quoted(text, ">" if is_sampled else "|"))


def _quoted(text: str, margin: str) -> str:
    return "\n".join(f"  {margin} {line}" for line in text.split("\n"))


def _rewards(metrics: Metrics) -> Finding:
    flat = metrics["reward/flat_share"] or 0.0
    unscored = metrics["reward/unscored_share"] or 0.0
    mean = format_number(metrics["reward/mean"])
    fact = f"mean {mean}, {flat:.0%} of groups flat, {unscored:.0%} of responses unscored"
    return Finding("rewards", fact, None if "teacher/kl" in metrics else flat_advice(flat))


def _length(config: Config, metrics: Metrics) -> Finding:
    truncated = metrics["length/truncated_share"] or 0.0
    fact = f"{metrics['length/mean']:.0f} tokens on average, {truncated:.0%} truncated"
    if "turns/mean" in metrics:
        fact += " (supplied tokens count towards the limit, and not in the average)"
    return Finding("length", fact, truncation_advice(truncated, config.rollout))


def _turns(step: Step) -> Iterator[Finding]:
    metrics = step.metrics
    if "turns/mean" in metrics:
        failing = metrics["tools/error_share"] or 0.0
        calls = f"{metrics['tools/calls']:.1f} tool calls"
        fact = f"{metrics['turns/mean']:.1f} turns and {calls} per episode; {failing:.0%} of the calls fail"
        yield Finding("turns", fact, tool_advice(failing, training_rows(step, minibatches=1)))


def _fast_paths(loaded: LoadedModel) -> Finding:
    paths = applicable_fast_paths(loaded.policy)
    fact = ", ".join(f"{name.replace('_', ' ')} {'on' if is_on else 'off'}" for name, is_on in paths.items())
    if loaded.plain_because:
        advice = f"Exact but slower, because {loaded.plain_because}. No setting changes that."
        return Finding("fast paths", fact, advice)
    return Finding("fast paths", fact)


def _gradient(error: float, rounding: str) -> Finding:
    fact = f"differs from the closed form by {error:.1e} of its norm"
    if not math.isfinite(error):
        return Finding("gradient", fact, "The gradient is not finite: set model.precision=bf16 or fp32.", is_fault=True)
    if error > GRADIENT_LIMITS[rounding]:
        return Finding("gradient", fact, PLAIN_PATH, is_fault=True)
    return Finding("gradient", fact)


def _sampler(config: Config, metrics: Metrics, rounding: str) -> Finding:
    gap = metrics["sampler/gap"] or 0.0
    fact = f"its log-probs differ from the trainer's by {gap:.1e} per token"
    if config.rollout.engine == "vllm" or gap <= GAP_LIMITS[rounding]:  # vLLM is checked in every rollout
        return Finding("sampler", fact)
    return Finding("sampler", fact, PLAIN_PATH, is_fault=True)


def _rounding(config: Config, metrics: Metrics, precision: str) -> Finding:
    noise = metrics["sampler/sequence_gap"] or 0.0
    low, high = config.gspo.clip_range()
    fact = f"{noise:.1e} in log s, against a clip range of {low:g} / {high:g}"
    return Finding("rounding", fact, noise_advice(noise, config.gspo, precision))


def _cost(config: Config, metrics: Metrics) -> Finding:
    seconds = metrics["time/step"] or 0.0
    phases = ", ".join(f"{name} {metrics[f'time/{name}']:.1f}" for name in ("sample", "score", "update"))
    whole_run = f"about {timedelta(seconds=round(seconds * config.steps))} for {counted(config.steps, 'step')}"
    memory = f"peak memory {metrics['memory/peak_gb']:.1f} GB"
    return Finding("cost", f"{seconds:.1f} s per step ({phases}), {whole_run}; {memory}")
