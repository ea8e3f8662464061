"""Numbers, untrusted text and logged episodes, made fit for people to read. Imports no torch."""

import io
import json
import os
import re
import sys
from contextlib import suppress
from typing import IO, Any, NamedTuple

from gspo_trainer.types import SampleRow, prompt_text

# Control characters can drive a terminal, and direction overrides can reorder what stands beside them.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MODEL = "model"


class Part(NamedTuple):
    """One message after the prompt."""

    speaker: str  # `MODEL`, or who supplied it
    text: str


def escape_what_stdout_cannot_encode() -> None:
    """Make stdout print an escape sequence, rather than fail, for a character that its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def discard_output(stream: IO[str]) -> None:
    """Send what is still written to a broken stream nowhere, so that neither the run nor Python's exit fails on it."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def inert(text: str) -> str:
    """Escape the control characters in untrusted text, so that it is safe to show."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int) -> str:
    """Fit untrusted text on one line of about `limit` characters, by cutting out its middle if it is too long."""
    text = inert(" ".join(text.split()))
    if len(text) <= limit:
        return text
    gap = " ... "
    half = limit // 2
    return text[:half] + gap + text[len(gap) - half :]


def format_number(value: float | None, style: str = ".3f") -> str:
    """Format a number, or give a dash if there is none."""
    return "-" if value is None else format(value, style)


def with_error(metrics: dict[str, Any], name: str) -> str:
    """Format a metric with its standard error if it has one, as in "0.500 +/- 0.020"."""
    value = format_number(metrics.get(name))
    error = metrics.get(f"{name}/stderr")
    return value if error is None else f"{value} +/- {error:.3f}"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 step" or "1,000 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shown_prompt(row: SampleRow) -> str:
    """The prompt, with whatever an environment or an agent made of it."""
    if "messages" in row:
        return prompt_text(row["messages"][: row["prompt_messages"]])
    return prompt_text(row["prompt"])


def parts(row: SampleRow) -> list[Part]:
    """All that follows the prompt, with what the model wrote told apart from what it was given."""
    if "messages" not in row:
        return [Part(MODEL, row["completion"])]
    return list(map(_part, row["messages"][row["prompt_messages"] :]))


def shown_response(row: SampleRow) -> str:
    """All that follows the prompt as one text. Only a label starts at the margin, so no message can fake one."""
    if "messages" not in row:
        return row["completion"]
    return "\n".join(f"[{speaker}] " + text.replace("\n", "\n    ") for speaker, text in parts(row))


def _part(message: dict[str, Any]) -> Part:
    if message["role"] != "assistant":
        return Part(f"{message['role']}, supplied", message["content"])
    lines = []
    if message.get("reasoning_content"):
        lines.append(f"<think>{message['reasoning_content']}</think>")
    if message["content"]:
        lines.append(message["content"])
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        lines.append(f"calls {call['function']['name']} {arguments}")
    return Part(MODEL, "\n".join(lines))
