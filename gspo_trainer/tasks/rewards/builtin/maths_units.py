r"""Tells a closing unit from a closing variable. Left to itself, math-verify drops the h of \pi r^2 h as hours."""

import re

from gspo_trainer.tasks.rewards.builtin.value_lists import SPACING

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


def with_products_spaced(text: str) -> str:
    """Write 2abc as 2a b c, so that its letters are not taken for a word that describes the 2."""
    return LONG_PRODUCT.sub(lambda letters: " ".join(letters[0]), text)


def without_unit(latex: str) -> str:
    """Remove a closing unit, and keep math-verify from removing the variables that then close the expression."""
    if LABEL.match(latex):
        latex = latex.rpartition("=")[2]
    if NUMBER_AFTER_TEXT.search(latex) and TEXT_ENDING.search(latex):
        return latex + THIN_SPACE
    value = _without_text_unit(SPACING.sub(" ", latex).strip())
    value = SHORT_UNIT.sub("", value).rstrip()
    if ends_in_letter_unit(value):
        value = value[:-1].rstrip()
    return with_variables_kept(value)


def ends_in_letter_unit(latex: str) -> bool:
    """Tell whether a one-letter unit stands apart after a number, as in 12 m. After a variable it is a factor."""
    unit = LETTER_UNIT.search(latex)
    if unit is None:
        return False
    value = latex[: unit.start()].rpartition("=")[2]
    return LETTER.search(COMMAND.sub("", value)) is None


def with_variables_kept(latex: str) -> str:
    """Keep math-verify from taking the closing letters for a unit."""
    if CLOSING_VARIABLES.search(latex):
        return latex + THIN_SPACE
    return latex


def _without_text_unit(latex: str) -> str:
    command = TEXT_COMMAND.search(latex)
    if command is None or not TEXT_ENDING.search(latex):
        return latex
    value = latex[: command.start()].rstrip()
    is_in_braces = value.count("{") != value.count("}")
    if not value or is_in_braces:
        return latex
    return value
