"""The quickstart's task, which needs no download."""

from collections.abc import Iterator


def arithmetic_rows() -> Iterator[dict[str, str]]:
    """Yield every sum and difference of a number below 60 and a number below 30."""
    for first in range(60):
        for second in range(30):
            yield {"prompt": f"What is {first} + {second}?", "answer": str(first + second)}
            yield {"prompt": f"What is {first} - {second}?", "answer": str(first - second)}
