"""Finds the prompts that are over a token limit, and tokenizes only those that could be."""

from array import array

from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.types import Messages

PROBE = "qzq"  # a message's content that no chat template contains by itself
# A message's first and last characters may split the template's tokens, or get a space marker of their own.
SLACK_TOKENS_PER_MESSAGE = 8
BATCH_CHARACTERS = 1 << 18


class LengthCheck:
    """Sorts out the prompts that are too long, without tokenizing every one.

    A token is at least one byte, so a prompt surely fits if its bytes and the chat template's tokens do. Any other
    prompt is doubtful, and those are tokenized in batches.
    """

    def __init__(self, reader: RowReader, token_limit: int | None) -> None:
        self._reader = reader
        self._limit = token_limit
        self._safe_bytes: dict[tuple[str, ...], float] = {}  # by the roles of the messages
        self._doubtful: dict[int, str] = {}  # rendered prompts, by index
        self._doubtful_characters = 0
        self._too_long = array("q")

    def add(self, index: int, content: str | Messages, size: int) -> None:
        """Check one prompt, whose text is `size` bytes long. Raises `BadRow` if the chat template rejects it."""
        if isinstance(content, str):
            roles: tuple[str, ...] = ("user",)
            only_role_and_content = True
        else:
            roles = tuple([message["role"] for message in content])
            only_role_and_content = max(map(len, content)) == 2

        if only_role_and_content:  # a template may print any other key, and `size` does not count those
            if roles not in self._safe_bytes:
                self._safe_bytes[roles] = self._bytes_that_fit(roles)
            if size <= self._safe_bytes[roles]:
                return

        text = self._reader.render(content)
        self._doubtful[index] = text
        self._doubtful_characters += len(text)
        if self._doubtful_characters > BATCH_CHARACTERS:
            self._measure_doubtful()

    def too_long(self) -> "array[int]":
        """Return the indices of the prompts added so far that are over the limit."""
        self._measure_doubtful()
        return self._too_long

    def _bytes_that_fit(self, roles: tuple[str, ...]) -> float:
        """Work out how many bytes of content surely fit in a conversation with these roles."""
        # Rendered even without a limit, to find a conversation that the template rejects.
        text = self._reader.render([{"role": role, "content": PROBE} for role in roles])
        if self._limit is None:
            return float("inf")
        template_tokens = len(self._reader.tokenize([text])[0])
        room = self._limit - template_tokens - SLACK_TOKENS_PER_MESSAGE * len(roles)
        repeats = max(text.count(PROBE) - len(roles), 0)  # a template may print a message twice
        return room / (1 + repeats)

    def _measure_doubtful(self) -> None:
        if self._doubtful and self._limit is not None:
            encoded = self._reader.tokenize(list(self._doubtful.values()))
            for index, ids in zip(self._doubtful, encoded, strict=True):
                if len(ids) > self._limit:
                    self._too_long.append(index)
        self._doubtful = {}
        self._doubtful_characters = 0
