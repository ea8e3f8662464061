"""The data that needs no download."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

from gspo_trainer.config.schema import BLANK_PROMPTS
from gspo_trainer.tasks.data.sources.exercises import exercise_rows

ROWS = 2000
# Each with the sign of its `other`.
STORIES = {
    "A shop sells {count} bikes at {size} dollars each, and pays {other} in rent. How much is left?": -1,
    "A depot has {count} crates of {size} bolts, and ships {other} bolts. How many bolts remain?": -1,
    "A farm picks {count} baskets of {size} plums, and {other} plums go bad. How many are good?": -1,
    "A hall sells {count} tickets at {size} dollars each, and gets a gift of {other}. What is its income?": 1,
    "A library has {count} shelves of {size} books, and buys {other} more books. How many has it now?": 1,
}


def arithmetic_rows() -> Iterator[dict[str, Any]]:
    """Yield every sum and difference of a number below 60 and a number below 30."""
    for first in range(60):
        for second in range(30):
            yield {"prompt": f"What is {first} + {second}?", "answer": str(first + second)}
            yield {"prompt": f"What is {first} - {second}?", "answer": str(first - second)}


def word_problem_rows() -> Iterator[dict[str, Any]]:
    """Yield stories about a product and then a sum or a difference, too large for a small model to work out unaided."""
    draw = random.Random(0).random  # the one method whose numbers are the same in every version of Python
    for story, sign in islice(cycle(STORIES.items()), ROWS):
        count = 100 + int(draw() * 900)
        size = 100 + int(draw() * 900)
        other = 1000 + int(draw() * 9000)
        prompt = story.format(count=count, size=size, other=other)
        yield {"prompt": prompt, "answer": str(count * size + sign * other)}


def blank_rows() -> Iterator[dict[str, Any]]:
    """Yield numbered rows with no prompt, for an environment that makes up its own tasks."""
    for index in range(ROWS):
        yield {"prompt": "", "index": index}


BUILTIN_DATA: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    "builtin:arithmetic": arithmetic_rows,
    "builtin:exercises": exercise_rows,
    "builtin:word_problems": word_problem_rows,
    BLANK_PROMPTS: blank_rows,
}
