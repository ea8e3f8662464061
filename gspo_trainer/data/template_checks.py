"""Finds what a chat template leaves out, by rendering conversations whose words are markers.

Markers pass through a template that trims space or strips earlier thinking, as real text would not.
"""

from collections.abc import Iterator
from typing import Any

from gspo_trainer.data.chat_template import ChatTemplate
from gspo_trainer.data.columns import BadRow, Remark, Tools, function_name
from gspo_trainer.data.messages import STANDARD_ROLES
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import suggestion
from gspo_trainer.types import Messages

# `apply_chat_template` acts on these itself.
TOKENIZER_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message")

TOOLS_SHOWN = Remark(correction="tools reach the chat template in <rows>")
TOOLS_DROPPED = Remark(note="The model does not see the tools in <rows>: that needs a chat template that shows tools.")
CALLS_DROPPED = Remark(note="The model does not see the assistant's tool calls in <rows>: the prompt leaves them out.")
REPLY_DROPPED = Remark(note="The chat template leaves out the text of an assistant's message in <rows>.")


def template_warnings(template: ChatTemplate) -> Iterator[str]:
    """Yield a warning for each thing that is amiss with the template and its options, whatever the rows hold."""
    for name, value in template.options.items():
        if name == "tools" and not value:  # this turns the rows' tools off
            continue
        if not template.is_applied:
            yield f"data.chat_template_kwargs.{name} has no effect, because no chat template is applied."
        elif name not in template.variables and name not in TOKENIZER_OPTIONS:
            nearest = suggestion(name, sorted(template.variables))
            yield f"data.chat_template_kwargs.{name} has no effect: the chat template never reads it.{nearest}"
    if template.is_applied and _lacks_generation_prompt(template):
        yield (
            "The chat template has no generation prompt, so nothing tells the model that the assistant speaks next. "
            "Use a template that reads add_generation_prompt, or set data.chat=false."
        )


def check_conversation(reader: RowReader, content: str | Messages, tools: Tools | None) -> list[Remark]:
    """Check what the model gets to see of conversations shaped like this one. Raises `BadRow` if a message is lost."""
    reader.render(content, tools)  # a template may reject real words that it accepts as markers
    messages = reader.messages(content)
    marked = [_marked(message, number) for number, message in enumerate(messages)]
    text = reader.template.render(marked, tools)

    remarks = []
    for number, message in enumerate(messages):
        if message["content"] and _marker(number) not in text.lower():
            if message["role"] != "assistant":
                raise _dropped(message, reader.config.system_prompt)
            remarks.append(REPLY_DROPPED)  # some templates do so by design, as beside a tool call
        if message.get("tool_calls") and _render_without_calls(reader.template, marked, tools, number) == text:
            remarks.append(CALLS_DROPPED)
    if tools:
        names = [function_name(tool) or "" for tool in tools]
        if text != _try_render(reader.template, marked):
            remarks.append(TOOLS_SHOWN)
        if TOOLS_SHOWN not in remarks or not all(name in text for name in names):
            remarks.append(TOOLS_DROPPED)
    return remarks


def _lacks_generation_prompt(template: ChatTemplate) -> bool:
    if "add_generation_prompt" in template.options:  # the user has decided
        return False
    question = [{"role": "user", "content": _marker(0)}]
    prompt = _try_render(template, question)
    if _marker(0) not in prompt or prompt != _try_render(template, question, add_generation_prompt=False):
        return False
    # A template needs none if a user's turn ends with all that precedes a reply, as Mistral's `[/INST]` does.
    reply = {"role": "assistant", "content": _marker(1)}
    dialogue = _try_render(template, [*question, reply], continue_final_message=False)
    before_reply = dialogue.partition(_marker(0))[2].partition(_marker(1))[0].strip()
    prompt_ending = prompt.partition(_marker(0))[2].strip()
    return not before_reply or not prompt_ending.startswith(before_reply)


def _render_without_calls(template: ChatTemplate, messages: Messages, tools: Tools | None, number: int) -> str:
    changed = [dict(message) for message in messages]
    del changed[number]["tool_calls"]
    return _try_render(template, changed, tools)


def _try_render(template: ChatTemplate, messages: Messages, tools: Tools | None = None, **overrides: Any) -> str:
    """Render a conversation that is only for comparison, which the template is free to reject."""
    try:
        return template.render(messages, tools, **overrides)
    except BadRow:
        return ""


def _marker(number: int) -> str:
    return f"qzq{number}qzq"


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    if not message["content"]:
        return message
    return message | {"content": _marker(number)}


def _dropped(message: dict[str, Any], system_prompt: str | None) -> BadRow:
    role = message["role"]
    if role == "system" and message["content"] == system_prompt:
        return BadRow(
            "the model's chat template leaves out data.system_prompt. "
            "Unset it, and put its text in the prompt, as data.prompt_template can."
        )
    if role in STANDARD_ROLES:
        advice = "Move its text into a message that the template shows, or set data.chat=false."
    else:
        advice = f"The usual roles are {', '.join(STANDARD_ROLES)}."
    return BadRow(f"the model's chat template leaves out the '{role}' message {message['content']!r:.60}. {advice}")
