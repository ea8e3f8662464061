"""The limit on the size of a row, and so of each cell in it."""

from gspo_trainer.errors import UserError

# In characters, or in bytes for Arrow data. It is this high because code datasets keep whole test suites in one cell.
MAX_ROW_SIZE = 250_000_000


def row_too_large(place: str) -> UserError:
    """Make the error for a row that is over the limit."""
    return UserError(
        f"{place}: the row is over the limit of {MAX_ROW_SIZE:,} characters. "
        "Keep such data in a file of its own, and put that file's path in the cell."
    )
