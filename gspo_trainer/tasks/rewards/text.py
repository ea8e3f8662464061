"""Built-in rewards that only look at the text."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.types import Messages

# A minus right after a digit or bracket is a subtraction, not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
WITH_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][+-]\d\d")


def completion_text(completion: str | Messages) -> str:
    """Return the text of a response that is given in TRL's form, which is text or a list of one message."""
    if isinstance(completion, str):
        return completion
    return completion[0]["content"]


def after_thinking(text: str) -> str:
    """Return what follows the last </think>, or the whole text if there is none."""
    return text.rpartition("</think>")[2]


def without_exponent(text: str) -> str:
    """Write out a number that Python or a spreadsheet has abbreviated (1e-05, 1.2E+03). Other text is unchanged."""
    if WITH_EXPONENT.fullmatch(text):
        return f"{Decimal(text):f}"
    return text


def last_number(completion: str, answer: Any) -> float | None:
    """Give 1 if the last number in the response equals the last number in the answer."""
    gold = _find_last_number(answer)
    if gold is None:
        return None
    return float(_find_last_number(completion) == gold)


def _find_last_number(value: Any) -> Decimal | None:
    text = without_exponent(str(value).strip())
    numbers = NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not numbers:
        return None
    return Decimal(numbers[-1].replace(",", ""))


def exact_match(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """Give 1 if the response is the answer, or one of a list of answers. Thinking and outer spaces are ignored."""
    accepted = [_normalized(item, ignore_case) for item in _accepted_answers(answer)]
    if not accepted:
        return None
    given = _normalized(after_thinking(completion), ignore_case)
    return float(given in accepted)


def _normalized(value: Any, ignore_case: bool) -> str:
    text = unicodedata.normalize("NFC", str(value).strip())  # an accent can be saved in two ways
    if ignore_case:
        return text.casefold()
    return text


def _accepted_answers(answer: Any) -> list[Any]:
    if not isinstance(answer, list):
        answer = [answer]
    return [item for item in answer if item is not None and str(item).strip()]


# `Scorer.unusable_answers` looks for this attribute, to report unreadable gold answers before training.
vars(last_number)["can_use_answer"] = lambda answer: _find_last_number(answer) is not None
vars(exact_match)["can_use_answer"] = _accepted_answers


def regex(pattern: str, fullmatch: bool = False) -> Callable[[str], float]:
    """Make a reward that gives 1 if the pattern occurs in the response, or with `fullmatch` matches all of it.

    A dot matches a newline too.
    """
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(f"The regex reward's pattern {pattern!r} is not valid: {error}") from None
    find = compiled.fullmatch if fullmatch else compiled.search
    return lambda completion: float(find(completion) is not None)


def think_format(completion: str, prompt_text: str) -> float:
    """Give 1 for exactly one <think>...</think> block followed by an answer."""
    text = completion
    if prompt_text.rstrip().endswith("<think>"):  # the chat template has opened the block
        text = "<think>" + completion
    has_one_block = text.count("<think>") == 1 and text.count("</think>") == 1
    starts_with_block = text.lstrip().startswith("<think>")
    has_answer = bool(after_thinking(text).strip())
    return float(has_one_block and starts_with_block and has_answer)


def length(completion_ids: list[int], max_new_tokens: int, soft_limit: int | None = None) -> float:
    """Give 0 up to `soft_limit` tokens (by default 80% of the limit), and then fall linearly to -1 at the limit."""
    if soft_limit is None:
        soft_limit = int(0.8 * max_new_tokens)
    excess = len(completion_ids) - soft_limit
    if excess > 0:
        return -excess / (max_new_tokens - soft_limit)
    return 0.0
