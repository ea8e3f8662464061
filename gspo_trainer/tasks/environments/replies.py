"""Reads the model's text as an assistant's message, with its reasoning and its tool calls, through transformers."""

import json
from functools import cached_property
from typing import Any

from gspo_trainer.errors import UserError, summary
from gspo_trainer.tasks.data.chat_template import ChatTemplate
from gspo_trainer.tasks.data.columns import BadRow
from gspo_trainer.tasks.data.tools import Tools
from gspo_trainer.types import Messages

Message = dict[str, Any]
THINK = "<think>"
CONTENT = {"content": {"repeats": True}}
REASONING = {"reasoning_content": {"open": THINK, "close": "</think>"}}
CALL_FORMATS: list[dict[str, Any]] = [
    # Qwen and Granite: JSON between tags.
    {"open": "<tool_call>", "close": "</tool_call>", "transform": {"function": "{content}"}},
    # Llama 3: a reply that is JSON and nothing else.
    {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
        "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
    },
]

QUESTION = {"role": "user", "content": "qzq?"}
SAMPLE_CALL = {"type": "function", "function": {"name": "qzq_tool", "arguments": {"word": "qzq"}}}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "qzq_tool",
        "description": "A sample.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "Any word."}}},
    },
}


class ReplyParser:
    """Parses with the user's response template, the tokenizer's, or the one of ours that fits the chat template."""

    def __init__(self, chat: ChatTemplate, tokenizer: Any, configured: dict[str, Any], stop_texts: list[str]) -> None:
        self._chat = chat
        self._tokenizer = tokenizer
        self._given = configured or getattr(tokenizer, "response_template", None)
        self._stop_texts = stop_texts
        try:
            self._parse(self._template_without_calls, "", "", None)
        except (ValueError, TypeError) as error:
            raise UserError(f"data.response_template is not valid: {error}") from None

    def require_tool_calls(self) -> None:
        """Raise `UserError` unless the model can be shown tools, and its calls can be read."""
        self._template_with_calls  # noqa: B018

    def parse(self, text: str, prompt_text: str, messages: Messages, tools: Tools | None) -> Message:
        """The reply to those messages, which are rendered in `prompt_text`. A malformed call stays plain content."""
        begun = begun_reply(messages)
        template = self._template_with_calls if tools else self._template_without_calls
        prefix = prompt_text
        if not self._given:  # ours have no anchor that marks where a reply starts
            prefix = THINK if prompt_text.rstrip().endswith(THINK) else begun
        try:
            return self._parse(template, text, prefix, tools)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {"role": "assistant", "content": begun + text}

    def _parse(self, template: dict[str, Any], text: str, prefix: str, tools: Tools | None) -> Message:
        parsed = self._tokenizer.parse_response(text, template, prefix=prefix, tools=tools)
        content = parsed.get("content") or ""
        if isinstance(content, list):
            content = "\n".join(filter(None, content))
        calls = parsed.pop("tool_calls", None)
        message = parsed | {"role": "assistant", "content": content}
        if calls and not tools:
            raise ValueError("no tool was offered")
        if calls:
            message["tool_calls"] = list(map(_checked_call, calls))
        return message

    @cached_property
    def _template_without_calls(self) -> dict[str, Any]:
        if self._given:
            return self._given
        thinker = {"role": "assistant", "reasoning_content": "qzq_thought", "content": "qzq"}
        keeps_reasoning_apart = "qzq_thought" in self._render([QUESTION, thinker], None)
        fields = CONTENT | REASONING if keeps_reasoning_apart else CONTENT
        return {"start_anchor": "\0", "fields": fields}

    @cached_property
    def _template_with_calls(self) -> dict[str, Any]:
        prompt = self._render([QUESTION], [SAMPLE_TOOL])
        if "qzq_tool" not in prompt:
            raise UserError(
                "The model's chat template ignores tools, so the model would never learn of them. Use a model whose "
                "template shows tools, as those of Qwen, Llama 3.1 and Granite do, or give it such a template in "
                "data.chat_template_kwargs.chat_template."
            )
        if self._given:
            self._require_sample_is_read(self._given, prompt)
            return self._given
        plain = self._template_without_calls
        for call_format in CALL_FORMATS:
            calls = {"tool_calls": call_format | {"content": "json", "repeats": True}}
            template = plain | {"fields": plain["fields"] | calls}
            if self._problem_with(template, "") is None:
                return template
        raise UserError(
            f"This model writes a tool call as {self._sample_reply()!r:.300}, which is not the format of Qwen, Llama 3 "
            "or Granite. Describe it in data.response_template."
        )

    def _require_sample_is_read(self, template: dict[str, Any], prompt: str) -> None:
        if problem := self._problem_with(template, prompt):
            raise UserError(
                f"The response template cannot read the call that the chat template writes as "
                f"{self._sample_reply()!r:.300}: {problem}. Correct it in data.response_template."
            )

    def _problem_with(self, template: dict[str, Any], prefix: str) -> str | None:
        try:
            message = self._parse(template, self._sample_reply(), prefix, [SAMPLE_TOOL])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            return summary(error)
        if message.get("tool_calls") != [SAMPLE_CALL]:
            return f"it finds {message.get('tool_calls') or 'no call'}"
        return None

    def _sample_reply(self) -> str:
        """A call as the chat template writes it, which is how the model has learnt to."""
        prompt = self._render([QUESTION], [SAMPLE_TOOL])
        reply = {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL | {"id": "call00000"}]}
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


def _checked_call(call: dict[str, Any]) -> dict[str, Any]:
    name = call["function"]["name"]
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str):  # as OpenAI's API has them, which some models have learnt
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and a mapping of arguments")
    json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()  # raises for what logs cannot hold
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
