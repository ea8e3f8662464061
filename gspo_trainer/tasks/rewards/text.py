"""Built-in rewards that only look at the text."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from gspo_trainer.errors import UserError

# A minus right after a digit or bracket is a subtraction, not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


def after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def without_exponent(text: str) -> str:
    """A number as Python and spreadsheets abbreviate it (1e-05, 1.2E+03), written out. Other text is unchanged."""
    return f"{Decimal(text):f}" if re.fullmatch(r"-?\d(?:\.\d+)?[eE][+-]\d\d", text) else text


def _last_number(text: Any) -> Decimal | None:
    numbers = NUMBER.findall(without_exponent(str(text).strip()).replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def last_number(completion: str, answer: Any) -> float | None:
    """1 if the last number in the response equals the last number in the answer."""
    gold = _last_number(answer)
    return None if gold is None else float(_last_number(completion) == gold)


def exact_match(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """1 if the response, after any thinking and without surrounding space, is the answer or one of a list of them."""

    def normal(text: Any) -> str:
        composed = unicodedata.normalize("NFC", str(text).strip())  # an accent can be saved in two ways
        return composed.casefold() if ignore_case else composed

    accepted = _accepted(answer)
    return float(normal(after_thinking(completion)) in map(normal, accepted)) if accepted else None


def _accepted(answer: Any) -> list[Any]:
    return [
        item for item in (answer if isinstance(answer, list) else [answer]) if item is not None and str(item).strip()
    ]


vars(last_number)["can_use_answer"] = lambda answer: _last_number(answer) is not None
vars(exact_match)["can_use_answer"] = _accepted


def regex(pattern: str, fullmatch: bool = False) -> Callable[[str], float]:
    """1 if the pattern occurs in the response, or matches all of it. A dot matches a newline too."""
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(f"The regex reward's pattern {pattern!r} is not valid: {error}") from None
    find = compiled.fullmatch if fullmatch else compiled.search
    return lambda completion: float(find(completion) is not None)


def think_format(completion: str, prompt_text: str) -> float:
    """1 for exactly one <think>...</think> block and then an answer. The chat template may have opened the block."""
    text = ("<think>" if prompt_text.rstrip().endswith("<think>") else "") + completion
    once = text.count("<think>") == text.count("</think>") == 1
    return float(once and text.lstrip().startswith("<think>") and bool(after_thinking(text).strip()))


def length(completion_ids: list[int], max_new_tokens: int, soft_limit: int | None = None) -> float:
    """0 up to `soft_limit` tokens (80% of the limit by default), then falling in a line to -1 at the limit."""
    start = int(0.8 * max_new_tokens) if soft_limit is None else soft_limit
    excess = len(completion_ids) - start
    return -excess / (max_new_tokens - start) if excess > 0 else 0.0
