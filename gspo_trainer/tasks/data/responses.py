"""Reads responses that already exist, for `gspo-score`: a column of the data, or a run's logged samples."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import BadRow, Row, find_column, missing_column
from gspo_trainer.tasks.data.messages import holds_messages, read_messages
from gspo_trainer.tasks.data.remarks import ignore
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.data.sources.tables import Table
from gspo_trainer.types import ONLY_TASK

RowsByPrompt = dict[str, dict[int, Row]]  # and then by the row's index


@dataclass(frozen=True)
class GivenResponse:
    """A response with the row of data that it answers."""

    index: int  # of its line, from 0
    text: str
    row: Row
    logged: Row  # its line of a run's samples, or empty


def responses_in_column(table: Table, column: str, reader: RowReader) -> Iterator[GivenResponse]:
    """Each row's cell in the column."""
    for index, row in enumerate(table):
        with naming_the_row(table, index):
            yield GivenResponse(index, _response_text(reader.with_answer(row), column, reader), row, logged={})


def logged_responses(
    samples: Table, column: str, rows: RowsByPrompt, reader: RowReader, task: str
) -> Iterator[GivenResponse]:
    """Each logged sample of a task, joined with its row of the data, whose other columns a reward may need."""
    for index, logged in enumerate(samples):
        if (logged.get("task") or ONLY_TASK) != task:
            continue
        with naming_the_row(samples, index):
            matches = rows.get(_key(logged.get("prompt")))
            if not matches:
                raise BadRow("its prompt is not in the config's data, so its answer is unknown.")
            row = matches.get(logged.get("row", -1)) or next(iter(matches.values()))
            yield GivenResponse(index, _response_text(logged, column, reader), row, logged)


def rows_of_samples(samples: Table, data: list[Table], reader: RowReader) -> RowsByPrompt:
    """For each prompt in the samples, the rows of the data that have it."""
    rows: RowsByPrompt = {_key(logged.get("prompt")): {} for logged in samples}
    for table in data:
        for index, row in enumerate(table):
            with naming_the_row(table, index):
                matches = rows.get(_key(reader.content(row)))
            if matches is not None:
                matches.setdefault(index, row)
    return rows


def count_ambiguous(samples: Table, rows: RowsByPrompt) -> int:
    """The prompts that several different rows have, among the samples that do not say which row is theirs."""
    unsure = {
        _key(logged.get("prompt")) for logged in samples if logged.get("row") not in rows[_key(logged.get("prompt"))]
    }
    return sum(len(set(map(_key, rows[prompt].values()))) > 1 for prompt in unsure)


@contextmanager
def naming_the_row(table: Table, index: int) -> Iterator[None]:
    """Say where a bad row is."""
    try:
        yield
    except BadRow as error:
        raise UserError(f"{table.place(index)}: {error}") from None


def _key(prompt: Any) -> str:
    return json.dumps(prompt, sort_keys=True, default=str)


def _response_text(row: Row, name: str, reader: RowReader) -> str:
    column = find_column(name, row)
    if column is None:
        raise BadRow(f"{missing_column(name, row)} Set score.column to the one that holds the responses.")
    cell = row[column]
    if isinstance(cell, list) and holds_messages(cell):
        last = read_messages(cell, lambda role, _: reader.template.role_for(role), ignore)[-1]
        if last["role"] == "assistant":
            cell = last["content"]
    if cell is None:
        return ""
    if isinstance(cell, list | dict):
        raise BadRow(f"'{column}' must hold text, or messages that end with the assistant's, not {cell!r:.60}.")
    return str(cell)
