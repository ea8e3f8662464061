"""The one pass over a table at start-up, which checks, measures and hashes every row."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gspo_trainer.data.columns import BadRow, MissingColumn, Remark, Row, Tools, Unscorable, find_column
from gspo_trainer.data.identity import NO_KEY, cells_checksum, cells_text, key_of, value_checksum
from gspo_trainer.data.messages import FINAL_ANSWER, TEXT_SHAPE, Shape, as_messages, text_and_shape
from gspo_trainer.data.rows import MAX_PROMPT_BYTES, OPTIONS_COLUMN, SYSTEM_COLUMNS, RowReader
from gspo_trainer.data.sources.tables import Table
from gspo_trainer.errors import UserError
from gspo_trainer.pictures import pictures_in
from gspo_trainer.types import Messages

MAX_KNOWN_SHAPES = 10_000  # bounds the memory where every row has tools of its own
EMPTY_PROMPT_HASH = hashlib.blake2b(digest_size=8)  # copying this is quicker than making a new one
PROBE = "qzq"  # a message's content that no chat template contains by itself
# A message's first and last characters may split the template's tokens, or get a space marker of their own.
SLACK_TOKENS_PER_MESSAGE = 8
BATCH_CHARACTERS = 1 << 18
CONTINUED = Remark(note="The last message is the assistant's in <rows>, so the model continues it.")


@dataclass(frozen=True)
class Scan:
    """Holds what was found in a table. The first three arrays have an entry per row, and the others list rows."""

    table: Table
    reader: RowReader
    token_limit: int | None
    check_row: Callable[[Row], None]
    hashes: np.ndarray  # of the prompt's text
    checksums: np.ndarray  # of what else the rewards and the chat template get
    keys: np.ndarray  # [rows, 3]: by which other spellings of the prompt are known
    too_large: np.ndarray  # over the limit in bytes
    too_long: np.ndarray  # over the limit in tokens
    unscorable: np.ndarray
    remarks: dict[Remark, np.ndarray]
    has_images: bool


def scan_table(
    table: Table,
    reader: RowReader,
    token_limit: int | None,
    check_row: Callable[[Row], None],
    reward_columns: Collection[str] | None,
) -> Scan:
    """Check every row of a table. A row that cannot be used raises `UserError` with its place."""
    lengths = _LengthCheck(reader, token_limit)
    scanner = _Scanner(table, reader, lengths, check_row, reward_columns)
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
    lengths.measure_doubtful()
    return Scan(
        table,
        reader,
        token_limit,
        check_row,
        hashes=np.frombuffer(scanner.hashes, dtype="<u8"),
        checksums=np.asarray(scanner.checksums, dtype="<u4"),
        keys=np.frombuffer(scanner.keys, dtype="<u8").reshape(-1, 3),
        too_large=np.asarray(lengths.too_large),
        too_long=np.asarray(lengths.too_long),
        unscorable=np.asarray(scanner.unscorable),
        remarks={remark: np.asarray(rows) for remark, rows in scanner.remarked_rows.items()},
        has_images=scanner.has_images,
    )


@dataclass(frozen=True)
class _Layout:
    """Holds what is the same for all rows that have the same columns."""

    columns: tuple[str, ...]
    has_tools: bool
    checksummed: list[str]
    identifying: list[str]  # beside the prompt, they tell one task from another
    read_by_episodes: list[str]
    template_cells: list[str]
    may_have_images: bool
    has_own_settings: bool  # a system message, or options for the chat template


@dataclass(frozen=True)
class _KnownShape:
    """Holds what is the same for all conversations that have the same shape and tools."""

    bytes_that_fit: float
    remarks: list[Remark]
    checksum: int
    is_continued: bool
    has_other_keys: bool


class _Scanner:
    """Gathers a `Scan` row by row. `add` may run millions of times, so it leaves all it can to layouts and shapes."""

    def __init__(
        self,
        table: Table,
        reader: RowReader,
        lengths: "_LengthCheck",
        check_row: Callable[[Row], None],
        reward_columns: Collection[str] | None,
    ) -> None:
        self._table = table
        self._reader = reader
        self._check_row = check_row
        self._reward_columns = reward_columns
        self._lengths = lengths
        self.has_images = False
        self.hashes = bytearray()
        self.keys = bytearray()
        self.checksums = array("I")
        self.unscorable = array("q")
        self.remarked_rows: defaultdict[Remark, array[int]] = defaultdict(lambda: array("q"))
        self._row_remarks: list[Remark] = []
        self._remark = self._row_remarks.append
        self._first_open_turn: str | None = None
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
        seen = ""  # the digests of its pictures, by which two rows of one text differ
        if layout.may_have_images or (not isinstance(content, str) and pictures_in(content)):
            content, row = self._reader.with_images(content, row, self._table.folder_of(index))
            seen = "".join(f"\0{picture.key}" for picture in pictures_in(content))
            self.has_images |= bool(seen)
        options: Row | None = None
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
            self.unscorable.append(index)
        except BadRow as error:
            if known.is_continued and "answer" not in row:
                raise BadRow(f"{error} If the last message is the answer, set data.last_turn=answer.") from None
            raise

        encoded = (text + seen).encode()
        if options or len(encoded) > known.bytes_that_fit:
            self._lengths.add_doubtful(index, content, tools, options)
        self.keys += self._keys_of(text + seen, seen, row, layout)
        prompt_hash = EMPTY_PROMPT_HASH.copy()
        prompt_hash.update(encoded)
        if layout.identifying:
            prompt_hash.update(cells_checksum(row, layout.identifying, 0).to_bytes(4))
        self.hashes += prompt_hash.digest()
        checksum = cells_checksum(row, layout.checksummed, known.checksum)
        if known.has_other_keys:
            checksum = value_checksum(content, checksum)
        if options:
            checksum = value_checksum(options, checksum)
        self.checksums.append(checksum)

        if known.is_continued:
            self._check_last_turn(text.rpartition("\0")[2], row.get("answer"))
        if self._row_remarks or known.remarks:
            for remark in dict.fromkeys(self._row_remarks + known.remarks):  # once, however many messages it is about
                self.remarked_rows[remark].append(index)
            self._row_remarks.clear()

    def _keys_of(self, text: str, seen: str, row: Row, layout: _Layout) -> bytes:
        text_key = cells_key = key_of(text)
        if layout.template_cells:
            cells_key = key_of("\0".join(str(row[column]) for column in layout.template_cells) + seen)
        if not self._reader.use.reads:
            return text_key + cells_key + NO_KEY
        return text_key + cells_key + key_of(f"{text}\0{cells_text(row, layout.read_by_episodes)}")

    def _check_last_turn(self, text: str, answer: Any) -> None:
        """Refuse an assistant's turn that may be the answer. An opening such as "Let me think" is alike in all rows."""
        self._remark(CONTINUED)
        if self._reader.config.last_turn != "auto" or answer is not None:
            return
        if self._first_open_turn is None:
            self._first_open_turn = text
        if FINAL_ANSWER.search(text) or text != self._first_open_turn or text.strip().isdigit():
            raise BadRow(
                "the last message is the assistant's, and looks like a finished answer. Set data.last_turn=answer to "
                "make it the row's answer, or data.last_turn=continue for the model to go on from it."
            )

    def _find_layout(self, columns: tuple[str, ...]) -> _Layout:
        reader = self._reader
        use = reader.use
        prompt_columns = [column for column in reader.prompt_columns(columns) if column]
        others = [column for column in columns if column not in prompt_columns]
        return _Layout(
            columns,
            has_tools=use.tools is not None or find_column("tools", columns) is not None,
            checksummed=sorted(self._checksummed_columns(columns)),
            identifying=sorted(columns) if use.reads else [],
            read_by_episodes=sorted(set(use.reads(columns)) - set(prompt_columns)) if use.reads else [],
            template_cells=prompt_columns if reader.config.prompt_template else [],
            may_have_images=bool(reader.images or reader.image_columns(columns)),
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
        messages = self._reader.messages(content)
        checked = (shape, bool(tools))
        if checked not in self._template_remarks:
            self._template_remarks[checked] = self._reader.template.check(messages, tools)
        self._shapes[key] = _KnownShape(
            bytes_that_fit=self._lengths.bytes_that_fit(content, tools),
            remarks=self._template_remarks[checked],
            checksum=value_checksum([shape, tools]),
            is_continued=messages[-1]["role"] == "assistant",
            has_other_keys=max(map(len, messages)) > 2,
        )
        return self._shapes[key]


class _LengthCheck:
    """Sorts out the prompts that are too long, without tokenizing every one.

    A token is at least one byte, so a prompt surely fits if its bytes and the chat template's tokens do. Any other
    prompt is doubtful, and those are tokenized in batches.
    """

    def __init__(self, reader: RowReader, token_limit: int | None) -> None:
        self.too_large = array("q")  # the indices of the prompts over `MAX_PROMPT_BYTES`, which are never tokenized
        self.too_long = array("q")  # complete after `measure_doubtful`
        self._reader = reader
        self._limit = token_limit
        self._doubtful: dict[int, str] = {}  # rendered prompts, by index
        self._doubtful_characters = 0

    def bytes_that_fit(self, content: str | Messages, tools: Tools | None) -> float:
        """Work out how many bytes of text surely fit in a conversation of this shape, with these tools."""
        messages = as_messages(content)
        if max(map(len, messages)) > 2:  # a template may print any other key, whose size differs by row
            return -1
        # An empty message stays empty, because a template may put a default in its place.
        probes = [message | {"content": message["content"] and PROBE} for message in messages]
        text = self._reader.template.render(self._reader.messages(probes), tools)
        room = MAX_PROMPT_BYTES - len(text.encode())
        if self._limit is not None and room > 0:
            template_tokens = len(self._reader.tokenize([text])[0])
            room = min(room, self._limit - template_tokens - SLACK_TOKENS_PER_MESSAGE * len(messages))
        expected = sum(1 for probe in probes if probe["content"])
        repeats = max(text.count(PROBE) - expected, 0)  # a template may print a message twice
        return room / (1 + repeats)

    def add_doubtful(self, index: int, content: str | Messages, tools: Tools | None, options: Row | None) -> None:
        """Measure a prompt that has more bytes than surely fit. Raises `BadRow` if the chat template rejects it."""
        text = self._reader.template.render(self._reader.messages(content), tools, **options or {})
        text = self._reader.expanded(text, pictures_in(content))
        if len(text.encode()) > MAX_PROMPT_BYTES:
            self.too_large.append(index)
            return
        self._doubtful[index] = text
        self._doubtful_characters += len(text)
        if self._doubtful_characters > BATCH_CHARACTERS:
            self.measure_doubtful()

    def measure_doubtful(self) -> None:
        """Tokenize the prompts that are waiting."""
        if self._doubtful and self._limit is not None:
            encoded = self._reader.tokenize(list(self._doubtful.values()))
            for index, ids in zip(self._doubtful, encoded, strict=True):
                if len(ids) > self._limit:
                    self.too_long.append(index)
        self._doubtful = {}
        self._doubtful_characters = 0
