"""What a run says at its end: whether it made the model better on the held-out prompts, and what to try next."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.run_folder import HELD_OUT_REWARDS, METRICS, RunFolder, exported_step
from gspo_trainer.tracking.advice import MOSTLY_FLAT, MOSTLY_TRUNCATED, step_size_advice
from gspo_trainer.tracking.results import (
    Difference,
    before_and_after,
    evaluations,
    held_out_rewards,
    paired_difference,
    reward_names,
)
from gspo_trainer.tracking.text import counted, format_number, one_line, shown_prompt, shown_response, with_error
from gspo_trainer.types import Best, mean

Outcome = Literal["better", "worse", "not distinguishable"]
Row = dict[str, Any]
STANDARD_ERRORS = 2
SHORTER = 0.8  # of the first evaluation's length
FEW_PROMPTS = 100


class Verdict(NamedTuple):
    """About the newest evaluated weights. No choice among evaluations goes into it, so none can flatter it."""

    outcome: Outcome
    lines: list[str]


def run_result(folder: RunFolder, best: Best | None) -> Iterator[str]:
    """The held-out reward and one response, before and after, where the report and the models are, and the verdict."""
    scores = evaluations(folder)
    if len(scores) > 1:
        yield from _change_lines(folder, scores[0], scores[-1])
    elif scores:
        yield f"Held-out reward: {with_error(scores[0], 'eval/reward')} at step {scores[0]['step']}"
    if pairs := before_and_after(folder):
        before, after = pairs[0]  # the first prompt, not a flattering one
        if after:
            yield f"Prompt: {one_line(shown_prompt(after), 300)}"
            for label, row in (("Before", before), ("After", after)):
                yield f"{label} (reward {format_number(row['reward'], '.3g')}): {one_line(shown_response(row), 400)}"
    if folder.report.exists():
        yield f"Report: {folder.report}"
    if best:
        yield from _best_lines(folder, best, len(scores))
    yield f"Model: {folder.final}"
    if found := verdict(folder):
        yield from found.lines


def verdict(folder: RunFolder) -> Verdict | None:
    """None until the run has two evaluations that can be paired."""
    scores = evaluations(folder)
    if len(scores) < 2:
        return None
    first, last = scores[0], scores[-1]
    before, after = held_out_rewards(folder, first["step"]), held_out_rewards(folder, last["step"])
    differences = [after[key] - before[key] for key in before if key in after]
    if not differences:
        return None
    outcome = outcome_of(differences)
    start = f"step {first['step']}" if first["step"] != folder.first_step else "the starting model"
    rose = sum(difference > 0 for difference in differences)
    fell = sum(difference < 0 for difference in differences)
    headline = (
        f"Verdict: {outcome}. Against {start}, the held-out reward at step {last['step']} changed by "
        f"{paired_difference(before, after)}. Of {counted(len(differences), 'prompt')}, {rose:,} got better and "
        f"{fell:,} worse."
    )
    doubts = list(_doubts(first, last))
    steps = [row for row in folder.rows(METRICS) if "time/step" in row]
    advice = _next_step(outcome, bool(doubts), len(differences), steps, from_yaml(folder.config_file))
    return Verdict(outcome, [headline, *_stage_lines(folder, scores), *doubts, f"Next: {advice}"])


def outcome_of(differences: Sequence[float]) -> Outcome:
    """The error is the one that holds if each change is as likely to have the other sign, as in McNemar's test.

    The usual one is 0 when two prompts of two rise alike, and would call that better.
    """
    if abs(sum(differences)) <= STANDARD_ERRORS * math.hypot(*differences):
        return "not distinguishable"
    return "better" if sum(differences) > 0 else "worse"


def change_of_the_best(folder: RunFolder) -> Difference:
    """What picking the best evaluation gains, without its luck: each half of the prompts picks for the other half."""
    steps = {row["step"] for row in evaluations(folder)}
    rewards = [row["rewards"] for row in folder.rows(HELD_OUT_REWARDS) if row["step"] in steps]
    keys = sorted(set.intersection(*map(set, rewards))) if rewards else []
    picked: dict[str, float] = {}
    for picking, scored in ((keys[::2], keys[1::2]), (keys[1::2], keys[::2])) if keys else ():
        totals = [sum(by_prompt[key] for key in picking) for by_prompt in rewards]
        best = rewards[totals.index(max(totals))]
        picked |= {key: best[key] for key in scored}
    return paired_difference(rewards[0] if rewards else {}, picked)


def _change_lines(folder: RunFolder, first: Row, last: Row) -> Iterator[str]:
    before = held_out_rewards(folder, first["step"])
    after = held_out_rewards(folder, last["step"])
    tasks = sorted({key.partition(":")[0] for key in after})
    for task in ["", *tasks] if len(tasks) > 1 else [""]:
        label, metric = (f"  {task}", f"eval/{task}/reward") if task else ("Held-out reward", "eval/reward")
        line = f"{label}: {with_error(first, metric)} before, {with_error(last, metric)} after"
        change = paired_difference(before, after, task)
        if first["step"] != folder.first_step:
            line += f" (from step {first['step']})"
        yield f"{line}; paired change {change}" if change.prompts else line


def _stage_lines(folder: RunFolder, scores: Sequence[Row]) -> Iterator[str]:
    """What the warm start gave, and what the steps after it did."""
    first, last = scores[0], scores[-1]
    for between in (row for row in scores if first["step"] < row["step"] == 0 < last["step"]):
        for stage, start, end in (("The warm start", first, between), ("The steps after it", between, last)):
            change = paired_difference(held_out_rewards(folder, start["step"]), held_out_rewards(folder, end["step"]))
            before, after = (with_error(row, "eval/reward") for row in (start, end))
            yield f"{stage}: {before} to {after}; paired change {change}."


def _best_lines(folder: RunFolder, best: Best, evaluated: int) -> Iterator[str]:
    name = best.metric.removeprefix("-")
    if best.step == folder.first_step:
        yield f"No step beat the starting model's {name} of {best.value:.3f}, so none is offered as the best."
    elif exported_step(folder.best) == best.step:
        yield f"Best: {folder.best} (step {best.step}, {name} {best.value:.3f})"
        if best.metric == "eval/reward" and best.step != folder.final_step:
            yield (
                f"  The highest of {evaluated} evaluations is partly luck. Picked on half of the prompts and scored on "
                f"the others, the best gains {change_of_the_best(folder)}."
            )


def _doubts(first: Row, last: Row) -> Iterator[str]:
    """A total can rise while what the user wants falls."""
    for name in reward_names(last, "eval/"):
        metric = f"eval/rewards/{name}"
        if None not in (first.get(metric), last[metric]) and last[metric] < first[metric]:
            yield f"The reward '{name}' fell from {with_error(first, metric)} to {with_error(last, metric)}."
    if last["eval/length"] < SHORTER * first["eval/length"]:
        yield f"Held-out responses shrank from {first['eval/length']:.0f} tokens to {last['eval/length']:.0f}."


def _next_step(outcome: Outcome, has_doubts: bool, prompts: int, steps: Sequence[Row], config: Config) -> str:
    largest_kl = max((row.get("update/kl") or 0 for row in steps), default=0)
    too_large = step_size_advice(largest_kl, config.optim)
    smaller = "lower optim.target_kl" if config.optim.lr == "auto" else "set optim.lr=auto"
    if outcome == "better" and has_doubts:
        return "Read the responses in report.html, to see that the model does the task and has not gamed the reward."
    if outcome == "better":
        return "Score it on other data with gspo-eval. A larger steps extends the run."
    if too_large:
        return too_large
    if not steps:
        return "Give the warm start more demonstrations or warm_start.epochs, or another warm_start.lr."
    if outcome == "worse":
        return f"Keep the starting model or best/. Raise rollout.prompts, so that updates are less noisy, or {smaller}."
    if (mean(row["reward/flat_share"] for row in steps) or 0) >= MOSTLY_FLAT and "teacher/kl" not in steps[-1]:
        return "Nearly all groups had equal rewards. Check the reward with gspo-score, or set warm_start.path."
    if (mean(row["length/truncated_share"] for row in steps) or 0) > MOSTLY_TRUNCATED:
        return "Most responses were cut off. Raise rollout.max_new_tokens."
    if prompts < FEW_PROMPTS:
        return "So few prompts show only a large change. Raise data.holdout, or steps."
    return "Raise steps to extend the run, or raise rollout.prompts."
