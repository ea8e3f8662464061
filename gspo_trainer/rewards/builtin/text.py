"""Built-in rewards that only look at the text."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.rewards.builtin.answers import (
    ANSWER_END,
    THINKING_END,
    given_answer,
    is_still_thinking,
    lacks_final_answer,
    prompt_opens_thinking,
    without_special_tokens,
)
from gspo_trainer.rewards.builtin.notation import alternatives
from gspo_trainer.rewards.builtin.written_numbers import gives_gold_numbers, has_gold_number, units_differ

NAMES_THINKING_TAG = re.compile(r"(?i)[<\[/(:|]think")
ENDS_THINKING_OR_ANSWER = re.compile(f"{THINKING_END.pattern}|{ANSWER_END.pattern}")


def last_number(completion: str, answer: Any, prompt_text: str = "", truncated: bool = False) -> float | None:
    """Give 1 if the last number of the response's answer is the gold one. A gold with several needs them all."""
    golds = list(filter(has_gold_number, _gold_texts(answer)))
    if not golds:
        return None
    if truncated and lacks_final_answer(completion):
        return 0.0
    given = given_answer(completion, prompt_text)
    return float(any(gives_gold_numbers(given, gold) and not units_differ(given, gold) for gold in golds))


def exact_match(
    completion: str, answer: Any, ignore_case: bool = False, prompt_text: str = "", truncated: bool = False
) -> float | None:
    """Give 1 if the response's answer is the gold one, or one of a list. Outer spaces are ignored."""
    accepted = [_normalized(gold, ignore_case) for gold in _gold_texts(answer)]
    if not accepted:
        return None
    if is_still_thinking(completion, prompt_text) or (truncated and lacks_final_answer(completion)):
        return 0.0
    if isinstance(answer, str):  # text that looks like a list may be the very answer
        accepted.append(_normalized(answer, ignore_case))
    readings = (given_answer(completion), completion)  # the gold answer may itself look like a special token
    return float(any(_normalized(reading, ignore_case) in accepted for reading in readings))


def regex(
    pattern: str, fullmatch: bool = False, answer_only: bool = False, is_penalty: bool = False
) -> Callable[..., float]:
    """Make a reward that gives 1 if the pattern occurs in the response, or with `fullmatch` matches all of it.

    A dot matches a newline too. Unfinished thinking gets the worst score, which is 1 for a penalty. Otherwise a pattern
    that names a thinking tag is a check of the format, and decides.
    With `answer_only`, the pattern sees the answer and not the whole response.
    """
    try:
        compiled = re.compile(str(pattern), re.DOTALL)
    except re.error as error:
        raise UserError(f"The regex reward's pattern {pattern!r} is not valid: {error}") from None
    find = compiled.fullmatch if fullmatch else compiled.search
    checks_thinking = not (answer_only or is_penalty) and NAMES_THINKING_TAG.search(compiled.pattern) is not None

    def matches(completion: str, prompt_text: str = "", truncated: bool = False) -> float:
        is_cut_short = truncated and lacks_final_answer(completion)
        if (is_still_thinking(completion, prompt_text) and not checks_thinking) or (is_cut_short and answer_only):
            return float(is_penalty)
        if answer_only:
            completion = given_answer(completion, prompt_text)
        if is_cut_short and not is_penalty and not find(completion + "\0"):  # a match cannot rest on where the cut fell
            return 0.0
        return float(find(completion) is not None)

    return matches


def think_format(completion: str, prompt_text: str = "", truncated: bool = False) -> float:
    """Give 1 for exactly one <think>...</think> block followed by an answer."""
    text = without_special_tokens(completion)
    if prompt_opens_thinking(prompt_text):
        text = "<think>" + text
    has_one_block = text.count("<think>") == 1 and text.count("</think>") == 1
    starts_with_block = text.lstrip().startswith("<think>")
    has_answer = bool(given_answer(text)) and not (truncated and lacks_final_answer(text))
    return float(has_one_block and starts_with_block and has_answer)


def length(completion_ids: list[int], max_new_tokens: int, soft_limit: int | None = None) -> float:
    """Give 0 up to `soft_limit` tokens (by default 80% of the limit), and then fall linearly to -1 at the limit."""
    if soft_limit is None:
        soft_limit = int(0.8 * max_new_tokens)
    excess = len(completion_ids) - soft_limit
    return -excess / (max_new_tokens - soft_limit) if excess > 0 else 0.0


def _normalized(text: str, ignore_case: bool) -> str:
    text = unicodedata.normalize("NFC", text.strip())  # an accent can be saved in two ways
    return text.casefold() if ignore_case else text


def _gold_texts(answer: Any) -> list[str]:
    """List the alternatives that are not empty. One that is a whole reference response gives its own answer."""
    texts = []
    for item in alternatives(answer):
        text = str(item).strip()
        if ENDS_THINKING_OR_ANSWER.search(text):
            text = given_answer(text)
        if text:
            texts.append(text)
    return texts


# Loading looks for this attribute, to drop the rows whose gold answer cannot be read.
vars(last_number)["can_use_answer"] = lambda answer: any(map(has_gold_number, _gold_texts(answer)))
vars(exact_match)["can_use_answer"] = lambda answer: bool(_gold_texts(answer))
