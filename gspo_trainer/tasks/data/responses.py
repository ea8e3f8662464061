"""Reads responses that already exist, for `gspo-score`: a column of the data, or a run's logged samples."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import BadRow, Row, find_column, missing_column
from gspo_trainer.tasks.data.messages import holds_messages, read_messages
from gspo_trainer.tasks.data.remarks import ignore
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.data.sources.tables import Table


@dataclass(frozen=True)
class GivenResponse:
    """A response with the row of data that it answers."""

    text: str
    row: Row
    logged: Row  # its line of a run's samples, or empty


def responses_in_column(table: Table, column: str, reader: RowReader) -> Iterator[GivenResponse]:
    """Each row's cell in the column."""
    for row in table:
        yield GivenResponse(_response_text(reader.with_answer(row), column, reader), row, logged={})


def logged_responses(
    samples: Table, column: str, rows: dict[str, list[Row]], reader: RowReader
) -> Iterator[GivenResponse]:
    """Each logged sample. A log holds no answers, so each is joined with the row of data that has its prompt."""
    for logged in samples:
        matches = rows.get(_key(logged.get("prompt")))
        if not matches:
            raise BadRow("its prompt is not in the config's data, so its answer is unknown.")
        yield GivenResponse(_response_text(logged, column, reader), matches[0], logged)


def rows_of_samples(samples: Table, data: list[Table], reader: RowReader) -> dict[str, list[Row]]:
    """For each prompt in the samples, the different rows of the data that have it."""
    rows: dict[str, list[Row]] = {_key(logged.get("prompt")): [] for logged in samples}
    for table in data:
        for index, row in enumerate(table):
            try:
                matches = rows.get(_key(reader.content(row)))
            except BadRow as error:
                raise UserError(f"{table.place(index)}: {error}") from None
            if matches is not None and row not in matches:
                matches.append(row)
    return rows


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
