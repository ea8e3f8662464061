"""Rewrites Unicode mathematics and mixed numbers as LaTeX, so that the rewards have one notation to read."""

import re
import unicodedata
from fractions import Fraction

# A minus right after a digit or bracket is a subtraction, not a sign.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")

SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{DIVISION SLASH}": "/",
    "\N{ASTERISK OPERATOR}": "*",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    "\N{THIN SPACE}": " ",
    "\N{IDEOGRAPHIC COMMA}": ", ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{DOT OPERATOR}": r"\cdot ",
    "\N{INFINITY}": r"\infty ",
    "\N{PLUS-MINUS SIGN}": r"\pm ",
    "\N{NOT EQUAL TO}": r"\neq ",
    "\N{GREEK SMALL LETTER PI}": r"\pi ",
}
FULLWIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
TRANSLATION = str.maketrans(SYMBOLS) | FULLWIDTH_TO_ASCII
ROOT_COMMANDS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}

DEGREES = re.compile(r"°(?: ?[CF]\b)?")
UNIT_POWER = re.compile(r"(?:(?<=\d m)|(?<=[\d ](?:mm|cm|km|ft|in))|(?<=units))[²³]")
SUPERSCRIPT = re.compile(r"[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")
SUBSCRIPT = re.compile(r"[₀-₉]+")
VULGAR_FRACTION = re.compile(r"[¼-¾⅐-⅞]")
ROOT = re.compile(
    r"([√∛∜]) ?(?:\(((?:[^()]|\([^()]{0,80}\)){1,80})\)|(\d+(?:\.\d+)?|\\[a-zA-Z]+(?![a-zA-Z{\[])|[a-zA-Z]))?"
)
MIXED_NUMBER = re.compile(r"(?<![\w./^])(\d++)(?: {1,3}|\\[, ] ?|~)(\d++)/(\d++)(?![./]\d)")
LATEX_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\[, ])(?=\d{3}(?!\d))")

REPEATING_DECIMAL = re.compile(r"(?<![\d.])(\d{0,30}+)\.(\d{0,30}+)\\(?:overline|bar) ?(?:\{(\d{1,60})\}|(\d))")
EMPTY_SET = re.compile(r"\\varnothing|\u2205")
UPRIGHT_CONSTANT = re.compile(r"\\mathrm\{([ei])\}")
TEXT_BETWEEN_NUMBERS = re.compile(r"(?<=\d) ?\\text\{ ?(hours?|minutes|feet|pounds) ?\}(?:\\[ ,;]|[ ~]){0,3}(?=\d)")
PLAIN_PI = re.compile(r"(?<![\\a-zA-Z])(?<!\\text\{)pi(?![a-zA-Z])")
PYTHON_POWER = re.compile(r"(?<=[\w)]) ?\*\* ?(-?\d++(?:\.\d++)?|[a-zA-Z](?![a-zA-Z])|\([^()]{1,80}\))")


def in_latex_notation(text: str) -> str:
    """Rewrite the mathematics that the LaTeX parser would refuse or misread. Words are left as they are."""
    if not text.isascii():
        text = _unicode_as_latex(text)
    text = MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", text)
    return LATEX_THOUSANDS_SEPARATOR.sub("", text)


def in_parser_spelling(text: str) -> str:
    """Respell the LaTeX that the parser knows only in another form."""
    text = REPEATING_DECIMAL.sub(_repeating_as_fraction, text)
    text = EMPTY_SET.sub(r"\\emptyset", text)
    text = UPRIGHT_CONSTANT.sub(r" \1", text)
    return TEXT_BETWEEN_NUMBERS.sub(r" \1 ", text)


def code_as_latex(expression: str) -> str:
    """Rewrite pi and x**2. This is for one expression, since among words ** marks bold."""
    expression = PYTHON_POWER.sub(r"^{\1}", expression)
    return PLAIN_PI.sub(r"\\pi ", expression)


def _repeating_as_fraction(decimal: re.Match[str]) -> str:
    period = decimal[3] or decimal[4]
    fixed_part = Fraction(f"0{decimal[1]}.{decimal[2]}0")
    repeating_part = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(decimal[2]))
    value = fixed_part + repeating_part
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _unicode_as_latex(text: str) -> str:
    text = DEGREES.sub("", text)  # the parser drops ^\circ too
    text = UNIT_POWER.sub("", text)
    text = SUPERSCRIPT.sub(lambda script: f"^{{{_plain(script[0])}}}", text)
    text = SUBSCRIPT.sub(lambda script: f"_{{{_plain(script[0])}}}", text)
    text = VULGAR_FRACTION.sub(_fraction_as_latex, text)
    text = text.translate(TRANSLATION)
    text = ROOT.sub(_root_as_latex, text)
    return ROOT.sub(_root_as_latex, text)  # again, for a root under a root


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters)


def _fraction_as_latex(fraction: re.Match[str]) -> str:
    numerator, denominator = _plain(fraction[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _root_as_latex(root: re.Match[str]) -> str:
    command = ROOT_COMMANDS[root[1]]
    operand = root[2] or root[3]
    if operand is None:
        return command
    return f"{command}{{{operand}}}"
