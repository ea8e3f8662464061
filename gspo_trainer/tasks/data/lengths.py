"""Finds the prompts that are over a token limit, and tokenizes only those that could be."""

from array import array

from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.data.rows import MAX_PROMPT_BYTES, RowReader
from gspo_trainer.tasks.data.tools import Tools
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
        self.too_large = array("q")  # the indices of the prompts over `MAX_PROMPT_BYTES`, which are never tokenized
        self._reader = reader
        self._limit = token_limit
        self._doubtful: dict[int, str] = {}  # rendered prompts, by index
        self._doubtful_characters = 0
        self._too_long = array("q")

    def bytes_that_fit(self, content: str | Messages, tools: Tools | None = None) -> float:
        """Work out how many bytes of text surely fit in a conversation of this shape, with these tools."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if max(map(len, messages)) > 2:  # a template may print any other key, whose size differs by row
            return -1
        # An empty message stays empty, because a template may put a default in its place.
        probes = [message | {"content": message["content"] and PROBE} for message in messages]
        text = self._reader.render(probes, tools)
        room = MAX_PROMPT_BYTES - len(text.encode())
        if self._limit is not None and room > 0:
            template_tokens = len(self._reader.tokenize([text])[0])
            room = min(room, self._limit - template_tokens - SLACK_TOKENS_PER_MESSAGE * len(messages))
        expected = sum(1 for probe in probes if probe["content"])
        repeats = max(text.count(PROBE) - expected, 0)  # a template may print a message twice
        return room / (1 + repeats)

    def add_doubtful(self, index: int, content: str | Messages, tools: Tools | None, options: Row | None) -> None:
        """Measure a prompt that has more bytes than surely fit. Raises `BadRow` if the chat template rejects it."""
        text = self._reader.render(content, tools, options)
        if len(text.encode()) > MAX_PROMPT_BYTES:
            self.too_large.append(index)
            return
        self._doubtful[index] = text
        self._doubtful_characters += len(text)
        if self._doubtful_characters > BATCH_CHARACTERS:
            self._measure_doubtful()

    def too_long(self) -> "array[int]":
        """Return the indices of the prompts added so far that are over the token limit."""
        self._measure_doubtful()
        return self._too_long

    def _measure_doubtful(self) -> None:
        if self._doubtful and self._limit is not None:
            encoded = self._reader.tokenize(list(self._doubtful.values()))
            for index, ids in zip(self._doubtful, encoded, strict=True):
                if len(ids) > self._limit:
                    self._too_long.append(index)
        self._doubtful = {}
        self._doubtful_characters = 0
