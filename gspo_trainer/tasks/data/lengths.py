"""Finds the prompts that are over a token limit, and tokenizes only those that could be."""

from array import array

from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.types import Messages

PROBE = "qzq"
# A message's first and last characters may split the template's tokens, or get a space marker of their own.
SLACK_TOKENS_A_MESSAGE = 8
BATCH_CHARACTERS = 1 << 18


class LengthCheck:
    """A token is at least one byte, so a prompt fits if its bytes and the template's tokens do."""

    def __init__(self, reader: RowReader, token_limit: int | None) -> None:
        self._reader = reader
        self._limit = token_limit
        self._safe_bytes: dict[tuple[str, ...], float] = {}  # by the roles of the messages
        self._doubtful: dict[int, str] = {}
        self._doubtful_characters = 0
        self._too_long = array("q")

    def add(self, index: int, content: str | Messages, size: int) -> None:
        """`size` is the prompt's text in bytes. Raises `BadRow` if the chat template rejects the prompt."""
        roles = ("user",) if isinstance(content, str) else tuple([message["role"] for message in content])
        if isinstance(content, str) or max(map(len, content)) == 2:  # a template may print any other key
            if roles not in self._safe_bytes:
                self._safe_bytes[roles] = self._bytes_that_fit(roles)
            if size <= self._safe_bytes[roles]:
                return
        self._doubtful[index] = text = self._reader.render(content)
        self._doubtful_characters += len(text)
        if self._doubtful_characters > BATCH_CHARACTERS:
            self._measure_doubtful()

    def too_long(self) -> "array[int]":
        self._measure_doubtful()
        return self._too_long

    def _bytes_that_fit(self, roles: tuple[str, ...]) -> float:
        text = self._reader.render([{"role": role, "content": PROBE} for role in roles])
        if self._limit is None:
            return float("inf")
        room = self._limit - len(self._reader.tokenize([text])[0]) - SLACK_TOKENS_A_MESSAGE * len(roles)
        repeats = max(text.count(PROBE) - len(roles), 0)  # a template may print a message twice
        return room / (1 + repeats)

    def _measure_doubtful(self) -> None:
        if self._doubtful and self._limit is not None:
            encoded = zip(self._doubtful, self._reader.tokenize(list(self._doubtful.values())), strict=True)
            self._too_long.extend(index for index, ids in encoded if len(ids) > self._limit)
        self._doubtful, self._doubtful_characters = {}, 0
