"""A row's columns: finding one by name, and what start-up says of a row that is bad or doubtful."""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any, NamedTuple

from gspo_trainer.errors import suggestion

Row = dict[str, Any]
Tools = list[dict[str, Any]]  # their definitions, as a chat template takes them


class BadRow(Exception):
    """A row cannot be used. Whoever catches this knows which row it is, and adds that to the message."""


class MissingColumn(BadRow):
    """A row lacks a column that its prompt is made from."""


class Unscorable(BadRow):
    """No reward can score a response to this row, so it is dropped and counted."""


class Remark(NamedTuple):
    """Something about rows that can be used, but perhaps not as the user meant. `<rows>` stands for those rows."""

    note: str = ""  # for start-up to show
    correction: str = ""  # how an earlier release prompted the model differently, for whoever resumes one of its runs


OnRemark = Callable[[Remark], None]  # hears a remark about the row that is being read


def ignore(remark: Remark) -> None:
    """Discard a remark, for a row that start-up has already reported on."""


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Find the column of that name, or else the only one that differs from it just in letter case or spacing."""
    if name in columns:
        return name
    return _similar_column(name, tuple(columns))


def missing_column(name: str, columns: Collection[str]) -> str:
    """Write the part of an error message that names a missing column and lists those that exist."""
    own = [column for column in columns if not column.startswith("\0")]  # the warm start adds one of its own
    return f"no column '{name}'.{suggestion(name, own)} The columns are: {', '.join(own)}."


def required_cell(row: Row, name: str, setting: str) -> Any:
    """Read a cell that must hold a value. `setting` is the config key that asked for it."""
    column = find_column(name, row)
    if column is None:
        raise MissingColumn(f"{missing_column(name, row)} Check {setting}.")
    if row[column] is None:
        raise BadRow(f"the column '{column}' is empty.")
    return row[column]


def as_lists(value: Any) -> Any:
    """With a list for each tuple, which only rows from Python have. Our own readers of a cell know only lists."""
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list | tuple) else value


def verl_ground_truth(row: Row, default: Any) -> Any:
    """Read the gold answer from where verl's datasets keep it, or return `default` if it is not there."""
    settings = row.get("reward_model")
    return settings.get("ground_truth", default) if isinstance(settings, dict) else default


@lru_cache(maxsize=256)  # every row asks the same question
def _similar_column(name: str, columns: tuple[str, ...]) -> str | None:
    similar = [column for column in columns if _normalized(column) == _normalized(name)]
    return similar[0] if len(similar) == 1 else None


def _normalized(name: str) -> str:
    return "_".join(name.casefold().split())
