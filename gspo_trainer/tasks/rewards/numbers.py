"""Reads the numbers in what a reward returns. Worker processes run this too, so that only plain values leave them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gspo_trainer.tasks.rewards.loading import Unscored


class NotANumber(NamedTuple):
    """Takes the place of a result that is no number, and keeps how it looked for the error message."""

    shown: str

    def __repr__(self) -> str:
        return self.shown


def plain_result(result: Any) -> Any:
    """A float, None, `Unscored` or `NotANumber`; or a mapping with one of those as its score, and what is logged."""
    if not (isinstance(result, Mapping) and "score" in result):
        return _plain_score(result)
    plain: dict[str, Any] = {}
    if isinstance(result.get("outcome"), str):
        plain["outcome"] = f"{result['outcome']:.200}"
    for key, reported in result.items():
        value = as_float(reported)
        if value is not None:
            plain[str(key)] = value
    return plain | {"score": _plain_score(result["score"])}


def as_float(result: Any) -> float | None:
    """Convert a number of any library, or an array of one number. Anything else gives None."""
    if isinstance(result, str) or not hasattr(result, "__float__"):
        return None
    if math.prod(getattr(result, "shape", ())) != 1:
        return None
    try:
        return float(result.item() if hasattr(result, "item") else result)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):  # such as a symbolic expression
        return None


def _plain_score(result: Any) -> Any:
    if result is None or isinstance(result, Unscored | NotANumber):
        return result
    value = as_float(result)
    if value is None:
        return NotANumber(f"{result!r:.60}")
    return value
