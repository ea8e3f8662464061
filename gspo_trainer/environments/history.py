"""From an episode's messages to the ids that the model gets: a whole history, or only what follows its last reply."""

import re
from collections.abc import Iterable
from typing import Any

from gspo_trainer.data.columns import Tools
from gspo_trainer.data.rows import RowReader
from gspo_trainer.environments.replies import Message
from gspo_trainer.types import Messages

# Letters and digits pass through any template's filters. No text holds these by chance.
BREAK = "qzq5e1b7c3dqzq"  # stands inside a control token that is to stay text. The pieces are tokenized apart.
MARK = "qzq9a4f2d6eqzq"  # shows where a reply ends


class History:
    """Renders conversations with the chat template. Only the model's own messages can hold control tokens."""

    def __init__(self, reader: RowReader, stop_texts: list[str], hides_text_before_calls: bool) -> None:
        self._reader = reader
        self._hides_text_before_calls = hides_text_before_calls
        self._stop = _any_of(stop_texts)
        added = reader.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special] + stop_texts
        source = str(reader.template.options.get("chat_template")) + str(reader.tokenizer.chat_template)
        markup = [token.content for token in added if token.content.strip() and token.content in source]
        self._control_tokens = _any_of(text for text in special if len(text) > 1)
        # A user may well mention <tool_call>, which is often not special. A result must not close its own tag.
        self._control_tokens_in_results = _any_of(text for text in special + markup if len(text) > 1)

    def render(self, messages: Messages, tools: Tools | None, **options: Any) -> str:
        """The text for `prompt_ids`. Raises `BadRow` if the template rejects the messages."""
        return self._reader.template.render(list(map(self._as_text, messages)), tools, **options)

    def prompt_ids(self, text: str) -> list[int]:
        """The ids of a whole rendering."""
        first, found, rest = _encodable(text).partition(BREAK)
        (ids,) = self._reader.tokenize([first])
        if found:
            ids += self._ids_after(self._reader.tokenizer.eos_token, rest)
        return ids

    def following(
        self, seen: str, messages: Messages, reply_index: int, tools: Tools | None, stop_token: str
    ) -> list[int] | None:
        """The ids that lead from a reply's end to the next reply. `seen` is the rendering that it followed.

        `stop_token` is the one that the model sampled, and is empty after a stop string. None means that the template
        now shows the history differently, as Qwen3's does when it drops reasoning.
        """
        earlier, reply, later = messages[:reply_index], messages[reply_index], messages[reply_index + 1 :]
        marked = _marked(reply)
        whole = self.render([*earlier, marked, *later], tools)
        history, found, rest = whole.rpartition(MARK)
        if not (found and history.startswith(seen) and _shows(history, seen, self._as_text(reply))):
            return None
        alone = self.render([*earlier, marked], tools, add_generation_prompt=False, continue_final_message=False)
        closing = alone.rpartition(MARK)[2]
        stop = self._stop.search(closing)
        closing = closing[: stop.end()] if stop else closing.rstrip()
        if not rest.startswith(closing):
            return None
        anchor = stop[0] if stop else self._reader.tokenizer.eos_token
        rest = rest.removeprefix(closing)
        if stop and not stop_token:
            rest = stop[0] + rest
        elif stop_token and not stop and self._stop.match(rest.lstrip()):  # GLM stops at the next role's marker
            if not rest.lstrip().startswith(stop_token):
                return None
            anchor, rest = stop_token, rest.partition(stop_token)[2]
        return self._ids_after(anchor, _encodable(rest))

    def _ids_after(self, anchor: str | None, text: str) -> list[int]:
        """Tokenize text as it is after a control token. At the very start, some tokenizers would add a space."""
        anchor = anchor or ""
        anchor_length = len(self._ids(anchor))
        ids = []
        for piece in text.split(BREAK):
            ids += self._ids(anchor + piece)[anchor_length:]
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._reader.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _as_text(self, message: Message) -> Message:
        if message["role"] == "assistant":
            return message | {"content": ""} if self._hides_text_before_calls and message.get("tool_calls") else message
        tokens = self._control_tokens_in_results if message["role"] == "tool" else self._control_tokens
        broken = dict(message)
        for key, value in message.items():
            if isinstance(value, str):
                broken[key] = tokens.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        return broken


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(set(texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _encodable(text: str) -> str:
    """Half of a surrogate pair, as in a file name that is not UTF-8, is written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def _marked(reply: Message) -> Message:
    """The reply with `MARK` as the last thing that the model wrote."""
    if not reply.get("tool_calls"):
        return reply | {"content": reply["content"] + MARK}
    *others, last = reply["tool_calls"]
    function = last["function"] | {"arguments": {MARK: MARK}}
    return reply | {"tool_calls": [*others, last | {"function": function}]}


def _shows(history: str, seen: str, reply: Message) -> bool:
    """Whether the history holds all of the reply's text. Calls may differ in their spacing, which is no rewrite."""
    texts = [value.strip() for key, value in reply.items() if key != "role" and isinstance(value, str)]
    return all(history.count(text) > seen.count(text) or seen.endswith(text) for text in texts)
