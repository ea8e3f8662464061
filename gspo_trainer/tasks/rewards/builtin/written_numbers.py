"""Reads the numbers that a text ends with, exactly and without a LaTeX parser, for `last_number`."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from gspo_trainer.tasks.rewards.builtin.answer_marks import (
    after_last_hashes,
    boxed_lists,
    distinct_contents,
    filled_boxes,
    find_boxes,
)
from gspo_trainer.tasks.rewards.builtin.notation import in_latex_notation
from gspo_trainer.tasks.rewards.builtin.value_lists import closing_list, gold_list, leading_value, stated_lists

WRITTEN_NUMBER = re.compile(
    r"(?:(?<![\w)}])(?P<minus>-)(?:\\?\$)?)?"  # after a digit or a bracket, a minus is a subtraction
    r"(?:(?:(?P<whole>\d++) ?)?\\[dt]?frac\{(?P<top>-?\d++)\}\{(?P<bottom>[1-9]\d*+)\}"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++)"
    r"(?:/(?P<divisor>[1-9]\d*+)(?![.,]\d)"
    r"|(?:[eE]| ?(?:\\times|\\cdot|[x*\u00d7]) {0,2}10\^[{(]?)(?P<exponent>[+-]?\d{1,3})(?!\d))?)"
)
DIGIT = re.compile(r"\d")
NO_VALUE = re.compile(r"_\{?\d+|(?:(?<=\d m)|(?<=[ck]m)|(?<=[a-z]\}))\^\{?[23]")  # x_1, and the 2 of cm^2
BOXED_NUMBER = re.compile(r"(?<=\\)boxed\{-?\d[\d.,]{0,100}\}")
HASHED_NUMBER = re.compile(r"#### -?\d[\d.,]{0,100}")
ORDERED_PAIR = re.compile(r"[(\[] ?-?\d[\d./]{0,100},")
LONGEST_NUMBER = 4000  # characters; a longer one is slow to convert


def has_gold_number(gold: str) -> bool:
    """Tell whether the gold answer has a number. The usual kinds of gold are not read in full, to save time."""
    if "box" in gold:
        if BOXED_NUMBER.match(gold, gold.rfind("box")):
            return True
    elif "####" in gold:
        if HASHED_NUMBER.fullmatch(gold, gold.rfind("####")):
            return True
    elif gold.isascii() and len(gold) <= LONGEST_NUMBER and "_" not in gold and "^" not in gold:
        return DIGIT.search(gold) is not None
    return bool(_gold_numbers(gold))


def gives_gold_numbers(given: str, gold: str) -> bool:
    """Tell whether the text ends with the gold number, or with all of them if the gold lists several."""
    needed = _gold_numbers(gold)
    if len(needed) <= 1:
        return needed == [_final_number(given)]
    if ORDERED_PAIR.search(gold):
        return needed in _listed_numbers(given)
    return set(needed) in map(set, _listed_numbers(given))


@lru_cache(maxsize=4096)
def _gold_numbers(gold: str) -> list[Fraction]:
    numbers = _numbers_of(_gold_values(gold))
    if len(set(numbers)) > 1:
        return numbers
    number = _final_number(gold)
    if number is None:
        return []
    return [number]


def _final_number(text: str) -> Fraction | None:
    """Read the last number of the last box, or the one after ####, or else the last of the text."""
    text = in_latex_notation(text)
    boxes = filled_boxes(text)
    if boxes:
        return _last_number(leading_value(boxes[-1].content) or boxes[-1].content)
    return _last_number(_without_working(text))


def _listed_numbers(text: str) -> list[list[Fraction]]:
    """List each way in which the text may be read as giving several numbers."""
    text = in_latex_notation(text)
    boxes = filled_boxes(text)
    if not boxes:
        return [_numbers_of(values) for values in stated_lists(after_last_hashes(text) or text)]
    lists = [[boxes[-1].content], *boxed_lists(text)]
    return [_numbers_of(_values_in(contents)) for contents in lists]


def _gold_values(gold: str) -> list[str]:
    gold = in_latex_notation(gold)
    if find_boxes(gold):
        return _values_in(distinct_contents(filled_boxes(gold)))
    return gold_list(after_last_hashes(gold) or gold)


def _without_working(text: str) -> str:
    line = after_last_hashes(text)
    if line is None or not DIGIT.search(line):
        return text
    return leading_value(line) or line


def _values_in(texts: list[str]) -> list[str]:
    values = []
    for text in texts:
        values.extend(closing_list(text))
    return values


def _numbers_of(values: list[str]) -> list[Fraction]:
    """Read the last number of each value, or every number of one such as 3,8 or (3, 8)."""
    numbers: list[Fraction] = []
    for value in values:
        matches = _find_numbers(value)
        is_list = "," in WRITTEN_NUMBER.sub("", value).replace("\\,", "")
        if not is_list:
            matches = matches[-1:]
        numbers.extend(map(_as_fraction, matches))
    return numbers


def _last_number(text: str) -> Fraction | None:
    matches = _find_numbers(text)
    if not matches:
        return None
    return _as_fraction(matches[-1])


def _find_numbers(text: str) -> list[re.Match[str]]:
    matches = WRITTEN_NUMBER.finditer(NO_VALUE.sub("", text))
    return [match for match in matches if len(match[0]) <= LONGEST_NUMBER]


def _as_fraction(number: re.Match[str]) -> Fraction:
    if number["top"]:
        value = int(number["whole"] or 0) + Fraction(int(number["top"]), int(number["bottom"]))
    else:
        value = Fraction(Decimal(number["digits"].replace(",", "")))
        value /= int(number["divisor"] or 1)
        value *= Fraction(10) ** int(number["exponent"] or 0)
    if number["minus"]:
        return -value
    return value
