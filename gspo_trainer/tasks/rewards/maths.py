"""The built-in `math` reward. We choose which text is the final answer; math-verify decides what equals what."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from gspo_trainer.tasks.rewards.text import NUMBER, after_thinking, without_exponent

# math-verify's time limits need signals, which only a main thread can use. We turn them off and rely on the worker's
# deadline, and this silences the warning about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
HASHES = re.compile(r"####[ \t]*(\S.*)")
HEADING = re.compile(r"\**(?:\d+[.)]\s+\**)?[a-zA-Z]{3,}(?![a-zA-Z(])")  # Markdown's ####, not GSM8K's
BOLD_NUMBER = re.compile(rf"\*\*\\?\$?({NUMBER.pattern})\*\*")
PERCENT = re.compile(rf"({NUMBER.pattern})\s*\\?%")
SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:\s\d{3})+(?:\.\d+)?")
SEVERAL_NUMBERS = re.compile(r"\d+(?:\s+\d+)+")
LEADING_ZEROS = re.compile(r"^(-?)0+(?=\d)")
UNESCAPED_DOLLAR = re.compile(r"(?<!\\)\$")
UNESCAPED_BRACE = re.compile(r"(?<!\\)[{}]")
NOT_ANSWERS = ("n/a", "na", "no")  # LaTeX would read them as algebra
PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}(?![a-zA-Z(])")


def math(completion: str, answer: Any) -> float | None:
    """Give 1 if the response's final answer equals the gold one, or None if the gold one cannot be read."""
    gold = _gold_expressions(answer)
    if not gold:
        return None
    given = _final_answer(after_thinking(completion))
    return float(verify(gold, given, timeout_seconds=None))


def _gold_expressions(answer: Any) -> list[Any]:
    """Parse the expressions that count as right: one, or one for each item of a list."""
    if isinstance(answer, list):
        expressions = []
        for item in answer:
            expressions.extend(_gold_expressions(item))
        return expressions
    if not isinstance(answer, str | int | float | Decimal):
        return []
    text = without_exponent(str(answer).strip())  # LaTeX would see Euler's number in it
    if text.casefold() in NOT_ANSWERS:
        return []
    return _parse_gold(text)


# `Scorer.unusable_answers` looks for this attribute, to report unreadable gold answers before training.
vars(math)["can_use_answer"] = _gold_expressions


@lru_cache(maxsize=4096)
def _parse_gold(text: str) -> list[Any]:
    # LaTeX would read a word such as "unknown" as a product of letters, which a response could then match.
    if BOX.search(text) or HASHES.search(text) or PROSE.search(text) or UNESCAPED_DOLLAR.search(text):
        return _final_answer(text)
    return _parse_latex(text)


def _final_answer(text: str) -> list[Any]:
    """Parse the last box, or what follows the last ####, or a closing number in bold, or the last mathematics."""
    boxed = _last_box(text)
    if boxed is not None:
        return _parse_latex(boxed)

    marked = _after_last_hashes(text)
    if marked is not None:
        text = marked  # from here on, the rest of the response is ignored
        if not PROSE.search(text):
            found = _parse_latex(text.strip().strip("*$"))
            if found:
                return found

    bold = _closing_bold_number(text)
    if bold is not None:
        return _parse_latex(bold)

    text = text.replace("**", "").strip()
    is_bare_latex = "\\" in text and not PROSE.search(text)
    if is_bare_latex:
        found = _parse_latex(text.rstrip(".").strip("$"))
        if found:
            return found
    return parse(text, fallback_mode="no_fallback", parsing_timeout=None)


def _parse_latex(latex: str) -> list[Any]:
    """Parse text that is one expression and nothing else. The list is empty if it cannot be read."""
    latex = latex.strip().removesuffix(".").removeprefix("**").removesuffix("**")
    if SPACED_THOUSANDS.fullmatch(latex):
        latex = "".join(latex.split())
    if SEVERAL_NUMBERS.fullmatch(latex):  # the parser would add them up
        return []
    percent = PERCENT.fullmatch(latex)
    if percent:  # the LaTeX parser fails on these with the ANTLR that Hydra pins
        return parse(f"{percent[1]}%", [ExprExtractionConfig()], "no_fallback", parsing_timeout=None)
    if NUMBER.fullmatch(latex):
        latex = LEADING_ZEROS.sub(r"\1", latex.replace(",", ""))
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)


def _last_box(text: str) -> str | None:
    """Find the content of the last box whose braces close."""
    for opening in reversed(list(BOX.finditer(text))):
        rest = text[opening.end() :]
        depth = 1
        for brace in UNESCAPED_BRACE.finditer(rest):
            if brace[0] == "{":
                depth += 1
            else:
                depth -= 1
            if depth == 0:
                return rest[: brace.start()]
    return None


def _after_last_hashes(text: str) -> str | None:
    """Find the rest of the line after the last #### that is not a Markdown heading."""
    for line in reversed(HASHES.findall(text)):
        if not HEADING.match(line):
            return line
    return None


def _closing_bold_number(text: str) -> str | None:
    """Find the last bold number on the last line, unless another answer seems to follow it."""
    last_line = text.strip().rpartition("\n")[2]
    matches = list(BOLD_NUMBER.finditer(last_line))
    if not matches:
        return None
    rest = last_line[matches[-1].end() :]
    if re.search(r"(?i)=|answer", rest):
        return None
    return matches[-1][1]
