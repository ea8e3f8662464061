"""What start-up has to say about rows that can be used, but perhaps not as the user meant."""

from collections.abc import Callable
from typing import NamedTuple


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
