"""The built-in `math` reward. We choose which text is the final answer; math-verify decides what equals what."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from gspo_trainer.tasks.rewards.text import NUMBER, after_thinking, without_exponent

# Its own time limits use signals, which only a main thread can. The worker's deadline stands in for them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
HASHES = re.compile(r"####[ \t]*(\S.*)")
HEADING = re.compile(r"\**(?:\d+[.)]\s+\**)?[a-zA-Z]{3,}(?![a-zA-Z(])")  # Markdown's ####, not GSM8K's
BOLD_NUMBER = re.compile(rf"\*\*\\?\$?({NUMBER.pattern})\*\*")
PERCENT = re.compile(rf"({NUMBER.pattern})\s*\\?%")
SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:\s\d{3})+(?:\.\d+)?")
NOT_ANSWERS = ("n/a", "na", "no")  # LaTeX would read them as algebra
PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}(?![a-zA-Z(])")


def math(completion: str, answer: Any) -> float | None:
    """1 if the response's final answer equals the gold one; None if the gold cannot be read."""
    gold = _gold(answer)
    if not gold:
        return None
    return float(verify(gold, _final_answer(after_thinking(completion)), timeout_seconds=None))


def _gold(answer: Any) -> list[Any]:
    """The expressions that count as right: one, or one for each item of a list."""
    if isinstance(answer, list):
        return [expression for item in answer for expression in _gold(item)]
    if not isinstance(answer, str | int | float | Decimal):
        return []
    text = without_exponent(str(answer).strip())  # LaTeX would see Euler's number in it
    return [] if text.casefold() in NOT_ANSWERS else _parse_gold(text)


vars(math)["can_use_answer"] = _gold


@lru_cache(maxsize=4096)
def _parse_gold(text: str) -> list[Any]:
    # LaTeX would read a word such as "unknown" as a product of letters, which a response could then match.
    unmarked = not (BOX.search(text) or HASHES.search(text) or PROSE.search(text) or re.search(r"(?<!\\)\$", text))
    return _expression(text) if unmarked else _final_answer(text)


def _final_answer(text: str) -> list[Any]:
    """The last box; or what follows the last ####; or a closing number in bold; or the last mathematics."""
    if (boxed := _last_box(text)) is not None:
        return _expression(boxed)
    if marked := [line for line in HASHES.findall(text) if not HEADING.match(line)]:
        text = marked[-1]
        if not PROSE.search(text) and (found := _expression(text.strip().strip("*$"))):
            return found
    *bold, after = BOLD_NUMBER.split(text.strip().rpartition("\n")[2])
    if bold and not re.search(r"(?i)=|answer", after):
        return _expression(bold[-1])
    text = text.replace("**", "").strip()
    if "\\" in text and not PROSE.search(text) and (found := _expression(text.rstrip(".").strip("$"))):
        return found
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)


def _expression(latex: str) -> list[Any]:
    latex = latex.strip().removesuffix(".").removeprefix("**").removesuffix("**")
    if SPACED_THOUSANDS.fullmatch(latex):
        latex = "".join(latex.split())
    if re.fullmatch(r"\d+(?:\s+\d+)+", latex):  # the parser would add them up
        return []
    if percent := PERCENT.fullmatch(latex):  # the LaTeX parser fails on these with the ANTLR that Hydra pins
        return parse(f"{percent[1]}%", [ExprExtractionConfig()], "no_fallback", parsing_timeout=None)
    if NUMBER.fullmatch(latex):
        latex = re.sub(r"^(-?)0+(?=\d)", r"\1", latex.replace(",", ""))
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)


def _last_box(text: str) -> str | None:
    for opening in reversed(list(BOX.finditer(text))):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[opening.end() :]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[opening.end() : opening.end() + brace.start()]
    return None
