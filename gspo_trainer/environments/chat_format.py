"""The model's chat format, both ways.

`ReplyParser` reads the model's text as an assistant's message: its reasoning, its answer and its tool calls. `History`
turns an episode's messages into the ids that the model gets: all of them, or only those after its last reply.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from gspo_trainer.data.columns import BadRow, Tools
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import UserError, summary
from gspo_trainer.pictures import Picture, as_parts, from_parts, pictures_in
from gspo_trainer.rewards.builtin.answers import NEXT_CHANNEL, is_still_thinking, split_thinking
from gspo_trainer.types import Messages

Message = dict[str, Any]
ToolCall = dict[str, Any]
ResponseTemplate = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # chat templates differ in which one they show
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

# A made-up conversation, which shows how the chat template writes a call.
QUESTION = {"role": "user", "content": "qzq?"}
SAMPLE_CALL = {"id": "c0000n000", "type": "function", "function": {"name": "qzq_tool", "arguments": {"word": "qzq"}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "qzq_tool",
        "description": "A sample.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "Any word."}}},
    },
}

# Letters and digits pass through any template's filters. No text holds these by chance.
BREAK = "qzq5e1b7c3dqzq"  # stands inside a control token that is to stay text. The pieces are tokenized apart.
MARK = "qzq9a4f2d6eqzq"  # shows where a reply ends

NAME = r"(?P<name>[^\s<>\[\]{}]+)"
JSON = r'(?P<body>(?:"(?:[^"\\]|\\.)*"|[^"<])*?)'  # a closing tag inside a string does not end it
CLOSE = r"\s*(?:</tool_call>|\Z)"


class CallFormat(NamedTuple):
    """How a model writes a tool call. The pattern finds a whole call, and transformers reads its `body`.

    That holds the arguments, or without a `name` the whole call as JSON.
    """

    pattern: str
    content: str = "json"
    content_args: dict[str, Any] | None = None


CALL_FORMATS = [
    # Qwen 2.5 and 3, and Granite
    CallFormat(rf"<tool_call>{JSON}{CLOSE}"),
    # Qwen3-Coder, Qwen3.5 and Nemotron. One newline on each side of a value is markup.
    CallFormat(
        rf"<tool_call>\s*<function={NAME}>\s*(?P<body>(?:<parameter=.*?</parameter>)??)\s*</function>{CLOSE}",
        "xml-inline",
        {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"},
    ),
    # GLM
    CallFormat(
        rf"<tool_call>{NAME}\s*(?P<body>(?:<arg_key>.*?</arg_value>)??){CLOSE}",
        "xml-inline",
        {"tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(<arg_|\Z))"},
    ),
    # Gemma 4
    CallFormat(
        rf'<\|tool_call>call:{NAME}(?P<body>(?:(?><\|"\|>.*?<\|"\|>)|[^<])*)(?:<tool_call\|>|\Z)',
        content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
    ),
    # gpt-oss, which names the tool before its channel or after it
    CallFormat(
        rf"(?:\A|{NEXT_CHANNEL})(?:<\|channel\|>\w+)? ?to=functions\.{NAME}[ \w<|>]*?<\|message\|>{JSON}(?:<\|call|\Z)"
    ),
    # Mistral, and its older list
    CallFormat(rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\](?P<id>\w+))?\[ARGS\]{JSON}(?=\[TOOL_CALLS\]|\Z)"),
    CallFormat(r"\[TOOL_CALLS\]\s*(?P<body>\[.+)"),
    # Llama 3: a reply that is JSON and nothing else
    CallFormat(r'\A\s*(?:<\|python_tag\|>)?(?P<body>\{\s*"(?:name|type)".*"(?:parameters|arguments)"\s*:.*)'),
]


class ReplyParser:
    """Parses with the user's response template, or else our format that fits the chat template, or the tokenizer's."""

    def __init__(self, reader: RowReader, stop_texts: list[str]) -> None:
        self._chat = reader.template
        self._tokenizer = reader.tokenizer
        self._stop_texts = stop_texts
        fitting = next((form for form in CALL_FORMATS if self._problem_with(form, "") is None), None)
        self._format = reader.config.response_template or fitting or getattr(self._tokenizer, "response_template", None)
        try:
            self._read(self._format, "", "", None)
        except MALFORMED as error:
            raise UserError(f"data.response_template is not valid: {error}") from None

    def require_tool_calls(self) -> None:
        """Raise `UserError` unless the model can be shown tools, and its calls can be read."""
        if self._why_no_calls:
            raise UserError(self._why_no_calls)

    def parse(self, text: str, prompt_text: str, tools: Tools | None, turn: int) -> tuple[Message, Message]:
        """The reply, and the fields that show its reasoning to the chat template. A malformed call stays content."""
        calls: list[ToolCall] = []
        with suppress(*MALFORMED):
            text, calls = self._read(self._format, text, prompt_text, tools, turn)
        reasoning, answer = split_thinking(text, prompt_text)
        message: Message = {"role": "assistant", "content": answer.strip()}
        if calls:
            message["tool_calls"] = calls
        if not reasoning:
            return message, {}
        message["reasoning_content"] = reasoning
        if self._reasoning_key:
            return message, {"reasoning_content": reasoning, self._reasoning_key: reasoning}
        return message, {"content": text.strip()}

    @property
    def shows_content_after_calls(self) -> bool:
        """Gemma 4's template does. It then closes the turn, so the model could not go on after the results."""
        reply = {"role": "assistant", "content": "qzq_text", "tool_calls": [SAMPLE_CALL]}
        return "qzq_text" in self._render([QUESTION, reply], None).partition("qzq_tool")[2]

    def _read(
        self, form: CallFormat | ResponseTemplate | None, text: str, prompt: str, tools: Tools | None, turn: int = 0
    ) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls."""
        calls: list[ToolCall] = []
        if isinstance(form, dict):
            text, calls = self._read_by_template(form, text, prompt, tools)
        elif form and tools:
            text, calls = _take_calls(form, text, prompt, tools)
        # The ids are not random, because a template may show them.
        return text, [_checked_call(call, f"c{turn:04}n{index:03}") for index, call in enumerate(calls)]

    def _read_by_template(
        self, template: ResponseTemplate, text: str, prompt: str, tools: Tools | None
    ) -> tuple[str, list[ToolCall]]:
        """A template that has no field for the reasoning gets only what follows it."""
        key = next((key for key in REASONING_KEYS if key in template["fields"]), None)
        reply = text if key else split_thinking(text, prompt)[1]
        thinking = text.removesuffix(reply)
        parsed = self._tokenizer.parse_response(reply, template, prefix="" if thinking else prompt, tools=tools)
        calls = parsed.get("tool_calls", [])
        if (calls and not tools) or (not calls and is_still_thinking(text, prompt)):
            return text, []
        if key:
            thinking = f"<think>{_joined(parsed.get(key))}</think>"
        return thinking + _joined(parsed.get("content")), calls

    @cached_property
    def _reasoning_key(self) -> str | None:
        """None means that the template shows reasoning only as a part of the content."""
        for key in REASONING_KEYS:
            thinker = {"role": "assistant", key: "qzq_thought", "content": ""}
            for reply in (thinker | {"content": "qzq"}, thinker | {"tool_calls": [SAMPLE_CALL]}):
                if "qzq_thought" in self._render([QUESTION, reply], None):
                    return key
        return None

    @cached_property
    def _why_no_calls(self) -> str | None:
        prompt = self._render([QUESTION], [SAMPLE_TOOL])
        if "qzq_tool" not in prompt:
            return (
                "The model's chat template ignores tools, so the model would never learn of them. Use a model whose "
                "template shows tools, as those of Qwen, Llama 3.1 and Granite do, or give it such a template in "
                "data.chat_template_kwargs.chat_template."
            )
        problem = self._problem_with(self._format, prompt if isinstance(self._format, dict) else "")
        return problem and (
            f"The parser cannot read the call that the chat template writes as {self._sample_reply!r:.300}: "
            f"{problem}. Describe its format in data.response_template."
        )

    def _problem_with(self, form: CallFormat | ResponseTemplate | None, prompt: str) -> str | None:
        try:
            _, calls = self._read(form, self._sample_reply, prompt, [SAMPLE_TOOL])
        except MALFORMED as error:
            return summary(error)
        return None if calls == [SAMPLE_CALL] else f"it finds {calls or 'no call'}"

    @cached_property
    def _sample_reply(self) -> str:
        """A call as the chat template writes it, which is how the model has learnt to."""
        prompt = self._render([QUESTION], [SAMPLE_TOOL])
        reply = {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]}
        whole = self._render([QUESTION, reply], [SAMPLE_TOOL])
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.rpartition(QUESTION["content"])[2]
        for stop in self._stop_texts:
            before, found, after = text.partition("qzq_tool")
            text = before + found + after.partition(stop)[0]
        return text

    def _render(self, messages: Messages, tools: Tools | None) -> str:
        return self._chat.try_render(messages, tools, continue_final_message=False)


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

    def prompt_ids(self, text: str, pictures: Sequence[Picture] = ()) -> list[int]:
        """The ids of a whole rendering."""
        first, found, rest = _encodable(self._reader.expanded(text, pictures)).partition(BREAK)
        (ids,) = self._reader.tokenize([first])
        if found:
            ids += self.ids_after(self._reader.tokenizer.eos_token, rest)
        return self._reader.placed(ids, pictures)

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
        pictures = pictures_in(later)
        return self._reader.placed(self.ids_after(anchor, _encodable(self._reader.expanded(rest, pictures))), pictures)

    def ids_after(self, anchor: str | None, text: str) -> list[int]:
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
        if "images" in message:
            if not (self._reader.images and self._reader.images.is_used):
                raise BadRow("a message has an image. For a model that can take one, set model.vision=true.")
            return message | from_parts(
                self._as_text({"role": message["role"], "content": part})["content"] if isinstance(part, str) else part
                for part in as_parts(message)
            )
        if message["role"] == "assistant":
            if images := self._reader.images:  # it may have spelled that token out
                message = message | {
                    "content": message["content"].replace(images.token_text, _broken(images.token_text))
                }
            return message | {"content": ""} if self._hides_text_before_calls and message.get("tool_calls") else message
        tokens = self._control_tokens_in_results if message["role"] == "tool" else self._control_tokens
        broken = dict(message)
        for key, value in message.items():
            if isinstance(value, str):
                broken[key] = tokens.sub(lambda token: _broken(token[0]), value)
        return broken


def _broken(token: str) -> str:
    return token[0] + BREAK + token[1:]


def _take_calls(form: CallFormat, text: str, prompt_text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """The text without its calls, and the calls. One that is written inside the thinking is only a thought."""
    pattern = re.compile(form.pattern, re.DOTALL)
    calls = []
    position = 0
    while found := pattern.search(text, position):
        before = text[: found.start()]
        position = found.start() + 1
        if re.match(NEXT_CHANNEL, found[0]) or not is_still_thinking(before, prompt_text):
            calls += [_read_call(form, each, tools) for each in _written_calls(found.groupdict())]
            text, position = before + text[found.end() :], found.start()
    return text, calls


def _written_calls(groups: dict[str, str]) -> list[dict[str, Any]]:
    if "name" in groups:
        return [groups]
    written = json.loads(groups["body"])
    calls = written if isinstance(written, list) else [written]
    return [call | {"body": json.dumps(call.get("arguments", call.get("parameters")))} for call in calls]


def _read_call(form: CallFormat, written: dict[str, Any], tools: Tools) -> ToolCall:
    """The arguments get the types that the tool's schema asks for."""
    field = {"open_pattern": r"\A(?P<name>[^\n]*)\n", "content": form.content, "content_args": form.content_args or {}}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "\0", "fields": {"call": field}}
    parsed = parse_response(written["name"] + "\n" + written["body"], template, prefix="", tools=tools)
    return parsed["call"] | {"id": written.get("id")}


def _joined(field: str | list[str] | None) -> str:
    return "\n".join(filter(None, field)) if isinstance(field, list) else field or ""


def _checked_call(call: ToolCall, new_id: str) -> ToolCall:
    name = call["function"]["name"]
    arguments = call["function"].get("arguments")
    if isinstance(arguments, str):  # as OpenAI's API has them, which some models have learnt
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise ValueError("a call needs a name, and a mapping of arguments")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # raises for what logs cannot hold
    # Mistral's models write an id themselves, and their templates want nine letters and digits.
    call_id = call["id"] if re.fullmatch("[A-Za-z0-9]{9}", call.get("id") or "") else new_id
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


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
