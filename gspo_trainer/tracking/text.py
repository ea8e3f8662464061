"""Figures and untrusted text, made fit for a terminal. Imports no torch."""

import io
import re
import sys
from typing import Any

# Control characters can drive a terminal, and direction overrides can reorder what stands beside them.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_what_stdout_cannot_encode() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def inert(text: str) -> str:
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int) -> str:
    text = inert(" ".join(text.split()))
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[5 - limit // 2 :]}"


def figure(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def with_error(metrics: dict[str, Any], name: str) -> str:
    error = metrics.get(f"{name}/stderr")
    return figure(metrics.get(name)) + ("" if error is None else f" +/- {error:.3f}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
