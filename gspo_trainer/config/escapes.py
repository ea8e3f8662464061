"""Catches LaTeX or a regular expression whose backslashes were read as escapes, as in "\\boxed" in double quotes."""

import re

# Nobody means a backspace or a form feed in a setting. A tab or new line is suspect only if a command goes on.
SWALLOWED = re.compile(
    "[\0\a\b\f\v\x1b][a-z]*"
    "|[\x85\u2028\u2029][a-z]+"
    "|\t(?:ext(?:bf|it|rm)?|imes|heta|frac)\\b"
    "|\r(?:ight(?:arrow)?|angle)\\b"
    "|\n(?:eq|abla)\\b"
)
LETTERS = dict(zip("\0\a\b\f\v\x1b\x85\u2028\u2029\t\r\n", "0abfveNLPtrn", strict=True))


def swallowed_backslash(text: str) -> str | None:
    """The first command in the text whose backslash and first letter have become a control character."""
    found = SWALLOWED.search(text)
    return _as_typed(found) if found else None


def in_single_quotes(text: str) -> str:
    """The text as it was typed, in the YAML quoting that keeps its backslashes."""
    typed = SWALLOWED.sub(_as_typed, text).replace("'", "''")
    return f"'{typed}'"


def _as_typed(found: re.Match[str]) -> str:
    return f"\\{LETTERS[found[0][0]]}{found[0][1:]}"
