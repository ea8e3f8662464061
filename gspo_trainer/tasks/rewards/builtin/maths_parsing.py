"""Turns mathematics into SymPy expressions with math-verify. Text that cannot be read gives an empty list."""

import logging
import re
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.sets import FiniteSet
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

from gspo_trainer.tasks.rewards.builtin.answer_marks import labelled_choice
from gspo_trainer.tasks.rewards.builtin.maths_quantities import Quantity, read_quantity
from gspo_trainer.tasks.rewards.builtin.maths_units import (
    LETTER,
    NUMBER_AFTER_TEXT,
    ends_in_letter_unit,
    with_variables_kept,
    without_unit,
)
from gspo_trainer.tasks.rewards.builtin.notation import NUMBER, code_as_latex
from gspo_trainer.tasks.rewards.builtin.value_lists import (
    MATHEMATICS,
    has_words,
    leading_value,
    split_values,
    without_delimiters,
)
from gspo_trainer.tasks.rewards.builtin.written_numbers import DIGIT, is_only_a_part

# math-verify's time limits need signals, which only a main thread can use. We turn them off and rely on the worker's
# deadline, and this silences the warning about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)

PERCENT = re.compile(rf"({NUMBER.pattern})\s*\\?%")
SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?:\s\d{3})+(?:\.\d+)?")
SEVERAL_NUMBERS = re.compile(r"\d+(?:\s+\d+)+")
SCIENTIFIC = re.compile(r"(?<![\w.])(\d++(?:\.\d++)?)[eE]([+-]?\d{1,3})(?!\w|\.\d)")
MAY_BE_EULERS_NUMBER = re.compile(r"(?<![\w.])(?!1e)\d++e[+-][1-9]")  # 2e-1
ARITHMETIC = re.compile(
    r"(?:\\(?:sqrt|frac|pi|times|cdot)(?![a-zA-Z])|[\d{})\[\]^+\-*/\u00d7 ]|(?<![\d}] )\("
    r"|\.(?=\d)|,(?=\d{3})|(?<=\d)[eE](?=[+-]?\d)|(?<=\d )x(?= 10\^))++"
)
MISSED_IN_PROSE = re.compile(r"\\(?:sqrt|frac|pi|cdot)|\d[eE]|\d\^\{|10\^")
TIMES_AS_LETTER = re.compile(r"(?<=\d) x (?=10\^)")
DELIMITED = re.compile(r"(\$\$[^$]+\$\$|\$[^$\n]+\$|\\\(.{0,300}?\\\)|(?s:\\\[.{0,300}?\\\]))")
DELIMITERS_AND_CONTENT = re.compile(r"(?s)(\$\$|\$|\\[(\[])(.*)(\1|\\[)\]])")
CALCULATION = re.compile(  # only equations, and no condition
    r"(?s)(?!.*(?:[<>|:]|cases|\\(?:\{|[lgn]eq?\b|mid|in\b))).*=(?P<result>[^=]+?)(?:\\end\{.*|\\checkmark|[\s\\])*"
)
ANSWER_STATEMENT = re.compile(r"(?is)(?:final )?answer(?:(?!(?:final )?answer).){0,200}")

# The parser and math-verify's patterns take more than linear time, so what they get is bounded.
LONGEST_EXPRESSION = 2000  # characters
LONGEST_PROSE = 1500  # characters
LONGEST_UNMARKED_VALUE = 200  # characters
MOST_VALUES = 100
STATEMENTS_KEPT = 3


def parse_values(text: str) -> list[Any]:
    """Parse text that is one value or a list of them, and nothing else. Each item returned is one reading of it."""
    if len(text) > LONGEST_EXPRESSION:
        return []
    pieces = split_values(text)
    if len(pieces) > 1:
        found = parse_together(pieces)
        if found:
            return found
    return _parse_value(text)


def parse_together(texts: list[str]) -> list[Any]:
    """Parse the texts as the members of one set, which cannot be read unless each of them can."""
    if not texts or len(texts) > MOST_VALUES:
        return []
    if len(texts) == 1:
        return parse_values(texts[0])
    members = []
    for text in texts:
        readings = parse_values(text)
        if not readings:
            return []
        is_written_as_set = "\\{" in text
        if isinstance(readings[0], Quantity):
            members.append(readings[0].meanings[0])
        elif isinstance(readings[0], sympy.FiniteSet) and not is_written_as_set:
            members.extend(readings[0].args)
        else:
            members.append(sympy.sympify(readings[0]))
    return [FiniteSet(*members)]


def parse_prose(text: str, only_if_stated: bool = False) -> list[Any]:
    """Let math-verify find the answer among words. With `only_if_stated`, it must follow the word "answer"."""
    text = _with_arithmetic_delimited(_excerpt(text))
    anywhere = not only_if_stated
    targets = [LatexExtractionConfig(anywhere, boxed_match_priority=-1), ExprExtractionConfig(anywhere)]
    found = parse(text, targets, "first_match", "first_match", parsing_timeout=None)  # its value, if any, and its text
    if found and isinstance(found[0], str):
        # From a formula that it cannot parse, math-verify would go on to a number inside it, or to the working.
        is_formula = "\\" in found[0] or (LETTER.search(found[0]) and not has_words(found[0]))
        if is_formula and DIGIT.search(found[0]):
            calculation = CALCULATION.fullmatch(found[0])
            return parse_values(calculation["result"]) if calculation else []
        found = parse(text, targets, "no_fallback", parsing_timeout=None)
    if found and isinstance(found[0], sympy.Number) and found[0].is_finite and is_only_a_part(str(found[0]), text):
        return []
    return found[:1]


def _parse_value(text: str) -> list[Any]:
    bare = without_delimiters(text).strip("* ")
    quantity = read_quantity(bare)
    if quantity:
        return [quantity]
    choice = labelled_choice(bare)
    if choice:
        letter, value = choice
        return _parse_latex(letter) + (_parse_expression(value) if value else [])
    return _parse_expression(text)


def _parse_expression(text: str) -> list[Any]:
    text = code_as_latex(text)
    latex = without_delimiters(leading_value(text) or text).strip("* ")
    if SPACED_THOUSANDS.fullmatch(latex):
        latex = "".join(latex.split())
    if SEVERAL_NUMBERS.fullmatch(latex):  # the parser would add them up
        return []
    if NUMBER.fullmatch(latex):
        return [_plain_number(latex)]
    percent = PERCENT.fullmatch(latex)
    if percent:  # the LaTeX parser fails on these with the ANTLR that Hydra pins
        return parse(f"{percent[1]}%", [ExprExtractionConfig()], "no_fallback", parsing_timeout=None)
    readings = _parse_latex(without_unit(_with_powers_of_ten(latex)))
    if MAY_BE_EULERS_NUMBER.search(latex):
        readings += _parse_latex(without_unit(latex))
    if ends_in_letter_unit(latex):  # 2 h may also be a product
        readings += _parse_latex(with_variables_kept(latex))
    return readings


def _plain_number(digits: str) -> sympy.Number:
    number = Decimal(digits.replace(",", ""))
    if "." in digits:
        return sympy.Float(f"{number:f}")
    return sympy.Integer(int(number))


def _with_powers_of_ten(latex: str) -> str:
    latex = TIMES_AS_LETTER.sub(r"\\times ", latex)
    return SCIENTIFIC.sub(lambda number: rf"({number[1]}\times 10^{{{int(number[2])}}})", latex)


def _parse_latex(latex: str) -> list[Any]:
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)


def _excerpt(text: str) -> str:
    """Shorten a long text to its last mathematics, and the last statements of an answer before that."""
    if len(text) <= LONGEST_PROSE:
        return text
    last_mathematics = max((found.end() for found in MATHEMATICS.finditer(text)), default=0)
    end = last_mathematics + LONGEST_PROSE // 10
    start = max(end - LONGEST_PROSE, 0)
    line_start = text.find("\n", start, start + LONGEST_PROSE // 2)
    if start and line_start >= 0:  # a cut within a line could fall between two dollar signs
        start = line_start
    earlier = [found[0] for found in ANSWER_STATEMENT.finditer(text) if found.start() < start]
    statements = [statement for statement in earlier if MATHEMATICS.search(statement)]
    return "\n\n".join([*statements[-STATEMENTS_KEPT:], text[start:end]])


def _with_arithmetic_delimited(text: str) -> str:
    r"""Put \( \) around undelimited LaTeX, of which math-verify would read only the first number."""
    parts = DELIMITED.split(text)
    for index, part in enumerate(parts):
        is_delimited = index % 2 == 1
        if not is_delimited:
            parts[index] = ARITHMETIC.sub(_delimited, part)
        elif MAY_BE_EULERS_NUMBER.search(part):
            parts[index] = _without_delimited_unit(part)
        else:
            parts[index] = _without_delimited_unit(_with_powers_of_ten(part))
    return "".join(parts)


def _without_delimited_unit(delimited: str) -> str:
    parts = DELIMITERS_AND_CONTENT.fullmatch(delimited)
    if parts is None:
        return delimited
    may_be_between_prices = parts[1] == "$" and parts[2][:1].isdigit() and parts[2].endswith(" ")
    if may_be_between_prices or (has_words(parts[2]) and not NUMBER_AFTER_TEXT.search(parts[2])):
        return delimited
    return f"{parts[1]}{without_unit(parts[2])}{parts[3]}"


def _delimited(arithmetic: re.Match[str]) -> str:
    latex = arithmetic[0].strip()
    if len(latex) > LONGEST_UNMARKED_VALUE or not MISSED_IN_PROSE.search(latex):
        return arithmetic[0]
    return rf" \( {_with_powers_of_ten(latex)} \) "
