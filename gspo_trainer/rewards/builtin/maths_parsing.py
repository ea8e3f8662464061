"""Turns mathematics into SymPy expressions with math-verify. Text that cannot be read gives an empty list.

Around the parser, it reads the quantities whose meaning would be lost, and tells a closing unit from a variable.
"""

import logging
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.sets import FiniteSet
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

from gspo_trainer.rewards.builtin.answers import labelled_choice
from gspo_trainer.rewards.builtin.notation import (
    MATHEMATICS,
    NUMBER,
    SPACING,
    code_as_latex,
    has_words,
    leading_value,
    split_values,
    without_delimiters,
)
from gspo_trainer.rewards.builtin.written_numbers import DIGIT, is_only_a_part

# Quantities: 4:30 p.m., 1011 in base 2, and 2 million.
FORMATTING = re.compile(r"\\(?:text(?:bf|rm)?|math(?:rm|bf)|mbox)|\\[ ,;!]|[{}~]")
TIME = re.compile(r"(?i)([01]?\d|2[0-4])(?: ?: ?([0-5]\d))? ?(?:([ap])\.? ?m\.?)?")
NUMERAL = re.compile(r"\(? ?(\d[\dA-F]*+) ?\)? ?_ ?\(?(\d{1,2})\)?")
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALED_NUMBER = re.compile(rf"(?i)({NUMBER.pattern}) ?({'|'.join(SCALES)})s?(?: (?!or\b)[a-z]++){{0,2}}")
LONGEST_QUANTITY = 100  # characters

# Units. Left to itself, math-verify drops the h of \pi r^2 h as hours.
SHORT_UNITS = "mm|cm|dm|km|ft|kg|gm|lb|cc|sq|hr|yr"
# These are also common products, so they are units only in these places.
AMBIGUOUS_UNITS = r"(?<=\d )(?:rs|ms|mp|mt|lt|am|pm)|(?<=1)st|(?<=3)rd|(?<=\d)th"
# Three letters that stay a word even when they touch a number.
THREE_LETTER_WORDS = (
    "and|sin|cos|tan|cot|sec|csc|log|exp|mod|gcd|lcm|max|min|abs|for|per|day|hrs|yrs|yds|lbs|kgs|kms|cms"
    "|deg|rad|mph|kph|kmh|mpg|rpm|gal|mol|atm|psi|cal|amp|ohm|ton|pts|pcs|pct|usd|men"
)
LONG_PRODUCT = re.compile(rf"(?<=[\d}}])(?!{THREE_LETTER_WORDS})[a-z]{{3}}(?![a-zA-Z(])")

TEXT_COMMAND = re.compile(r"\\(?:text(?:normal|bf|it|rm)?|math(?:rm|it|bf)|mbox)\{")
TEXT_ENDING = re.compile(r"\}(?:\^\d)?\Z")
NUMBER_AFTER_TEXT = re.compile(r"\\(?:text\w*|mbox)\{[^{}]*\}[^{}^\d]*\d")  # as in 2 ft 3 in, which is not 2
LABEL = re.compile(r"\s*\\text\{[^{}]*\} ?=[^,]*\Z")  # \text{Area} = 5
SHORT_UNIT = re.compile(rf"(?<=[\d}}\s])(?:(?:sq|cu) (?:c?m|ft)|(?:{SHORT_UNITS})s?|{AMBIGUOUS_UNITS})\Z")
LETTER_UNIT = re.compile(r"(?<=[\d}])\s{1,3}[mgshl]\Z")
COMMAND = re.compile(r"\\[a-zA-Z]+")
LETTER = re.compile(r"[a-zA-Z]")
CLOSING_VARIABLES = re.compile(r"(?<![a-zA-Z])[a-zA-Z]{1,2}\Z")
THIN_SPACE = r"\,"  # the parser skips it, and math-verify sees no unit before it

# Numbers, and mathematics among words.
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

# math-verify's time limits need signals, which only a main thread can use. We turn them off and rely on the worker's
# deadline, and this silences the warning about that.
logging.getLogger("math_verify").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Quantity:
    """Holds a value that is compared in one way with its own kind, and in another with a plain number."""

    kind: str
    meanings: tuple[Any, ...]  # two quantities of one kind are equal if they share one
    plain_values: tuple[Any, ...]  # what it may be written as without its notation


def parse_values(text: str) -> list[Any]:
    """Parse text that is one value or a list of them, and nothing else. Each item returned is one reading of it."""
    if len(text) > LONGEST_EXPRESSION:
        return []
    pieces = split_values(text)
    if len(pieces) > 1 and (found := parse_together(pieces)):
        return found
    bare = without_delimiters(text).strip("* ")
    if quantity := read_quantity(bare):
        return [quantity]
    if choice := labelled_choice(bare):
        letter, value = choice
        return _parse_latex(letter) + (_parse_expression(value) if value else [])
    return _parse_expression(text)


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


def read_quantity(latex: str) -> Quantity | None:
    """Read text that is a time of day, a numeral with its base, or a number with a word such as "million"."""
    if len(latex) > LONGEST_QUANTITY:
        return None
    text = " ".join(FORMATTING.sub(" ", latex).split())
    return _time(text) or _numeral(text) or _scaled_number(text)


def with_products_spaced(text: str) -> str:
    """Write 2abc as 2a b c, so that its letters are not taken for a word that describes the 2."""
    return LONG_PRODUCT.sub(lambda letters: " ".join(letters[0]), text)


def _parse_expression(text: str) -> list[Any]:
    text = code_as_latex(text)
    latex = without_delimiters(leading_value(text) or text).strip("* ")
    if SPACED_THOUSANDS.fullmatch(latex):
        latex = "".join(latex.split())
    if SEVERAL_NUMBERS.fullmatch(latex):  # the parser would add them up
        return []
    if NUMBER.fullmatch(latex):
        number = Decimal(latex.replace(",", ""))
        return [sympy.Float(f"{number:f}") if "." in latex else sympy.Integer(int(number))]
    if percent := PERCENT.fullmatch(latex):  # the LaTeX parser fails on these with the ANTLR that Hydra pins
        return parse(f"{percent[1]}%", [ExprExtractionConfig()], "no_fallback", parsing_timeout=None)
    readings = _parse_latex(_without_unit(_with_powers_of_ten(latex)))
    if MAY_BE_EULERS_NUMBER.search(latex):
        readings += _parse_latex(_without_unit(latex))
    if _ends_in_letter_unit(latex):  # 2 h may also be a product
        readings += _parse_latex(_with_variables_kept(latex))
    return readings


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
    return f"{parts[1]}{_without_unit(parts[2])}{parts[3]}"


def _delimited(arithmetic: re.Match[str]) -> str:
    latex = arithmetic[0].strip()
    if len(latex) > LONGEST_UNMARKED_VALUE or not MISSED_IN_PROSE.search(latex):
        return arithmetic[0]
    return rf" \( {_with_powers_of_ten(latex)} \) "


def _time(text: str) -> Quantity | None:
    time = TIME.fullmatch(text)
    if time is None or not (time[2] or time[3]):
        return None
    hour = int(time[1])
    minute = int(time[2] or 0)
    half = (time[3] or "").lower()
    if half:
        hours = [hour % 12 + (12 if half == "p" else 0)]
    elif 1 <= hour <= 12:
        hours = [hour % 12, hour % 12 + 12]
    else:
        hours = [hour % 24]
    meanings = tuple(sympy.Symbol(f"{possible}:{minute:02}") for possible in hours)
    if minute == 0:
        return Quantity("time", meanings, (sympy.Integer(hour),))
    return Quantity("time", meanings, () if half else (sympy.Rational(hour, minute),))  # it may be a ratio


def _numeral(text: str) -> Quantity | None:
    numeral = NUMERAL.fullmatch(text)
    if numeral is None:
        return None
    digits = numeral[1].lstrip("0") or "0"
    meaning = sympy.Symbol(f"{digits} in base {int(numeral[2])}")
    plain_values = (sympy.Integer(digits),) if digits.isdecimal() else ()
    return Quantity("numeral", (meaning,), plain_values)


def _scaled_number(text: str) -> Quantity | None:
    scaled = SCALED_NUMBER.fullmatch(text)
    if scaled is None or scaled[2].lower() not in SCALES:
        return None
    count = sympy.Rational(scaled[1].replace(",", ""))
    value = count * SCALES[scaled[2].lower()]
    return Quantity("scaled number", (value,), (value, count))  # the question may ask "how many millions?"


def _without_unit(latex: str) -> str:
    """Remove a closing unit, and keep math-verify from removing the variables that then close the expression."""
    if LABEL.match(latex):
        latex = latex.rpartition("=")[2]
    if NUMBER_AFTER_TEXT.search(latex) and TEXT_ENDING.search(latex):
        return latex + THIN_SPACE
    value = _without_text_unit(SPACING.sub(" ", latex).strip())
    value = SHORT_UNIT.sub("", value).rstrip()
    if _ends_in_letter_unit(value):
        value = value[:-1].rstrip()
    return _with_variables_kept(value)


def _ends_in_letter_unit(latex: str) -> bool:
    """Tell whether a one-letter unit stands apart after a number, as in 12 m. After a variable it is a factor."""
    unit = LETTER_UNIT.search(latex)
    if unit is None:
        return False
    value = latex[: unit.start()].rpartition("=")[2]
    return LETTER.search(COMMAND.sub("", value)) is None


def _with_variables_kept(latex: str) -> str:
    """Keep math-verify from taking the closing letters for a unit."""
    return latex + THIN_SPACE if CLOSING_VARIABLES.search(latex) else latex


def _without_text_unit(latex: str) -> str:
    command = TEXT_COMMAND.search(latex)
    if command is None or not TEXT_ENDING.search(latex):
        return latex
    value = latex[: command.start()].rstrip()
    is_in_braces = value.count("{") != value.count("}")
    return value if value and not is_in_braces else latex
