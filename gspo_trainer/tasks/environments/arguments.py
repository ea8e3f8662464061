"""Gives an environment's `reset`, or an agent, the columns that it asks for by name."""

from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

from gspo_trainer.tasks.data.columns import BadRow, Row, find_column, missing_column
from gspo_trainer.tasks.user_code import named_parameters, takes_any_keyword


class Arguments:
    """What a function asks for: any of `fields`, which the trainer supplies, and otherwise columns."""

    def __init__(self, function: Callable[..., Any], owner: str, fields: Collection[str] = ()) -> None:
        self.parameters = named_parameters(function)
        self._takes_any_keyword = takes_any_keyword(function)
        self._owner = owner
        self._fields = fields

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that the function needs."""
        for name, is_required in self.parameters.items():
            if is_required and name not in self._fields and find_column(name, row) is None:
                advice = f" It can also ask for {', '.join(self._fields)}." if self._fields else ""
                raise BadRow(f"{self._owner} asks for '{name}', but there is {missing_column(name, row)}{advice}")

    def of(self, row: Row, **fields: Any) -> dict[str, Any]:
        """The keyword arguments for a call. They are copies, because the episodes of a group share the row."""
        offered = dict(row)
        for name in self.parameters:
            if column := find_column(name, row):
                offered[name] = row[column]
        offered |= fields
        if not self._takes_any_keyword:
            offered = {name: value for name, value in offered.items() if name in self.parameters}
        return deepcopy(offered)
