"""What a row means: which columns hold its prompt and answer, and the tokens that the model gets."""

import string
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.types import Messages, Prompt

Row = dict[str, Any]
# How a list of messages begins once pandas or a spreadsheet has made text of it.
MESSAGES_AS_TEXT = ('[{"role"', "[{'role'", '[{"content"', "[{'content'")


class BadRow(Exception):
    """Whoever catches this knows which row it is, and adds that."""


class MissingColumn(BadRow):
    pass


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of that name, or else the only one that differs from it in letter case or spacing alone."""
    return name if name in columns else _column_alike(name, tuple(columns))


@lru_cache(maxsize=256)  # every row asks the same
def _column_alike(name: str, columns: tuple[str, ...]) -> str | None:
    alike = [column for column in columns if _folded(column) == _folded(name)]
    return alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return "_".join(name.casefold().split())


def missing_column(name: str, columns: Collection[str]) -> str:
    return f"no column '{name}'.{suggestion(name, columns)} The columns are: {', '.join(columns)}."


def verl_ground_truth(row: Row, default: Any) -> Any:
    settings = row.get("reward_model")
    return settings.get("ground_truth", default) if isinstance(settings, dict) else default


class RowReader:
    def __init__(self, config: DataConfig, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        has_template = bool(tokenizer.chat_template)
        if config.chat is True and not has_template:
            raise UserError("data.chat=true, but the model's tokenizer has no chat template. Use data.chat=auto.")
        self._chat = has_template and config.chat is not False
        self._template_fields = _template_fields(config.prompt_template or "")
        bos = tokenizer.bos_token_id
        self._start = [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []

    def content(self, row: Row) -> str | Messages:
        """The row's prompt, as text or as chat messages."""
        content: Any
        if self.config.prompt_template:
            content = self._filled(self.config.prompt_template, row)
        else:
            content = _cell(row, self.config.prompt_column, "data.prompt_column")
        if isinstance(content, str):
            if not content.strip():
                raise BadRow("the prompt is empty.")
            if content.startswith(MESSAGES_AS_TEXT):
                raise BadRow("the prompt is chat messages written as text. Save them as a list, in JSONL or parquet.")
            return content
        if not _are_messages(content):
            raise BadRow(f"a prompt must be text, or messages with a 'role' and a text 'content', not {content!r:.80}.")
        # Arrow fills in the keys that only other rows' messages have.
        return [{key: value for key, value in message.items() if value is not None} for message in content]

    def with_answer(self, row: Row) -> Row:
        """The row, with its gold answer under `answer` wherever the layout keeps it."""
        name = self.config.answer_column
        if column := find_column(name, row):
            return row | {"answer": row[column]}
        if name != "answer":
            raise BadRow(f"{missing_column(name, row)} Set data.answer_column.")
        if (gold := verl_ground_truth(row, ...)) is not ...:
            return row | {"answer": gold}
        if column := find_column("solution", row) or find_column("ground_truth", row):
            return row | {"answer": row[column]}
        return row

    def render(self, content: str | Messages) -> str:
        messages = self._messages(content)
        if not self._chat:
            return "\n\n".join(message["content"] for message in messages)
        begun = messages[-1]["role"] == "assistant"  # the model continues it, as in TRL
        options = {"add_generation_prompt": not begun, "continue_final_message": begun}
        options |= self.config.chat_template_kwargs
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the model's chat template rejects the prompt: {error}") from None

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """With one BOS where the tokenizer adds one, whether or not the text or chat template holds it already."""
        # `add_special_tokens` could also append an EOS, which would end the prompt.
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[:1] == self._start else self._start + ids for ids in encoded["input_ids"]]

    def prompt(self, row: Row) -> Prompt:
        content = self.content(row)
        text = self.render(content)
        conversational = isinstance(content, list) or self.config.chat is True
        messages = self._messages(content) if conversational else None
        return Prompt(self.tokenize([text])[0], content, text, messages, self.with_answer(row))

    def _filled(self, template: str, row: Row) -> str:
        values = {name: _cell(row, name, "data.prompt_template") for name in self._template_fields}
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


def _cell(row: Row, name: str, setting: str) -> Any:
    column = find_column(name, row)
    if column is None:
        raise MissingColumn(f"{missing_column(name, row)} Check {setting}.")
    if row[column] is None:
        raise BadRow(f"the column '{column}' is empty.")
    return row[column]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)


def _template_fields(template: str) -> set[str]:
    advice = "Write a column as {name}, and double any other brace, as in \\boxed{{}}."
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UserError(f"data.prompt_template: {error}. {advice}") from None
    if "" in fields or (template and not fields):
        raise UserError(f"data.prompt_template has {'empty braces' if fields else 'no column in it'}. {advice}")
    return {field.partition("[")[0] for field in fields}
