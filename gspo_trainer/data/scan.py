"""The one pass over a table at start-up, which checks, measures and hashes every row."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gspo_trainer.data.columns import BadRow, MissingColumn, Remark, Row, Tools, Unscorable, find_column
from gspo_trainer.data.identity import NO_KEY, cells_checksum, cells_text, key_of, value_checksum
from gspo_trainer.data.messages import TEXT_SHAPE, LastTurnCheck, Shape, text_and_shape
from gspo_trainer.data.rows import MAX_PROMPT_BYTES, OPTIONS_COLUMN, SYSTEM_COLUMNS, RowReader
from gspo_trainer.data.sources.tables import Table
from gspo_trainer.data.template_checks import check_conversation
from gspo_trainer.errors import UserError
from gspo_trainer.types import Messages

IMAGE_COLUMNS = ("image", "images")
MAX_KNOWN_SHAPES = 10_000  # bounds the memory where every row has tools of its own
EMPTY_PROMPT_HASH = hashlib.blake2b(digest_size=8)  # copying this is quicker than making a new one


@dataclass(frozen=True)
class Scan:
    """Holds what was found in a table. `hashes` and `checksums` have an entry per row; other arrays list rows."""

    table: Table
    hashes: np.ndarray  # of the prompt's text
    checksums: np.ndarray  # of what else the rewards and the chat template get
    keys: np.ndarray  # [rows, 3]: by which other spellings of the prompt are known
    too_large: np.ndarray  # over the limit in bytes
    too_long: np.ndarray  # over the limit in tokens
    unscorable: np.ndarray
    remarks: dict[Remark, np.ndarray]


@dataclass(frozen=True)
class _Layout:
    """Holds what is the same for all rows that have the same columns."""

    columns: tuple[str, ...]
    has_tools: bool
    checksummed: list[str]
    identifying: list[str]  # beside the prompt, they tell one task from another
    read_by_episodes: list[str]
    template_cells: list[str]
    images: list[str]
    has_own_settings: bool  # a system message, or options for the chat template


@dataclass(frozen=True)
class _KnownShape:
    """Holds what is the same for all conversations that have the same shape and tools."""

    bytes_that_fit: float
    remarks: list[Remark]
    checksum: int
    is_continued: bool
    has_other_keys: bool


def scan_table(
    table: Table,
    reader: RowReader,
    token_limit: int | None,
    check_row: Callable[[Row], None],
    reward_columns: Collection[str] | None,
) -> Scan:
    """Check every row of a table. A row that cannot be used raises `UserError` with its place."""
    scanner = _Scanner(reader, token_limit, check_row, reward_columns)
    for index, row in enumerate(table):
        try:
            scanner.add(index, row)
        except BadRow as error:
            message = f"{table.place(index)}: {error}"
            if isinstance(error, MissingColumn) and table.name.lower().endswith((".csv", ".tsv")):
                message += " The file's first line must be the header."
            raise UserError(message) from None
        except UnicodeEncodeError as error:
            raise UserError(f"{table.place(index)}: the prompt is not valid Unicode ({error.reason}).") from None
    return scanner.result(table)


class _Scanner:
    """Gathers a `Scan` row by row. `add` may run millions of times, so it leaves all it can to layouts and shapes."""

    def __init__(
        self,
        reader: RowReader,
        token_limit: int | None,
        check_row: Callable[[Row], None],
        reward_columns: Collection[str] | None,
    ) -> None:
        self._reader = reader
        self._check_row = check_row
        self._reward_columns = reward_columns
        self._lengths = LengthCheck(reader, token_limit)
        self._hashes = bytearray()
        self._keys = bytearray()
        self._checksums = array("I")
        self._unscorable = array("q")
        self._remarked_rows: defaultdict[Remark, array[int]] = defaultdict(lambda: array("q"))
        self._row_remarks: list[Remark] = []
        self._remark = self._row_remarks.append
        self._last_turns = LastTurnCheck(self._remark, is_chosen=reader.config.last_turn != "auto")
        self._layout_of = lru_cache(maxsize=256)(self._find_layout)
        self._layout = self._layout_of(())  # that of the last row, which the next one nearly always shares
        self._shapes: dict[Shape, _KnownShape] = {}
        self._template_remarks: dict[tuple[Shape, bool], list[Remark]] = {}

    def add(self, index: int, row: Row) -> None:
        """Take in the next row. Raises `BadRow` if it cannot be used."""
        content = self._reader.content(row, self._remark)
        row = self._reader.with_answer(row)
        layout = self._layout
        if tuple(row) != layout.columns:
            layout = self._layout = self._layout_of(tuple(row))
        tools = self._reader.tools(row, self._remark) if layout.has_tools else None
        for column in layout.images:
            if row[column]:
                raise BadRow(f"the column '{column}' has a value, but training on images is not supported.")
        options = None
        if layout.has_own_settings:
            content = self._reader.with_own_system(content, row, self._remark)
            options = self._reader.own_options(row, self._remark)
        if isinstance(content, str):
            text, shape = content, TEXT_SHAPE
        else:
            text, shape = text_and_shape(content)
        key = (shape, repr(tools)) if tools else shape
        known = self._shapes.get(key) or self._learn_shape(key, shape, content, tools)

        try:
            self._check_row(row)
        except Unscorable:
            self._unscorable.append(index)
        except BadRow as error:
            if known.is_continued and "answer" not in row:
                raise BadRow(f"{error} If the last message is the answer, set data.last_turn=answer.") from None
            raise

        encoded = text.encode()
        if options or len(encoded) > known.bytes_that_fit:
            self._lengths.add_doubtful(index, content, tools, options)
        self._keys += self._keys_of(text, row, layout)
        prompt_hash = EMPTY_PROMPT_HASH.copy()
        prompt_hash.update(encoded)
        if layout.identifying:
            prompt_hash.update(cells_checksum(row, layout.identifying, 0).to_bytes(4))
        self._hashes += prompt_hash.digest()
        checksum = cells_checksum(row, layout.checksummed, known.checksum)
        if known.has_other_keys:
            checksum = value_checksum(content, checksum)
        if options:
            checksum = value_checksum(options, checksum)
        self._checksums.append(checksum)

        if known.is_continued:
            self._last_turns.add(text.rpartition("\0")[2], row.get("answer"))
        if self._row_remarks or known.remarks:
            self._record_remarks(index, known)

    def result(self, table: Table) -> Scan:
        """Return what was found in the rows added so far."""
        return Scan(
            table=table,
            hashes=np.frombuffer(self._hashes, dtype="<u8"),
            checksums=np.asarray(self._checksums, dtype="<u4"),
            keys=np.frombuffer(self._keys, dtype="<u8").reshape(-1, 3),
            too_large=np.asarray(self._lengths.too_large),
            too_long=np.asarray(self._lengths.too_long()),
            unscorable=np.asarray(self._unscorable),
            remarks={remark: np.asarray(rows) for remark, rows in self._remarked_rows.items()},
        )

    def _keys_of(self, text: str, row: Row, layout: _Layout) -> bytes:
        text_key = cells_key = key_of(text)
        if layout.template_cells:
            cells_key = key_of("\0".join(str(row[column]) for column in layout.template_cells))
        if not self._reader.use.whole_row_is_the_task:
            return text_key + cells_key + NO_KEY
        return text_key + cells_key + key_of(f"{text}\0{cells_text(row, layout.read_by_episodes)}")

    def _record_remarks(self, index: int, known: _KnownShape) -> None:
        remarks = self._row_remarks + known.remarks
        for remark in dict.fromkeys(remarks):  # once per row, however many of its messages it is about
            self._remarked_rows[remark].append(index)
        self._row_remarks.clear()

    def _find_layout(self, columns: tuple[str, ...]) -> _Layout:
        reader = self._reader
        use = reader.use
        prompt_columns = [column for column in reader.prompt_columns(columns) if column]
        others = [column for column in columns if column not in prompt_columns]
        return _Layout(
            columns,
            has_tools=use.tools is not None or find_column("tools", columns) is not None,
            checksummed=sorted(self._checksummed_columns(columns)),
            identifying=sorted(columns) if use.whole_row_is_the_task else [],
            read_by_episodes=sorted(set(use.reads(columns)) - set(prompt_columns)),
            template_cells=prompt_columns if reader.config.prompt_template else [],
            images=[column for name in IMAGE_COLUMNS if (column := find_column(name, others))],
            has_own_settings=any(find_column(name, others) for name in (*SYSTEM_COLUMNS, OPTIONS_COLUMN)),
        )

    def _checksummed_columns(self, columns: tuple[str, ...]) -> set[str]:
        if self._reward_columns is not None:
            found = [find_column(name, columns) for name in ("answer", *self._reward_columns)]
            return {column for column in found if column}
        if self._reader.config.prompt_template:  # it may show only part of a cell
            return set(columns)
        return set(columns).difference(self._reader.prompt_columns(columns))

    def _learn_shape(self, key: Shape, shape: Shape, content: str | Messages, tools: Tools | None) -> _KnownShape:
        if len(self._shapes) >= MAX_KNOWN_SHAPES:
            self._shapes.clear()
            self._template_remarks.clear()
        checked = (shape, bool(tools))
        if checked not in self._template_remarks:
            self._template_remarks[checked] = check_conversation(self._reader, content, tools)
        messages = self._reader.messages(content)
        self._shapes[key] = _KnownShape(
            bytes_that_fit=self._lengths.bytes_that_fit(content, tools),
            remarks=self._template_remarks[checked],
            checksum=value_checksum([shape, tools]),
            is_continued=messages[-1]["role"] == "assistant",
            has_other_keys=max(map(len, messages)) > 2,
        )
        return self._shapes[key]


# MERGED: Finds the prompts that are over a token limit, and tokenizes only those that could be.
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
