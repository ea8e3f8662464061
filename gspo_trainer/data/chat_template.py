"""Writes messages as the text that the model sees, and finds what its chat template leaves out.

The checks render conversations whose words are markers. Those pass through a template that trims space or strips
earlier thinking, as real text would not.
"""

from collections.abc import Iterator
from typing import Any

from jinja2 import Environment, TemplateError

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow, Remark, Tools
from gspo_trainer.data.messages import STANDARD_ROLES, function_name
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.pictures import MARK, as_parts, pictures_in
from gspo_trainer.types import Messages

ROLE_SYNONYMS = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "chatbot": "assistant",
    "model": "assistant",
}
# Some models have these roles as their own. For the others, each has a nearest standard role.
SPECIAL_ROLES = {"developer": "system", "function": "tool", "observation": "tool", "ipython": "tool"}
# `apply_chat_template` acts on these itself.
TOKENIZER_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message")

TOOLS_SHOWN = Remark(correction="tools reach the chat template in <rows>")
TOOLS_DROPPED = Remark(note="The model does not see the tools in <rows>: that needs a chat template that shows tools.")
CALLS_DROPPED = Remark(note="The model does not see the assistant's tool calls in <rows>: the prompt leaves them out.")
REPLY_DROPPED = Remark(note="The chat template leaves out the text of an assistant's message in <rows>.")


class ChatTemplate:
    """Applies a tokenizer's chat template as the `data` settings say, and knows which names the template uses."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        has_template = bool(tokenizer.chat_template)
        if config.chat is True and not has_template:
            raise UserError("data.chat=true, but the model's tokenizer has no chat template. Use data.chat=auto.")
        self.is_applied = has_template and config.chat is not False
        self.options = config.chat_template_kwargs
        self._variables: set[str] = set()  # the names in the template's code
        self._strings: set[str] = set()  # the quoted texts in it, among them the roles that it tells apart
        self._tokenizer = tokenizer
        self._system_prompt = config.system_prompt
        self._needs_parts = False
        if self.is_applied:
            for source in self._sources():
                self._collect_names(source)
            # LLaVA's template shows no text that is not in a list of parts.
            self._needs_parts = _marker(0) not in self.try_render([{"role": "user", "content": _marker(0)}])
            self._needs_parts &= _marker(0) in self.try_render([{"role": "user", "content": _marker(0)}])

    def render(self, messages: Messages, tools: Tools | None = None, **overrides: Any) -> str:
        """Write a conversation as the model sees it. Raises `BadRow` if the template rejects it."""
        if not self.is_applied:
            if pictures_in(messages):
                raise BadRow("images need the model's chat template, which marks their places.")
            return "\n\n".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"  # the model continues that message, as in TRL
        options: dict[str, Any] = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        if tools:
            options["tools"] = tools
        options |= self.options | overrides
        messages = [_in_parts(each) if self._needs_parts or "images" in each else each for each in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the model's chat template rejects the prompt: {error!s:.500}") from None

    def try_render(self, messages: Messages, tools: Tools | None = None, **overrides: Any) -> str:
        """Render a made-up conversation, which the template is free to reject. That gives no text."""
        try:
            return self.render(messages, tools, **overrides)
        except BadRow:
            return ""

    def role_for(self, spelling: str) -> str:
        """Give the role that this template understands for a role as the data spells it."""
        name = spelling.strip().lower()
        if name in SPECIAL_ROLES:
            if SPECIAL_ROLES[name] in self._strings and name not in self._strings:
                return SPECIAL_ROLES[name]
            return name
        standard = ROLE_SYNONYMS.get(name, name)
        if standard not in STANDARD_ROLES:
            return spelling
        if spelling in self._strings and standard not in self._strings:  # a template written for this spelling
            return spelling
        return standard

    def warnings(self) -> Iterator[str]:
        """Yield what is amiss with the template and its options, whatever the rows hold."""
        for name, value in self.options.items():
            if name == "tools" and not value:  # this turns the rows' tools off
                continue
            if not self.is_applied:
                yield f"data.chat_template_kwargs.{name} has no effect, because no chat template is applied."
            elif name not in self._variables and name not in TOKENIZER_OPTIONS:
                nearest = suggestion(name, sorted(self._variables))
                yield f"data.chat_template_kwargs.{name} has no effect: the chat template never reads it.{nearest}"
        if self.is_applied and self._lacks_generation_prompt():
            yield (
                "The chat template has no generation prompt, so nothing tells the model that the assistant speaks "
                "next. Use a template that reads add_generation_prompt, or set data.chat=false."
            )

    def check(self, messages: Messages, tools: Tools | None) -> list[Remark]:
        """Check what the model sees of conversations shaped like this one. Raises `BadRow` if a message is lost."""
        self.render(messages, tools)  # a template may reject real words that it accepts as markers
        marked = []
        for number, each in enumerate(messages):
            marked.append(
                each | {"content": MARK * len(each.get("images", ())) + (each["content"] and _marker(number))}
            )
        text = self.render(marked, tools)

        remarks = []
        for number, message in enumerate(messages):
            if message["content"] and _marker(number) not in text.lower():
                if message["role"] != "assistant":
                    raise self._dropped(message)
                remarks.append(REPLY_DROPPED)  # some templates do so by design, as beside a tool call
            if message.get("tool_calls"):
                without_calls = [dict(each) for each in marked]
                del without_calls[number]["tool_calls"]
                if self.try_render(without_calls, tools) == text:
                    remarks.append(CALLS_DROPPED)
        if tools:
            if text != self.try_render(marked):
                remarks.append(TOOLS_SHOWN)
            if TOOLS_SHOWN not in remarks or not all((function_name(tool) or "") in text for tool in tools):
                remarks.append(TOOLS_DROPPED)
        return remarks

    def _lacks_generation_prompt(self) -> bool:
        if "add_generation_prompt" in self.options:  # the user has decided
            return False
        question = [{"role": "user", "content": _marker(0)}]
        prompt = self.try_render(question)
        if _marker(0) not in prompt or prompt != self.try_render(question, add_generation_prompt=False):
            return False
        # A template needs none if a user's turn ends with all that precedes a reply, as Mistral's `[/INST]` does.
        reply = {"role": "assistant", "content": _marker(1)}
        dialogue = self.try_render([*question, reply], continue_final_message=False)
        before_reply = dialogue.partition(_marker(0))[2].partition(_marker(1))[0].strip()
        prompt_ending = prompt.partition(_marker(0))[2].strip()
        return not before_reply or not prompt_ending.startswith(before_reply)

    def _dropped(self, message: dict[str, Any]) -> BadRow:
        role, text = message["role"], message["content"]
        if role == "system" and text == self._system_prompt:
            return BadRow(
                "the model's chat template leaves out data.system_prompt. "
                "Unset it, and put its text in the prompt, as data.prompt_template can."
            )
        if role in STANDARD_ROLES:
            advice = "Move its text into a message that the template shows, or set data.chat=false."
        else:
            advice = f"The usual roles are {', '.join(STANDARD_ROLES)}."
        return BadRow(f"the model's chat template leaves out the '{role}' message {text!r:.60}. {advice}")

    def _sources(self) -> list[str]:
        """List the templates that may be applied. A tokenizer can have several, such as one for prompts with tools."""
        templates = self._tokenizer.chat_template
        if not isinstance(templates, dict):
            templates = {"default": templates}
        chosen = self.options.get("chat_template")
        if isinstance(chosen, str):
            return [templates.get(chosen, chosen)]
        return list(templates.values())

    def _collect_names(self, source: str) -> None:
        previous = ""
        try:
            # Only lexed, because parsing needs the extensions that transformers keeps private.
            for _, kind, text in Environment().lex(source):
                if kind == "name" and previous != ".":
                    self._variables.add(text)
                elif kind == "string":
                    self._strings.add(text[1:-1])
                previous = text
        except TemplateError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from None


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in as_parts(message)
    ]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def _marker(number: int) -> str:
    return f"qzq{number}qzq"
