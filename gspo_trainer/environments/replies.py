"""Reads the model's text as an assistant's message: its reasoning, its answer and its tool calls."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from gspo_trainer.data.chat_template import ChatTemplate
from gspo_trainer.data.columns import BadRow, Tools
from gspo_trainer.errors import UserError, summary
from gspo_trainer.rewards.builtin.answers import NEXT_CHANNEL, is_still_thinking, split_thinking
from gspo_trainer.types import Messages

# MERGED: The formats in which models write tool calls. A pattern finds a whole call, and transformers reads i
ToolCall = dict[str, Any]
NAME = r"(?P<name>[^\s<>\[\]{}]+)"
JSON = r'(?P<body>(?:"(?:[^"\\]|\\.)*"|[^"<])*?)'  # a closing tag inside a string does not end it
CLOSE = r"\s*(?:</tool_call>|\Z)"


class CallFormat(NamedTuple):
    """The pattern's `body` holds the arguments, or without a `name` the whole call as JSON."""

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


def take_calls(form: CallFormat, text: str, prompt_text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    """The text without its calls, and the calls. One that is written inside the thinking is only a thought."""
    pattern = re.compile(form.pattern, re.DOTALL)
    calls = []
    position = 0
    while found := pattern.search(text, position):
        before = text[: found.start()]
        position = found.start() + 1
        if re.match(NEXT_CHANNEL, found[0]) or not is_still_thinking(before, prompt_text):
            calls += [_read(form, each, tools) for each in _written_calls(found.groupdict())]
            text, position = before + text[found.end() :], found.start()
    return text, calls


def _written_calls(groups: dict[str, str]) -> list[dict[str, Any]]:
    if "name" in groups:
        return [groups]
    written = json.loads(groups["body"])
    calls = written if isinstance(written, list) else [written]
    return [call | {"body": json.dumps(call.get("arguments", call.get("parameters")))} for call in calls]


def _read(form: CallFormat, written: dict[str, Any], tools: Tools) -> ToolCall:
    """The arguments get the types that the tool's schema asks for."""
    field = {"open_pattern": r"\A(?P<name>[^\n]*)\n", "content": form.content, "content_args": form.content_args or {}}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "\0", "fields": {"call": field}}
    parsed = parse_response(written["name"] + "\n" + written["body"], template, prefix="", tools=tools)
    return parsed["call"] | {"id": written.get("id")}


Message = dict[str, Any]
ResponseTemplate = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # chat templates differ in which one they show
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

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


class ReplyParser:
    """Parses with the user's response template, or else our format that fits the chat template, or the tokenizer's."""

    def __init__(self, chat: ChatTemplate, tokenizer: Any, configured: ResponseTemplate, stop_texts: list[str]) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self._stop_texts = stop_texts
        fitting = next((form for form in CALL_FORMATS if self._problem_with(form, "") is None), None)
        self._format = configured or fitting or getattr(tokenizer, "response_template", None)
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

    def _read(
        self, form: CallFormat | ResponseTemplate | None, text: str, prompt: str, tools: Tools | None, turn: int = 0
    ) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls."""
        calls: list[ToolCall] = []
        if isinstance(form, dict):
            text, calls = self._read_by_template(form, text, prompt, tools)
        elif form and tools:
            text, calls = take_calls(form, text, prompt, tools)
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

    @property
    def shows_content_after_calls(self) -> bool:
        """Gemma 4's template does. It then closes the turn, so the model could not go on after the results."""
        reply = {"role": "assistant", "content": "qzq_text", "tool_calls": [SAMPLE_CALL]}
        return "qzq_text" in self._render([QUESTION, reply], None).partition("qzq_tool")[2]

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
        try:
            return self._chat.render(messages, tools, continue_final_message=False)
        except BadRow:
            return ""


def begun_reply(messages: Messages) -> str:
    """The start of the reply, if the messages end with one that the model is to continue."""
    if messages[-1]["role"] == "assistant":
        return messages[-1]["content"]
    return ""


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
