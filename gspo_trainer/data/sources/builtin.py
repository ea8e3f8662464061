"""The data that needs no download: `data.path=builtin:NAME`."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

from gspo_trainer.config.schema import BLANK_PROMPTS

# Small programming exercises, each with three tests, are the data of the `code` recipe.
NAMES = ("solve", "compute", "process", "convert", "evaluate", "transform", "apply_rule", "get_result")
NUMBERS = [-7, 4, 30]
LISTS = [[3, 8, 1, 12, 6, 9, 2, 4, 11, 5], [10, 7, 7, 2, 20, 5, 3, 6, 4, 8, 9], [9, 2, 14, 3, 18, 18, 25]]
TEXTS = ["hello wide world", "gradient steps", "a quick brown fox"]
# The parameter, its test values, and for each task the words and the solution. Each takes a small number k.
EXERCISES: list[tuple[str, list[Any], dict[str, Callable[[Any, int], Any]]]] = [
    (
        "n",
        NUMBERS,
        {
            "n plus {k}": lambda n, k: n + k,
            "n minus {k}": lambda n, k: n - k,
            "n times {k}": lambda n, k: n * k,
            "the remainder of n divided by {k}": lambda n, k: n % k,
            "the square of n, plus {k}": lambda n, k: n * n + k,
            "the larger of n and {k}": max,
            "the distance between n and {k}": lambda n, k: abs(n - k),
        },
    ),
    (
        "numbers",
        LISTS,
        {
            "the first {k} numbers of the list": lambda numbers, k: numbers[:k],
            "the last {k} numbers of the list": lambda numbers, k: numbers[-k:],
            "the sum of the list, plus {k}": lambda numbers, k: sum(numbers) + k,
            "a list with each number multiplied by {k}": lambda numbers, k: [each * k for each in numbers],
            "a list of the numbers greater than {k}": lambda numbers, k: [each for each in numbers if each > k],
            "how many of the numbers are greater than {k}": lambda numbers, k: sum(each > k for each in numbers),
            "the largest number of the list, minus {k}": lambda numbers, k: max(numbers) - k,
        },
    ),
    (
        "text",
        TEXTS,
        {
            "the first {k} characters of the text": lambda text, k: text[:k],
            "the last {k} characters of the text": lambda text, k: text[-k:],
            "the text repeated {k} times": lambda text, k: text * k,
            "the length of the text, plus {k}": lambda text, k: len(text) + k,
            "the text without its first {k} characters": lambda text, k: text[k:],
            "the first {k} characters of the text in upper case": lambda text, k: text[:k].upper(),
        },
    ),
]

ROWS = 2000  # of word problems, and of blank prompts
# Each with the sign of its `other`.
STORIES = {
    "A shop sells {count} bikes at {size} dollars each, and pays {other} in rent. How much is left?": -1,
    "A depot has {count} crates of {size} bolts, and ships {other} bolts. How many bolts remain?": -1,
    "A farm picks {count} baskets of {size} plums, and {other} plums go bad. How many are good?": -1,
    "A hall sells {count} tickets at {size} dollars each, and gets a gift of {other}. What is its income?": 1,
    "A library has {count} shelves of {size} books, and buys {other} more books. How many has it now?": 1,
}


def exercise_rows() -> Iterator[dict[str, Any]]:
    """Yield each task for each k from 2 to 9, under each name."""
    for parameter, values, tasks in EXERCISES:
        for words, solution in tasks.items():
            for k in range(2, 10):
                for name in NAMES:
                    yield {
                        "prompt": f"Write a Python function `{name}({parameter})` that returns {words.format(k=k)}.",
                        "test_list": [f"assert {name}({value!r}) == {solution(value, k)!r}" for value in values],
                    }


def _arithmetic_rows() -> Iterator[dict[str, Any]]:
    """Yield every sum and difference of a number below 60 and a number below 30."""
    for first in range(60):
        for second in range(30):
            yield {"prompt": f"What is {first} + {second}?", "answer": str(first + second)}
            yield {"prompt": f"What is {first} - {second}?", "answer": str(first - second)}


def _word_problem_rows() -> Iterator[dict[str, Any]]:
    """Yield stories about a product and then a sum or a difference, too large for a small model to work out unaided."""
    draw = random.Random(0).random  # the one method whose numbers are the same in every version of Python
    for story, sign in islice(cycle(STORIES.items()), ROWS):
        count = 100 + int(draw() * 900)
        size = 100 + int(draw() * 900)
        other = 1000 + int(draw() * 9000)
        prompt = story.format(count=count, size=size, other=other)
        yield {"prompt": prompt, "answer": str(count * size + sign * other)}


def _blank_rows() -> Iterator[dict[str, Any]]:
    """Yield numbered rows with no prompt, for an environment that makes up its own tasks."""
    for index in range(ROWS):
        yield {"prompt": "", "index": index}


BUILTIN_DATA: dict[str, Callable[[], Iterator[dict[str, Any]]]] = {
    "builtin:arithmetic": _arithmetic_rows,
    "builtin:exercises": exercise_rows,
    "builtin:word_problems": _word_problem_rows,
    BLANK_PROMPTS: _blank_rows,
}
