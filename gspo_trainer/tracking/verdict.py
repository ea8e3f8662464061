"""Whether a run made the model better, judged on its held-out prompts, and what to try next."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gspo_trainer.config.schema import Config
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.storage.run_folder import HELD_OUT_REWARDS, METRICS, RunFolder
from gspo_trainer.tracking.advice import MOSTLY_FLAT, MOSTLY_TRUNCATED, step_size_advice
from gspo_trainer.tracking.comparison import Difference, paired_difference
from gspo_trainer.tracking.results import evaluations, held_out_rewards, reward_names
from gspo_trainer.tracking.text import counted, with_error
from gspo_trainer.types import mean

Outcome = Literal["better", "worse", "not distinguishable"]
Row = dict[str, Any]
STANDARD_ERRORS = 2
SHORTER = 0.8  # of the first evaluation's length
FEW_PROMPTS = 100


class Verdict(NamedTuple):
    """About the newest evaluated weights. No choice among evaluations goes into it, so none can flatter it."""

    outcome: Outcome
    lines: list[str]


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
    start = f"step {first['step']}" if first["step"] else "the starting model"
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
    return Verdict(outcome, [headline, *doubts, f"Next: {advice}"])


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
        best = _highest(rewards, picking)
        picked |= {key: best[key] for key in scored}
    return paired_difference(rewards[0] if rewards else {}, picked)


def _highest(rewards: Sequence[Mapping[str, float]], keys: Sequence[str]) -> Mapping[str, float]:
    return max(rewards, key=lambda by_prompt: sum(by_prompt[key] for key in keys))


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
        return "Read the responses in report.html, to see that the model does the task and has not found a shortcut."
    if outcome == "better":
        return "Score it on other data with gspo-eval. A larger steps extends the run."
    if too_large:
        return too_large
    if outcome == "worse":
        return f"Keep the starting model or best/. Raise rollout.prompts, so that updates are less noisy, or {smaller}."
    if (mean(row["reward/flat_share"] for row in steps) or 0) >= MOSTLY_FLAT:
        return "Nearly all groups had equal rewards. Check the reward with gspo-score, or raise rollout.group_size."
    if (mean(row["length/truncated_share"] for row in steps) or 0) > MOSTLY_TRUNCATED:
        return "Most responses were cut off. Raise rollout.max_new_tokens."
    if prompts < FEW_PROMPTS:
        return "So few prompts show only a large change. Raise data.holdout, or steps."
    return "Raise steps to extend the run, or raise rollout.prompts."
