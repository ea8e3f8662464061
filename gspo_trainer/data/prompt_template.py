"""Builds a prompt from a row's cells, as `data.prompt_template` says."""

import datetime
import numbers
import string
from typing import Any

from gspo_trainer.data.columns import BadRow, OnRemark, Remark, Row, required_cell
from gspo_trainer.data.messages import holds_messages
from gspo_trainer.errors import UserError

FORMATTER = string.Formatter()
# Python writes these as a person would. Bytes, images and the like come out as a description of the object.
WRITABLE = (numbers.Number, list, tuple, dict, datetime.date, datetime.time, datetime.timedelta)


class PromptTemplate:
    """Fills a format string from rows, and refuses cells that would not read as a prompt."""

    def __init__(self, template: str) -> None:
        self._template = template
        fields = _fields(template)
        self._fields = list(dict.fromkeys(field for field, _ in fields))  # such as `question` and `info[unit]`
        self._converted = {field for field, conversion in fields if conversion}  # `{chat!r}` asks for the repr
        self.columns = list(dict.fromkeys(field.partition("[")[0] for field in self._fields))

    def fill(self, row: Row, remark: OnRemark) -> str:
        """Write the row's prompt. A cell may be empty, as an optional one is, but not all of them."""
        cells = {}
        for name in self.columns:
            cells[name] = required_cell(row, name, "data.prompt_template")
        try:
            prompt = self._template.format_map(cells)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise BadRow(f"data.prompt_template does not fit the row ({error!r}).") from None

        has_text = False
        for field in self._fields:
            value = cells[field] if field in cells else FORMATTER.get_field(field, (), cells)[0]
            if self._has_text(field, value, remark):
                has_text = True
            else:
                remark(Remark(note=f"'{field}', which data.prompt_template uses, is empty in <rows>."))
        if not has_text:
            raise BadRow(f"the prompt is empty: data.prompt_template finds no text in {', '.join(self._fields)}.")
        return prompt

    def _has_text(self, field: str, value: Any, remark: OnRemark) -> bool:
        """Tell whether a value adds anything to the prompt. Raises `BadRow` if it adds what nobody would write."""
        if field in self._converted:
            return True
        if holds_messages(value):
            raise BadRow(
                f"'{field}' holds chat messages. In data.prompt_template, write {_text_field(field, value)} "
                f"for the first one's text, or {{{field}!s}} to show them as they are stored."
            )
        if isinstance(value, str):
            if value in ("nan", "NaN"):
                remark(Remark(note=f"'{field}' is the text '{value}' in <rows>, which may stand for an empty cell."))
            return bool(value.strip())
        if value is None or value != value:
            raise BadRow(f"'{field}' is empty: data.prompt_template would write it as '{value}'.")
        if not isinstance(value, WRITABLE):
            raise BadRow(f"'{field}' holds {type(value).__name__}, which data.prompt_template cannot write as text.")
        return value not in ([], {})


def _text_field(field: str, messages: Any) -> str:
    """Write the template field that reads the text of the first of these messages."""
    first = messages
    if not isinstance(messages, dict):
        first = messages[0]
        field += "[0]"
    for key in ("content", "value", "text"):
        if isinstance(first, dict) and key in first:
            return f"{{{field}[{key}]}}"
    return f"{{{field}[content]}}, once they are saved as a list,"


def _fields(template: str) -> list[tuple[str, str | None]]:
    """List the template's fields, each with its conversion, such as the `r` of `{name!r}`."""
    advice = "Write a column as {name}, and double any other brace, as in \\boxed{{}}."
    try:
        parts = list(FORMATTER.parse(template))
    except ValueError as error:
        raise UserError(f"data.prompt_template: {error}. {advice}") from None
    fields = [(field, conversion) for _, field, _, conversion in parts if field is not None]
    if not fields:
        raise UserError(f"data.prompt_template has no column in it. {advice}")
    if not all(field for field, _ in fields):
        raise UserError(f"data.prompt_template has empty braces. {advice}")
    return fields
