"""A logged episode as text for people, with what the model wrote told apart from what it was given."""

import json
from typing import Any, NamedTuple

from gspo_trainer.types import SampleRow, prompt_text

MODEL = "model"


class Part(NamedTuple):
    """One message after the prompt."""

    speaker: str  # `MODEL`, or who supplied it
    text: str


def shown_prompt(row: SampleRow) -> str:
    """The prompt, with whatever an environment or an agent made of it."""
    if "messages" in row:
        return prompt_text(row["messages"][: row["prompt_messages"]])
    return prompt_text(row["prompt"])


def parts(row: SampleRow) -> list[Part]:
    """All that follows the prompt."""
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
