"""Writes messages as the text that the model sees, with its chat template or as raw text."""

from typing import Any

from jinja2 import Environment, TemplateError

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow, Tools
from gspo_trainer.data.messages import STANDARD_ROLES
from gspo_trainer.errors import UserError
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


class ChatTemplate:
    """Applies a tokenizer's chat template as the `data` settings say, and knows which names the template uses."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        has_template = bool(tokenizer.chat_template)
        if config.chat is True and not has_template:
            raise UserError("data.chat=true, but the model's tokenizer has no chat template. Use data.chat=auto.")
        self.is_applied = has_template and config.chat is not False
        self.options = config.chat_template_kwargs
        self.variables: set[str] = set()  # the names in the template's code
        self._strings: set[str] = set()  # the quoted texts in it, among them the roles that it tells apart
        self._tokenizer = tokenizer
        if self.is_applied:
            for source in self._sources():
                self._collect_names(source)

    def render(self, messages: Messages, tools: Tools | None = None, **overrides: Any) -> str:
        """Write a conversation as the model sees it. Raises `BadRow` if the template rejects it."""
        if not self.is_applied:
            return "\n\n".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"  # the model continues that message, as in TRL
        options: dict[str, Any] = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        if tools:
            options["tools"] = tools
        options |= self.options | overrides
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the model's chat template rejects the prompt: {error!s:.500}") from None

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
                    self.variables.add(text)
                elif kind == "string":
                    self._strings.add(text[1:-1])
                previous = text
        except TemplateError as error:
            raise UserError(f"The model's chat template is not valid Jinja: {error}") from None
