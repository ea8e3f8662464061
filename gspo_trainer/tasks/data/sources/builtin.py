"""The data that needs no download."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from gspo_trainer.config.schema import BLANK_PROMPTS

ROWS = 2000


def arithmetic_rows() -> Iterator[dict[str, Any]]:
    """Yield every sum and difference of a number below 60 and a number below 30."""
    for first in range(60):
        for second in range(30):
            yield {"prompt": f"What is {first} + {second}?", "answer": str(first + second)}
            yield {"prompt": f"What is {first} - {second}?", "answer": str(first - second)}


def product_rows() -> Iterator[dict[str, Any]]:
    """Yield products of a four-digit and a three-digit number, which a small model cannot work out unaided."""
    draw = random.Random(0).random  # the one method whose numbers are the same in every version of Python
    for _ in range(ROWS):
        first = 1000 + int(draw() * 9000)
        second = 100 + int(draw() * 900)
        yield {"prompt": f"What is {first} * {second}?", "answer": str(first * second)}


def blank_rows() -> Iterator[dict[str, Any]]:
    """Yield numbered rows with no prompt, for an environment that makes up its own tasks."""
    for index in range(ROWS):
        yield {"prompt": "", "index": index}


BUILTIN_DATA: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    "builtin:arithmetic": arithmetic_rows,
    "builtin:products": product_rows,
    BLANK_PROMPTS: blank_rows,
}
