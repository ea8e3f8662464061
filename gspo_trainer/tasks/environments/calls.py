"""The formats in which models write tool calls. A pattern finds a whole call, and transformers reads its arguments."""

import json
import re
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from gspo_trainer.tasks.data.tools import Tools
from gspo_trainer.tasks.rewards.builtin.answers import NEXT_CHANNEL, is_still_thinking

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
