"""Turns a row of the data into a prompt: its content, its gold answer, and the tokens that the model gets."""

import datetime
import json
import numbers
import string
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.chat_template import ChatTemplate
from gspo_trainer.data.columns import (
    BadRow,
    OnRemark,
    Remark,
    Row,
    Tools,
    find_column,
    ignore,
    missing_column,
    required_cell,
    verl_ground_truth,
)
from gspo_trainer.data.images import listed_images, read_picture, with_pictures
from gspo_trainer.data.messages import (
    MESSAGES_AS_TEXT,
    as_messages,
    gives_the_answer_away,
    holds_messages,
    read_messages,
    read_tools,
)
from gspo_trainer.errors import UserError
from gspo_trainer.model.processor import ImageProcessor
from gspo_trainer.pictures import IMAGE_COLUMNS, MARK, Picture, pictures_in
from gspo_trainer.types import Messages, ModelInput, Prompt, prompt_text

# About half a million tokens. A tokenizer needs a few hundred times a text's size in memory.
MAX_PROMPT_BYTES = 2_000_000
SYSTEM_COLUMNS, OPTIONS_COLUMN = ("system", "system_prompt"), "chat_template_kwargs"
ABSENT = object()  # None will not do, because a cell can hold it
FORMATTER = string.Formatter()
# Python writes these as a person would. Bytes, images and the like come out as a description of the object.
WRITABLE = (numbers.Number, list, tuple, dict, datetime.date, datetime.time, datetime.timedelta)

RESPELLED = Remark(correction="roles are respelled in <rows>")
NOT_TOOLS = Remark(note="The 'tools' column is not a list of tool definitions in <rows>, so only rewards get it.")
TURN_REMOVED = Remark(correction="the last assistant message is out of the prompt in <rows>")
TURN_UNUSED = Remark(note="The answer comes from its column, and not from the last assistant message, in <rows>.")
ANSWER_REMOVED = Remark(
    note="The last assistant message gives the answer away in <rows>, so it is taken out of the prompt.",
    correction=TURN_REMOVED.correction,
)
SYSTEM_USED = Remark(correction="the system column is in the prompt in <rows>")
OPTIONS_USED = Remark(correction="the chat_template_kwargs column reaches the chat template in <rows>")
NO_TURN = Remark(note="data.last_turn=answer finds no last assistant message in <rows>.")
NO_PROMPT = Remark(note="There is no prompt column in <rows>, so the environment or the agent writes the whole prompt.")
TOOLS_REPLACED = Remark(note="The model is shown the tools that it can call, and not the 'tools' column of <rows>.")


@dataclass(frozen=True)
class RowUse:
    """What tools, an environment or an agent change about how rows are read."""

    tools: Callable[[Row], Tools] | None = None  # those that the model can call in an episode of the row
    prompt_is_optional: bool = False
    # With an environment or an agent, which of these columns it reads. Rows with one prompt may then be different.
    reads: Callable[[Collection[str]], Collection[str]] | None = None
    has_turns: bool = False
    runs_own_tools: bool = False  # `tools` has those of the row's own column too


PROMPT_ALONE = RowUse()


class RowReader:
    """Reads rows as the `data` settings say, and prepares their prompts for one tokenizer."""

    def __init__(
        self, config: DataConfig, tokenizer: Any, use: RowUse = PROMPT_ALONE, images: ImageProcessor | None = None
    ) -> None:
        self.config = config
        self.images = images  # None: the model takes none
        self.use = use
        self.tokenizer = tokenizer
        self.template = ChatTemplate(config, tokenizer)
        self._prompt_template = (
            _PromptTemplate(config.prompt_template, bool(images)) if config.prompt_template else None
        )
        self._turn_is_answer = config.last_turn == "answer"
        self._answer_is_in_place = config.answer_column == "answer" and not self._turn_is_answer
        bos = tokenizer.bos_token_id
        self._start_ids = [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []

    def prompt(self, row: Row, folder: Path = Path()) -> Prompt:
        """Make a row ready for the model and the rewards. Raises `BadRow` if it cannot be used."""
        content = self.content(row)
        if self.images:
            content, row = self.with_images(content, row, folder)
        messages = self.messages(self.with_own_system(content, row))
        text = self.template.render(messages, self.tools(row), **self.own_options(row))
        if len(text.encode(errors="replace")) > MAX_PROMPT_BYTES:
            raise BadRow(f"the prompt is over the limit of {MAX_PROMPT_BYTES:,} bytes.")
        pictures = pictures_in(messages)
        ids = self.placed(self.tokenize([self.expanded(text, pictures)])[0], pictures)
        is_chat = isinstance(content, list) or self.config.chat is True
        return Prompt(ModelInput(ids), content, text, messages if is_chat else None, self.with_answer(row))

    def content(self, row: Row, remark: OnRemark = ignore) -> str | Messages:
        """Read the row's prompt, as text or as chat messages."""
        cell: Any
        if self._prompt_template:
            cell = self._prompt_template.fill(row, remark)
        else:
            cell = row.get(self.config.prompt_column)
            if cell is None:
                cell = self._other_prompt_cell(row, remark)

        if isinstance(cell, str):
            if not cell or cell.isspace():
                if self.use.prompt_is_optional:
                    return ""
                raise BadRow("the prompt is empty.")
            if cell[0] == "[" and MESSAGES_AS_TEXT.match(cell):
                raise BadRow("the prompt is chat messages written as text. Save them as a list, in JSONL or parquet.")
            if self._turn_is_answer:
                remark(NO_TURN)
            return cell
        messages = read_messages(cell, self.respell, remark)
        if self._turn_is_answer:
            return self._without_last_turn(messages, row, remark)
        last = messages[-1]
        if self.config.last_turn == "auto" and last["role"] == "assistant" and len(messages) > 1:
            answered = self._with_answer_column(row)
            if _has_answer(answered) and gives_the_answer_away(last["content"], answered["answer"]):
                remark(ANSWER_REMOVED)
                return messages[:-1]
        return messages

    def image_columns(self, columns: Collection[str]) -> list[str]:
        """Find those of a row's columns that hold its images."""
        others = [column for column in columns if column not in self.prompt_columns(columns)]
        return [column for name in IMAGE_COLUMNS if (column := find_column(name, others))]

    def with_images(self, content: str | Messages, row: Row, folder: Path) -> tuple[str | Messages, Row]:
        """Read the row's images, whose paths start at `folder`. A `Picture` replaces each cell that is no path."""
        cells = {name: own for name in self.image_columns(row) if (own := listed_images(row[name]))}
        if not (cells or pictures_in(content)):
            if self._prompt_template and not self._prompt_template.columns and isinstance(content, str):
                raise BadRow("data.prompt_template has no column in it, and the row has no image.")
            text = prompt_text(content)
            if self.images and (self.images.token_text in text or (MARK in text and self.image_columns(row))):
                raise BadRow("the prompt marks the place of an image, and the row has none.")
            return content, row
        if not self.images:
            raise BadRow("it has an image, and the model takes only text. Choose a model that sees.")
        if len(cells) > 1:
            raise BadRow(f"it has images in both {' and '.join(cells)}. Keep one of the columns.")
        pictures = []
        for name, own in cells.items():
            pictures = [read_picture(cell, folder) for cell in own]
            if not isinstance(own[0], str):
                row = row | {name: pictures if isinstance(row[name], list | tuple) else pictures[0]}
        return with_pictures(as_messages(content), pictures, folder), row

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """Give each picture of a rendered conversation all of its tokens."""
        try:
            return self.images.expanded(text, pictures) if self.images and pictures else text
        except ValueError as error:
            raise BadRow(f"the model cannot take the images: {error}.") from None

    def placed(self, ids: list[int], pictures: Sequence[Picture]) -> list[int]:
        """Tie the image tokens of such a text to their pictures."""
        try:
            return self.images.placed(ids, pictures) if self.images and pictures else ids
        except ValueError as error:
            raise BadRow(f"{error}.") from None

    def with_own_system(self, content: str | Messages, row: Row, remark: OnRemark = ignore) -> str | Messages:
        """Put the text of the row's system column first, unless the prompt has that already."""
        system = next(filter(None, (self._own_setting(name, row) for name in SYSTEM_COLUMNS)), None)
        if system is None:
            return content
        if not isinstance(system, str):
            raise BadRow(f"the system column must hold text, not {system!r:.60}.")
        messages = as_messages(content)
        if messages[0]["role"] == "system":
            if messages[0]["content"].strip() != system.strip():
                raise BadRow("the prompt has a system message, and the system column has another. Remove one.")
            return content
        remark(SYSTEM_USED)
        return [{"role": "system", "content": system}, *messages]

    def own_options(self, row: Row, remark: OnRemark = ignore) -> Row:
        """Read the row's own options for the chat template. Parquet fills in those that only other rows have."""
        cell = self._own_setting(OPTIONS_COLUMN, row)
        with suppress(ValueError):
            cell = json.loads(cell) if isinstance(cell, str) else cell
        if not isinstance(cell or {}, dict):
            raise BadRow(f"{OPTIONS_COLUMN} must hold a mapping, not {cell!r:.60}.")
        options = {name: value for name, value in (cell or {}).items() if value is not None}
        if options and (self.use.has_turns or "chat_template" in options):
            raise BadRow(
                f"a row's {OPTIONS_COLUMN} cannot serve episodes or name a template. Set data.{OPTIONS_COLUMN}."
            )
        if options:
            remark(OPTIONS_USED)
        return options

    def with_answer(self, row: Row) -> Row:
        """Return the row with its gold answer under `answer`, wherever the data's layout keeps it."""
        if self._answer_is_in_place and "answer" in row:  # the usual case, kept quick
            return row
        answered = self._with_answer_column(row)
        if self._turn_is_answer and not _has_answer(answered):
            turn = self._last_turn(row)
            if turn:
                return row | {"answer": turn["content"] or turn.get("tool_calls")}
        return answered

    def tools(self, row: Row, remark: OnRemark = ignore) -> Tools | None:
        """Read the tools that the row offers the model, unless the settings already say what it sees of tools."""
        column = find_column("tools", row)
        if self.use.tools and (callable_tools := self.use.tools(row)):
            if column and not self.use.runs_own_tools and read_tools(row[column]):
                remark(TOOLS_REPLACED)
            return callable_tools
        if column is None or "tools" in self.template.options or column in self.prompt_columns(row):
            return None
        tools = read_tools(row[column])
        if tools is None:
            remark(NOT_TOOLS)
        return tools or None  # given an empty list, Llama's template still explains how to call tools

    def prompt_columns(self, columns: Collection[str]) -> list[str | None]:
        """Find those of a row's columns that its prompt is made from."""
        if self._prompt_template:
            return [find_column(name, columns) for name in self._prompt_template.columns]
        return [find_column(self.config.prompt_column, columns)]

    def messages(self, content: str | Messages) -> Messages:
        """Make a conversation of a prompt, with `data.system_prompt` first unless it has its own."""
        messages = as_messages(content)
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Tokenize rendered prompts. If the tokenizer uses a BOS token, it is added wherever the text lacks it."""
        # `add_special_tokens` could also append an EOS, which would end the prompt.
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[:1] == self._start_ids else self._start_ids + ids for ids in encoded["input_ids"]]

    def _own_setting(self, name: str, row: Row) -> Any:
        column = find_column(name, row)
        return row[column] or None if column and column not in self.prompt_columns(row) else None

    def _other_prompt_cell(self, row: Row, remark: OnRemark) -> Any:
        """Read the prompt from a column that is spelled a little differently, or do without one where that works."""
        if not self.use.prompt_is_optional:
            return required_cell(row, self.config.prompt_column, "data.prompt_column")
        column = find_column(self.config.prompt_column, row)
        if column is None:
            remark(NO_PROMPT)
            return ""
        return row[column] or ""

    def respell(self, spelling: str, remark: OnRemark) -> str:
        """Give the role to use for an unusual one."""
        role = self.template.role_for(spelling)
        # Raw text shows no roles, but a row's own system message still displaces `data.system_prompt`.
        is_visible = self.template.is_applied or (role == "system" and self.config.system_prompt)
        if role != spelling and is_visible:
            remark(RESPELLED)
        return role

    def _with_answer_column(self, row: Row) -> Row:
        name = self.config.answer_column
        column, fallback = _answer_columns(name, tuple(row))
        if column:
            return row | {"answer": row[column]}
        if name != "answer":
            raise BadRow(f"{missing_column(name, row)} Set data.answer_column.")

        # The user named no column, so try the other common layouts.
        gold = verl_ground_truth(row, ABSENT)
        if gold is not ABSENT:
            return row | {"answer": gold}
        if fallback:
            return row | {"answer": row[fallback]}
        return row

    def _last_turn(self, row: Row) -> dict[str, Any] | None:
        """Find the assistant's message that the row's prompt cell ends with."""
        column = find_column(self.config.prompt_column, row)
        if self._prompt_template or column is None or not isinstance(row[column], list | tuple):
            return None
        last = read_messages(row[column], self.respell, ignore)[-1]
        return last if last["role"] == "assistant" else None

    def _without_last_turn(self, messages: Messages, row: Row, remark: OnRemark) -> Messages:
        if messages[-1]["role"] != "assistant":
            remark(NO_TURN)
            return messages
        if not any(message["content"].strip() for message in messages[:-1]):
            raise BadRow("the prompt is empty once data.last_turn=answer takes the assistant's message out.")
        remark(TURN_REMOVED)
        if _has_answer(self._with_answer_column(row)):
            remark(TURN_UNUSED)
        return messages[:-1]


class _PromptTemplate:
    """Fills `data.prompt_template` from rows, and refuses cells that would not read as a prompt."""

    def __init__(self, template: str, may_be_constant: bool) -> None:
        self._template = template
        fields = _template_fields(template, may_be_constant)
        self._fields = list(dict.fromkeys(field for field, _ in fields))  # such as `question` and `info[unit]`
        self._converted = {field for field, conversion in fields if conversion}  # `{chat!r}` asks for the repr
        self.columns = list(dict.fromkeys(field.partition("[")[0] for field in self._fields))

    def fill(self, row: Row, remark: OnRemark) -> str:
        """Write the row's prompt. A cell may be empty, as an optional one is, but not all of them."""
        cells = {name: required_cell(row, name, "data.prompt_template") for name in self.columns}
        try:
            prompt = self._template.format_map(cells)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise BadRow(f"data.prompt_template does not fit the row ({error!r}).") from None

        has_text = not self._fields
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


def _template_fields(template: str, may_be_constant: bool) -> list[tuple[str, str | None]]:
    """List the template's fields, each with its conversion, such as the `r` of `{name!r}`."""
    advice = "Write a column as {name}, and double any other brace, as in \\boxed{{}}."
    try:
        parts = list(FORMATTER.parse(template))
    except ValueError as error:
        raise UserError(f"data.prompt_template: {error}. {advice}") from None
    fields = [(field, conversion) for _, field, _, conversion in parts if field is not None]
    if not (fields or may_be_constant):  # as beside an image
        raise UserError(f"data.prompt_template has no column in it. {advice}")
    if not all(field for field, _ in fields):
        raise UserError(f"data.prompt_template has empty braces. {advice}")
    return fields


def _has_answer(row: Row) -> bool:
    answer = row.get("answer")
    if isinstance(answer, str):
        return bool(answer.strip())
    return answer is not None and answer == answer  # NaN is not equal to itself


@lru_cache(maxsize=256)  # every row asks the same question
def _answer_columns(name: str, columns: tuple[str, ...]) -> tuple[str | None, str | None]:
    """Find the answer's column, and the one that stands in for it in other common layouts."""
    fallback = find_column("solution", columns) or find_column("ground_truth", columns)
    return find_column(name, columns), fallback
