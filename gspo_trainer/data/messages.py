"""Reads chat messages and tool definitions in their usual layouts, and gives them as a chat template takes them."""

import json
import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from gspo_trainer.data.columns import BadRow, OnRemark, Remark, Tools
from gspo_trainer.data.images import image_part, listed_images
from gspo_trainer.pictures import MARK, from_parts
from gspo_trainer.types import Messages

STANDARD_ROLES = ("user", "assistant", "system", "tool")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
# How a list of messages begins once pandas or a spreadsheet has made text of it.
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role["']|content["']|from["']: ?["'](human|user|system)["'])""")
FINAL_ANSWER = re.compile(r"\\boxed\{[^}]+\}|#### *-?\d|</answer>")
# Beside a name, any of these tells a tool's definition from some other record.
DEFINING_KEYS = ("description", "parameters", "input_schema", "inputSchema")

EMPTY_USER_MESSAGE = Remark(note="A user's message is empty in <rows>.")

# Conversations of one shape differ only in their words, so a chat template treats them alike.
Shape = tuple[Hashable, ...]
TEXT_SHAPE: Shape = ("user",)


def read_messages(cell: Any, respell: Callable[[str, OnRemark], str], remark: OnRemark) -> Messages:
    """Read a cell that is not text as a conversation. `respell` gives the role to use for an unusual one."""
    if not isinstance(cell, list | tuple):
        raise _not_a_prompt(cell)
    messages = []
    is_empty = True
    for message in cell:
        if not _is_standard(message):
            message = read_message(message, respell, remark)
        if message["content"].strip():
            is_empty = False
        elif message["role"] == "user":
            remark(EMPTY_USER_MESSAGE)
        messages.append(message)
    if is_empty:
        raise BadRow("the prompt is empty.")
    return messages


def as_messages(content: str | Messages) -> Messages:
    """A text is one message of the user's."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def holds_messages(value: Any) -> bool:
    """Tell whether a value is a message, a list of messages or of their parts, or such a list written as text."""
    if isinstance(value, str):
        return bool(MESSAGES_AS_TEXT.match(value))
    if isinstance(value, list):
        return bool(value) and all(_is_message(item) or _is_text_part(item) for item in value)
    return _is_message(value)


def text_and_shape(messages: Messages) -> tuple[str, Shape]:
    """Split a conversation into its words and the rest. A text and a user's message with that text come out alike."""
    texts = []
    shape: list[Hashable] = []
    for message in messages:
        text = message["content"]
        texts.append(text)
        if len(message) == 2 and text:
            shape.append(message["role"])
        else:
            shape.append((message["role"], bool(text), bool(message.get("tool_calls")), *sorted(message)))
    if message["role"] == "assistant" and "</think>" in text:
        shape.append("</think>")  # many templates rewrite finished thinking, and then cannot continue the message
    return "\0".join(texts), tuple(shape)


def gives_the_answer_away(text: str, answer: Any) -> bool:
    """Whether the last turn of a row that has an answer is its reference, and no opening to continue."""
    return _holds(text, answer) or FINAL_ANSWER.search(text) is not None


def read_tools(cell: Any) -> Tools | None:
    """Read a list of tool definitions, or its JSON text. An empty cell has none, and any other value gives None."""
    if isinstance(cell, str):
        return _parse_tools(cell)
    if cell is None or cell != cell:  # pandas leaves NaN in an empty cell
        return []
    cell = list(cell) if isinstance(cell, tuple) else cell
    return without_nulls(cell) if _are_tools(cell) else None


def function_name(tool: Any) -> str | None:
    """Find the name in a tool's definition or in a call to it, with or without OpenAI's `function` around it."""
    function = (tool.get("function") or tool) if isinstance(tool, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function["name"]
    return None


def _is_standard(item: Any) -> bool:
    if not isinstance(item, dict) or len(item) != 2:
        return False
    return item.get("role") in STANDARD_ROLES and isinstance(item.get("content"), str)


def read_message(item: Any, respell: Callable[[str, OnRemark], str], remark: OnRemark) -> dict[str, Any]:
    """Read one message, in any of the layouts."""
    if not isinstance(item, dict):
        raise _not_a_prompt(item)
    # Arrow fills in the keys that only other rows' messages have, with None.
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "content" not in message and message.get("tool_calls"):
        message["content"] = ""  # more templates accept an empty text than a missing one
    beside = listed_images(message.pop("images", None))  # as Ollama and our own logs have them
    if isinstance(message.get("content"), list):
        message |= from_parts([*beside, *(image_part(part) or _part_text(part) for part in message["content"])])
    elif beside and isinstance(text := message.get("content"), str):
        unmarked = "" if text.count(MARK) == len(beside) else MARK * len(beside)
        message |= {"content": unmarked + text, "images": beside + [None] * (text.count(MARK) if unmarked else 0)}

    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        raise _not_a_prompt(item)
    if message["role"] not in STANDARD_ROLES:
        message["role"] = respell(message["role"], remark)
    return message


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if _is_text_part(part):
        return part["text"]
    if isinstance(part, dict) and part.get("type") not in (None, *TEXT_PART_TYPES):
        raise BadRow(f"a message has a part of type '{part['type']}', but prompts can hold only text and images.")
    raise BadRow(f"a message's part must have the type 'text' and a 'text', not {part!r:.80}.")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PART_TYPES and isinstance(part.get("text"), str)


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if "role" in item:
        return "content" in item or "tool_calls" in item
    return "from" in item and "value" in item and "to" not in item  # with `to`, it is an edge or a payment


def _not_a_prompt(value: Any) -> BadRow:
    return BadRow(f"a prompt must be text, or a list of messages with a 'role' and a 'content', not {value!r:.80}.")


def _holds(text: str, answer: Any) -> bool:
    """Tell whether the answer, or any of a list of answers, stands in the text as a word or a number of its own."""
    if isinstance(answer, list):
        return any(_holds(text, item) for item in answer)
    if answer is None:
        return False
    wanted = str(answer).strip().casefold()
    text = text.casefold()
    start = text.find(wanted) if wanted else -1
    while start >= 0:
        end = start + len(wanted)
        if not _joins(text[start - 1 : start]) and not _joins(text[end : end + 1]):
            return True
        start = text.find(wanted, end)
    return False


def _joins(neighbour: str) -> bool:
    # Only ASCII, because Chinese and Japanese put no space around a word.
    return neighbour.isascii() and neighbour.isalnum()


@lru_cache(maxsize=64)  # most rows offer the same tools
def _parse_tools(text: str) -> Tools | None:
    if text.strip() in ("", "null"):
        return []
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if _are_tools(parsed) else None


def _are_tools(value: Any) -> bool:
    if not isinstance(value, list) or None in map(function_name, value):
        return False
    return all(tool.get("function") or any(tool.get(key) is not None for key in DEFINING_KEYS) for tool in value)


def without_nulls(value: Any) -> Any:
    """Remove the keys that Arrow adds because another tool has them, which would show as parameters of this one."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value
