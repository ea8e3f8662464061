"""Finds a row's columns by name, and says what is wrong when one is missing."""

import json
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from gspo_trainer.errors import suggestion

Row = dict[str, Any]


class BadRow(Exception):
    """A row cannot be used. Whoever catches this knows which row it is, and adds that to the message."""


class MissingColumn(BadRow):
    """A row lacks a column that its prompt is made from."""


class Unscorable(BadRow):
    """No reward can score a response to this row, so it is dropped and counted."""


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Find the column of that name, or else the only one that differs from it just in letter case or spacing."""
    if name in columns:
        return name
    return _similar_column(name, tuple(columns))


def missing_column(name: str, columns: Collection[str]) -> str:
    """Write the part of an error message that names a missing column and lists those that exist."""
    return f"no column '{name}'.{suggestion(name, columns)} The columns are: {', '.join(columns)}."


def required_cell(row: Row, name: str, setting: str) -> Any:
    """Read a cell that must hold a value. `setting` is the config key that asked for it."""
    column = find_column(name, row)
    if column is None:
        raise MissingColumn(f"{missing_column(name, row)} Check {setting}.")
    if row[column] is None:
        raise BadRow(f"the column '{column}' is empty.")
    return row[column]


def verl_ground_truth(row: Row, default: Any) -> Any:
    """Read the gold answer from where verl's datasets keep it, or return `default` if it is not there."""
    settings = row.get("reward_model")
    if isinstance(settings, dict):
        return settings.get("ground_truth", default)
    return default


@lru_cache(maxsize=256)  # every row asks the same question
def _similar_column(name: str, columns: tuple[str, ...]) -> str | None:
    similar = [column for column in columns if _normalized(column) == _normalized(name)]
    if len(similar) == 1:
        return similar[0]
    return None


def _normalized(name: str) -> str:
    return "_".join(name.casefold().split())


# MERGED: What start-up has to say about rows that can be used, but perhaps not as the user meant.
class Remark(NamedTuple):
    """Says one thing that may hold for many rows. In both texts, `<rows>` stands for the rows that it holds for."""

    note: str = ""  # for start-up to show
    correction: str = (
        ""  # how an earlier release prompted the model differently, for someone who resumes one of its runs
    )


# Hears a remark about the row that is being read.
OnRemark = Callable[[Remark], None]


def ignore(remark: Remark) -> None:
    """Discard a remark, for a row that start-up has already reported on."""


def count_rows(count: int) -> str:
    """Write a number of rows, as in "1 row" or "1,200 rows"."""
    if count == 1:
        return "1 row"
    return f"{count:,} rows"


# MERGED: Reads the tool definitions in a row's `tools` column.
Tools = list[dict[str, Any]]

# Beside a name, any of these tells a definition from some other record.
DEFINING_KEYS = ("description", "parameters", "input_schema", "inputSchema")


def read_tools(cell: Any) -> Tools | None:
    """Read a list of tool definitions, or its JSON text. An empty cell has none, and any other value gives None."""
    if isinstance(cell, str):
        return _parse_tools(cell)
    if cell is None or cell != cell:  # pandas leaves NaN in an empty cell
        return []
    if _are_tools(cell):
        return _without_nulls(cell)
    return None


def function_name(tool: Any) -> str | None:
    """Find the name in a tool's definition or in a call to it, with or without OpenAI's `function` around it."""
    if not isinstance(tool, dict):
        return None
    function = tool.get("function") or tool
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function["name"]
    return None


@lru_cache(maxsize=64)  # most rows offer the same tools
def _parse_tools(text: str) -> Tools | None:
    if text.strip() in ("", "null"):
        return []
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if _are_tools(parsed):
        return parsed
    return None


def _are_tools(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_tool, value))


def _is_tool(item: Any) -> bool:
    if function_name(item) is None:
        return False
    return bool(item.get("function")) or any(item.get(key) is not None for key in DEFINING_KEYS)


def _without_nulls(value: Any) -> Any:
    """Remove the keys that Arrow adds because another tool has them, which would show as parameters of this one."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
