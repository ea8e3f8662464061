"""Reads values whose meaning the LaTeX parser would lose: 4:30 p.m., 1011 in base 2, and 2 million."""

import re
from dataclasses import dataclass
from typing import Any

import sympy

from gspo_trainer.tasks.rewards.builtin.notation import NUMBER

FORMATTING = re.compile(r"\\(?:text(?:bf|rm)?|math(?:rm|bf)|mbox)|\\[ ,;!]|[{}~]")
TIME = re.compile(r"(?i)([01]?\d|2[0-4])(?: ?: ?([0-5]\d))? ?(?:([ap])\.? ?m\.?)?")
NUMERAL = re.compile(r"\(? ?(\d[\dA-F]*+) ?\)? ?_ ?\(?(\d{1,2})\)?")
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALED_NUMBER = re.compile(rf"(?i)({NUMBER.pattern}) ?({'|'.join(SCALES)})s?(?: (?!or\b)[a-z]++){{0,2}}")
LONGEST_QUANTITY = 100  # characters


@dataclass(frozen=True)
class Quantity:
    """Holds a value that is compared in one way with its own kind, and in another with a plain number."""

    kind: str
    meanings: tuple[Any, ...]  # two quantities of one kind are equal if they share one
    plain_values: tuple[Any, ...]  # what it may be written as without its notation


def read_quantity(latex: str) -> Quantity | None:
    """Read text that is a time of day, a numeral with its base, or a number with a word such as "million"."""
    if len(latex) > LONGEST_QUANTITY:
        return None
    text = " ".join(FORMATTING.sub(" ", latex).split())
    return _time(text) or _numeral(text) or _scaled_number(text)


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
    if half:
        return Quantity("time", meanings, ())
    return Quantity("time", meanings, (sympy.Rational(hour, minute),))  # it may be a ratio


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
