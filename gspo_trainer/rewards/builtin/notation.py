"""Reads how mathematics is written, with no parser.

It rewrites Unicode and mixed numbers as LaTeX, so that the rewards have one notation to read. It also tells values
from the words around them, and finds lists of values such as "x = 3 or x = 8".
"""

import math
import re
import unicodedata
from fractions import Fraction
from typing import Any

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

# Three letters or more make a word, except in a command or a function's name. Two are usually a product.
WORD = re.compile(
    r"(?<![\\a-zA-Z{])(?!(?:and|sin|cos|tan|log|exp|sqrt)(?![a-zA-Z]))[a-zA-Z]{3,}+(?!\()"
    r"|(?<!\S)(?:[Ii][nstf]|[Ss]o|[Ww]e|[Hh]e|of|on|to)(?=\s)"
)
MATHEMATICS = re.compile(r"\d|\\[a-zA-Z]|\$[a-zA-Z]")
CLOSING_UNIT = re.compile(r"(?<=\S) ?\\(?:text|mathrm|mbox)\{[^{}\d]{0,60}\}(?:\^\d)?\Z")
JOINING_TEXT = re.compile(r"\\(?:text|textrm|mathrm|mbox)\{[ ,]{0,3}(and|or) {0,3}\}")
BRACKET_OR_SEPARATOR = re.compile(
    r"(?P<opening>[(\[{]|\\langle|\\begin)|(?P<closing>[)\]}]|\\rangle|\\end)"
    r"|(?<!\\)(?:;|,(?=[\s$~]|\\[ (q])|(?<![a-zA-Z])(?:and|or)(?![a-zA-Z])| & )"
    r"|(?<=\d) ?\\q?quad ?(?=\d)"
    r"|(?:(?<=\d hour)|(?<=\d hours)|(?<=\d minutes)|(?<=\d feet)|(?<=\d pounds)) (?=\d)"  # 2 hours 30 minutes
)
MATH_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|\*\*(?!\d)|(?<![\w)])\*\*")
SPACING = re.compile(r"\\q?quad|(?<!\\)\\[ ,;]|~")
SENTENCE_END = re.compile(r"[.!?](?=\s)|\n")
ASIDE = re.compile(r" \([^()]*\Z")
# After one of these, the number that began a line was only a step towards the answer.
WORKING = re.compile(
    r"(?i)=|\b(?:is|are|was|equals?|makes?|gives?|leaves?|so|answer|not|but|or|plus|minus|times|[mb]illion|thousand)\b"
)
LONE_VALUE = re.compile(r"(?:[a-zA-Z](?:_\d)? ?=)? ?-?\d[\d.,/]*+ *")
CALCULATION = re.compile(r"\d ?[-+*/x\u00d7] ?\$?\d[\d.,]{0,20} ?=")
LIST_CUE = re.compile(r"\b(?:and|or|are)\b|:")
LONGEST_LIST = 2000  # characters
# A CSV cell holds a list as Python, NumPy or JSON writes it. Without quotes, [3, 8] is an interval.
LIST_ITEM = re.compile(r"""'((?:\\.|[^'\\])*+)'|"((?:\\.|[^"\\])*+)"|(-?\d[\d.]*+)""")
WRITTEN_LIST = re.compile(rf"""(?=[^'"]*+['"])\[\s*+(?:(?:{LIST_ITEM.pattern})[\s,]*+)++\]""")
ESCAPE = re.compile(r"""\\([\\'"])|\\u([\da-f]{4})""")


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


def alternatives(answer: Any) -> list[Any]:
    """List the gold answers of which any one is right. Empty ones are left out."""
    if isinstance(answer, str) and WRITTEN_LIST.fullmatch(answer.strip()):
        items = map("".join, LIST_ITEM.findall(answer))
        answer = [ESCAPE.sub(lambda escape: escape[1] or chr(int(escape[2], 16)), item) for item in items]
    items_given = answer if isinstance(answer, list) else [answer]
    present = [item for item in items_given if item is not None and not (isinstance(item, float) and math.isnan(item))]
    return [item for item in present if str(item).strip()]


def has_words(text: str) -> bool:
    r"""Tell whether the text holds words, and not only mathematics. A closing unit in \text{} is not counted."""
    text = JOINING_TEXT.sub(" ", text)
    return WORD.search(CLOSING_UNIT.sub("", text)) is not None


def split_values(text: str) -> list[str]:
    """Split at "and", "or", semicolons and spaced commas outside brackets. A bare comma may be that of 1,200."""
    text = JOINING_TEXT.sub(r" \1 ", text)
    pieces = []
    depth = 0
    start = 0
    for token in BRACKET_OR_SEPARATOR.finditer(text):
        if token["opening"]:
            depth += 1
        elif token["closing"]:
            depth -= 1
        elif depth == 0:
            pieces.append(text[start : token.start()])
            start = token.end()
    pieces.append(text[start:])
    stripped = [SPACING.sub(" ", piece).strip() for piece in pieces]
    return [piece for piece in stripped if piece]


def without_delimiters(text: str) -> str:
    """Remove dollar signs, LaTeX's other delimiters of mathematics, bold marks and a closing full stop."""
    return MATH_DELIMITER.sub("", text).strip().removesuffix(".")


def leading_value(line: str) -> str | None:
    """Find the value that begins a line and that the words after it only describe: "512 apples in 4 crates"."""
    word = WORD.search(line)
    if word is None or "\n" in line or WORKING.search(line, word.start()):
        return None
    value = ASIDE.sub("", line[: word.start()]).strip(" ,;:-/")
    is_in_command = value.count("{") != value.count("}")
    return value if MATHEMATICS.search(value) and not is_in_command else None


def closing_list(text: str) -> list[str]:
    """Find the values that the last sentence ends by listing: "The roots are 3 and 8". It may be one, or none."""
    sentence = _last_mathematical_sentence(text)
    values: list[str] = []
    for piece in reversed(split_values(sentence)):
        value = _last_value(piece)
        if value is None:
            if values:
                break
            continue
        has_lead_in = not piece.startswith(value)
        if has_lead_in and not LIST_CUE.search(sentence):
            return values or [value]  # "After 3 days, 42 remain" is no list
        values.insert(0, value)
        if has_lead_in:
            break
    return values


def gold_list(text: str) -> list[str]:
    """Find the values that an unmarked gold answer lists: one per line, or else those of its closing list."""
    lines = text.strip().splitlines()
    if len(lines) > 1 and all(map(LONE_VALUE.fullmatch, lines)):
        return lines
    values = closing_list(text)
    if any(map(CALCULATION.search, values)):  # a worked solution, in which the others are steps
        return values[-1:]
    return values


def stated_lists(text: str) -> list[list[str]]:
    """List the ways in which unmarked text may give several values: as a closing list, or one per clause or line."""
    per_clause = map(_last_value, split_values(_last_mathematical_sentence(text)))
    last_paragraph = text.strip()[-LONGEST_LIST:].rpartition("\n\n")[2]
    per_line = map(_last_value, last_paragraph.splitlines())
    return [closing_list(text), list(filter(None, per_clause)), list(filter(None, per_line))]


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
    return command if operand is None else f"{command}{{{operand}}}"


def _last_mathematical_sentence(text: str) -> str:
    return next(filter(MATHEMATICS.search, reversed(SENTENCE_END.split(text))), "")[-LONGEST_LIST:]


def _last_value(clause: str) -> str | None:
    runs = WORD.split(clause) if has_words(clause) else [clause]
    return next((run.strip(" ,:") for run in reversed(runs) if MATHEMATICS.search(run)), None)
