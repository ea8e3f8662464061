"""Turns a row of the data into a prompt: its content, its gold answer, and the tokens that the model gets."""

import string
from typing import Any

from jinja2 import TemplateError

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import BadRow, Row, find_column, missing_column, required_cell, verl_ground_truth
from gspo_trainer.types import Messages, Prompt

# How a list of messages begins once pandas or a spreadsheet has made text of it.
MESSAGES_AS_TEXT = ('[{"role"', "[{'role'", '[{"content"', "[{'content'")
ABSENT = object()  # None will not do, because a cell can hold it


class RowReader:
    """Reads rows as the `data` settings say, and prepares their prompts for one tokenizer."""

    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        has_template = bool(tokenizer.chat_template)
        if config.chat is True and not has_template:
            raise UserError("data.chat=true, but the model's tokenizer has no chat template. Use data.chat=auto.")
        self._use_chat_template = has_template and config.chat is not False
        self._template_fields = _template_fields(config.prompt_template or "")
        self._start_ids = _start_ids(tokenizer)

    def content(self, row: Row) -> str | Messages:
        """Read the row's prompt, as text or as chat messages."""
        content: Any
        if self.config.prompt_template:
            content = self._fill_template(self.config.prompt_template, row)
        else:
            content = required_cell(row, self.config.prompt_column, "data.prompt_column")
        if isinstance(content, str):
            if not content.strip():
                raise BadRow("the prompt is empty.")
            if content.startswith(MESSAGES_AS_TEXT):
                raise BadRow("the prompt is chat messages written as text. Save them as a list, in JSONL or parquet.")
            return content
        if not _are_messages(content):
            raise BadRow(f"a prompt must be text, or messages with a 'role' and a text 'content', not {content!r:.80}.")
        # Arrow fills in the keys that only other rows' messages have, with None.
        messages = []
        for message in content:
            messages.append({key: value for key, value in message.items() if value is not None})
        return messages

    def with_answer(self, row: Row) -> Row:
        """Return the row with its gold answer under `answer`, wherever the data's layout keeps it."""
        name = self.config.answer_column
        column = find_column(name, row)
        if column:
            return row | {"answer": row[column]}
        if name != "answer":
            raise BadRow(f"{missing_column(name, row)} Set data.answer_column.")

        # The user named no column, so try the other common layouts.
        gold = verl_ground_truth(row, ABSENT)
        if gold is not ABSENT:
            return row | {"answer": gold}
        column = find_column("solution", row) or find_column("ground_truth", row)
        if column:
            return row | {"answer": row[column]}
        return row

    def render(self, content: str | Messages) -> str:
        """Write a prompt as the model sees it, with the system prompt and the chat template applied."""
        messages = self._messages(content)
        if not self._use_chat_template:
            return "\n\n".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"  # the model continues that message, as in TRL
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        options |= self.config.chat_template_kwargs
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the model's chat template rejects the prompt: {error}") from None

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Tokenize rendered prompts. If the tokenizer uses a BOS token, it is added wherever the text lacks it."""
        # `add_special_tokens` could also append an EOS, which would end the prompt.
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        prompts = []
        for ids in encoded["input_ids"]:
            if ids[:1] != self._start_ids:
                ids = self._start_ids + ids
            prompts.append(ids)
        return prompts

    def prompt(self, row: Row) -> Prompt:
        """Make a row ready for the model and the rewards."""
        content = self.content(row)
        text = self.render(content)
        messages = None
        if isinstance(content, list) or self.config.chat is True:
            messages = self._messages(content)
        ids = self.tokenize([text])[0]
        return Prompt(ids, content, text, messages, self.with_answer(row))

    def _fill_template(self, template: str, row: Row) -> str:
        values = {name: required_cell(row, name, "data.prompt_template") for name in self._template_fields}
        for name, value in values.items():
            if _are_messages(value) and f"{{{name}}}" in template:
                raise BadRow(f"'{name}' holds chat messages. In data.prompt_template, write {{{name}[0][content]}}.")
        try:
            return template.format_map(values)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise BadRow(f"data.prompt_template does not fit the row ({error!r}).") from None

    def _messages(self, content: str | Messages) -> Messages:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages


def _start_ids(tokenizer: Any) -> list[int]:
    """Return the BOS token in a list if the tokenizer puts one before every text, and an empty list otherwise."""
    bos = tokenizer.bos_token_id
    if bos is not None and tokenizer("a")["input_ids"][:1] == [bos]:
        return [bos]
    return []


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)


def _template_fields(template: str) -> set[str]:
    """Find the columns that `data.prompt_template` names."""
    advice = "Write a column as {name}, and double any other brace, as in \\boxed{{}}."
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UserError(f"data.prompt_template: {error}. {advice}") from None
    if "" in fields:
        raise UserError(f"data.prompt_template has empty braces. {advice}")
    if template and not fields:
        raise UserError(f"data.prompt_template has no column in it. {advice}")
    return {field.partition("[")[0] for field in fields}
