"""Checks what the rewards return, and combines their results for a response into one `Score`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.rewards.calls import Broken, Unscored, as_float
from gspo_trainer.rewards.forms import Attempt, EnvReward, Reward
from gspo_trainer.types import Score

LARGEST_REWARD = 1e100  # so that sums and squares stay finite
BROKE = " on this response"  # ends the cause of a failure that the response brought about


def batch_results(name: str, returned: Any, expected: int) -> Sequence[Any]:
    """Check that a TRL reward returned one result per response, and give them as a sequence."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    if isinstance(returned, list | tuple):
        has_text = any(isinstance(value, str) for value in returned)
        if len(returned) == expected and not has_text:
            return returned
        got = f"{len(returned)} values ({returned!r:.60})"
    else:
        got = f"{returned!r:.60}"
    raise UserError(f"The reward '{name}' returned {got} for {expected} responses; it must return a number for each.")


def with_figures(result: Any, figures: dict[str, float]) -> Any:
    """Attach the figures that a TRL reward logged to one of its results, in the form that verl's rewards use."""
    if not figures:
        return result
    if isinstance(result, Mapping):
        return figures | dict(result)
    return figures | {"score": result}


def combine(rewards: Sequence[Reward | EnvReward], results: Sequence[Any], attempt: Attempt) -> Score:
    """Add up one response's results, by their rewards' weights. A failure leaves it unscored, and never counts as 0."""
    parts: dict[str, float | None] = {}
    extras: dict[str, float] = {}
    outcomes: dict[str, str] = {}
    terms = []
    failures: list[str] = []
    for reward, result in zip(rewards, results, strict=True):
        name = reward.entry.name
        if isinstance(result, Mapping) and "score" in result:  # verl's way of reporting more figures
            extras |= _extra_figures(name, result)
            if isinstance(result.get("outcome"), str):
                outcomes[name] = result["outcome"]
            result = result["score"]
        value = _checked_number(name, result, attempt)
        parts[name] = value

        if not reward.entry.weight:
            continue  # it is only logged
        if value is not None:
            terms.append(reward.entry.weight * value)
        elif isinstance(result, Broken):
            failures.insert(0, f"'{name}': {result.reason}{BROKE}")
        elif isinstance(result, Unscored):
            failures.append(f"'{name}': {result.reason}")
        elif not reward.batched:  # to TRL, None means that a reward is not meant for this row
            failures.append(f"'{name}' returned None or NaN")

    if failures:
        return Score(None, parts, failures[0], extras, outcomes)
    weighted_names = [repr(reward.entry.name) for reward in rewards if reward.entry.weight]
    if weighted_names and not terms:
        return Score(None, parts, f"{', '.join(weighted_names)} returned None or NaN", extras, outcomes)
    return Score(math.fsum(terms), parts, None, extras, outcomes)


def with_broken_ranked_last(scores: list[Score], weights: Mapping[str, float]) -> list[Score]:
    """Give each response that broke a reward the worst of its group. It keeps its cause, so it counts as a failure."""
    totals = {score.total for score in scores if score.total is not None}
    if not totals:  # the prompt or the reward is at fault
        return scores
    others = [score.parts for score in scores if score.total is not None]
    if len(totals) == 1:  # or it would tie with a group that is all right
        totals.add(0.0)
        others.append(dict.fromkeys(weights, 0.0))
    worst = {}  # of each reward too, because an advantage may read those and not the total
    for name, weight in weights.items():
        values = [value for parts in others if (value := parts[name]) is not None]
        if weight and values:
            worst[name] = min(values) if weight > 0 else max(values)
    return [
        replace(score, total=min(totals), parts=score.parts | worst)
        if (score.unscored_because or "").endswith(BROKE)
        else score
        for score in scores
    ]


def _extra_figures(name: str, result: Mapping[Any, Any]) -> dict[str, float]:
    """Collect the finite numbers that a reward reported beside its score."""
    figures = {}
    for key, reported in result.items():
        if key == "score":
            continue
        value = as_float(reported)
        if value is not None and abs(value) <= LARGEST_REWARD:
            figures[f"{name}/{key}"] = value
    return figures


def _checked_number(name: str, result: Any, attempt: Attempt) -> float | None:
    """Read a result as a finite number, or as None if the reward gave no score."""
    if result is None or isinstance(result, Unscored):
        return None
    value = as_float(result)
    if value is None or abs(value) > LARGEST_REWARD:
        raise UserError(
            f"The reward '{name}' returned {result!r:.60}; it must return a finite number or None. "
            f"The largest size allowed is {LARGEST_REWARD:g}.\n"
            f"{attempt.describe()}"
        )
    if math.isnan(value):
        return None
    return value
