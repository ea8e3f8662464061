"""Reads chat messages in their usual layouts, and gives each a `role` and a text `content`."""

import re
from collections.abc import Callable, Hashable
from typing import Any

from gspo_trainer.data.columns import BadRow, OnRemark, Remark
from gspo_trainer.types import Messages

STANDARD_ROLES = ("user", "assistant", "system", "tool")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
# How a list of messages begins once pandas or a spreadsheet has made text of it.
MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role["']|content["']|from["']: ?["'](human|user|system)["'])""")

EMPTY_USER_MESSAGE = Remark(note="A user's message is empty in <rows>.")

# Conversations of one shape differ only in their words, so a chat template treats them alike.
Shape = tuple[Hashable, ...]
TEXT_SHAPE: Shape = ("user",)


def read_messages(cell: Any, respell: Callable[[str, OnRemark], str], remark: OnRemark) -> Messages:
    """Read a cell that is not text as a conversation. `respell` gives the role to use for an unusual one."""
    if not isinstance(cell, list):
        raise _not_a_prompt(cell)
    messages = []
    is_empty = True
    for message in cell:
        if not _is_standard(message):
            message = _read_message(message, respell, remark)
        if message["content"].strip():
            is_empty = False
        elif message["role"] == "user":
            remark(EMPTY_USER_MESSAGE)
        messages.append(message)
    if is_empty:
        raise BadRow("the prompt is empty.")
    return messages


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


def _is_standard(item: Any) -> bool:
    if not isinstance(item, dict) or len(item) != 2:
        return False
    return item.get("role") in STANDARD_ROLES and isinstance(item.get("content"), str)


def _read_message(item: Any, respell: Callable[[str, OnRemark], str], remark: OnRemark) -> dict[str, Any]:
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
    if isinstance(message.get("content"), list):
        message["content"] = "".join(map(_part_text, message["content"]))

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
        raise BadRow(f"a message has a part of type '{part['type']}', but prompts can hold only text.")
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


# MERGED: Tells a last assistant turn that starts the response from one that gives the answer away.
CONTINUED = Remark(note="The last message is the assistant's in <rows>, so the model continues it.")
FINAL_ANSWER = re.compile(r"\\boxed\{[^}]+\}|#### *-?\d|</answer>")


def gives_the_answer_away(text: str, answer: Any) -> bool:
    """Whether the last turn of a row that has an answer is its reference, and no opening to continue."""
    return _holds(text, answer) or FINAL_ANSWER.search(text) is not None


class LastTurnCheck:
    """Looks at the last assistant turn of each row that the model is to continue."""

    def __init__(self, remark: OnRemark, is_chosen: bool) -> None:
        self._remark = remark
        self._is_chosen = is_chosen  # the user has said what to do
        self._first_without_answer: str | None = None

    def add(self, text: str, answer: Any) -> None:
        """Remark on one row's turn, given the row's answer or None. Raises `BadRow` if it may be the answer."""
        self._remark(CONTINUED)
        if not self._is_chosen and answer is None and (FINAL_ANSWER.search(text) or self._is_particular(text)):
            raise BadRow(
                "the last message is the assistant's, and looks like a finished answer. Set data.last_turn=answer to "
                "make it the row's answer, or data.last_turn=continue for the model to go on from it."
            )

    def _is_particular(self, text: str) -> bool:
        """Tell whether a turn belongs to its own row. An opening such as "Let me think" is the same in all."""
        if self._first_without_answer is None:
            self._first_without_answer = text
        return text != self._first_without_answer or text.strip().isdigit()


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
