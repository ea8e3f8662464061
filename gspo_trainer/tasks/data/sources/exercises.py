"""Small programming exercises, each with three tests: the data of the `code` recipe."""

from collections.abc import Callable, Iterator
from typing import Any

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
