"""The training and held-out prompts. The batch for a step is a pure function of the seed and the step."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import BadRow, MissingColumn, Row, find_column
from gspo_trainer.tasks.data.lengths import LengthCheck
from gspo_trainer.tasks.data.rows import RowReader
from gspo_trainer.tasks.data.tables import Table, open_table
from gspo_trainer.types import Prompt

MAX_HOLDOUT_SHARE_PROMPTS = 1000  # the most that `data.holdout` takes when it is a share


@dataclass(frozen=True)
class Prompts:
    """Gives the prompts of some of a table's rows. A row is read and tokenized only when it is asked for."""

    table: Table
    reader: RowReader
    rows: np.ndarray  # the indices of the table's rows that are in use
    hashes: np.ndarray  # the hash of each such row's prompt
    reward_columns: Collection[str] | None = None  # the columns that rewards ask for; None means all
    corrections: tuple[str, ...] = ()  # how these prompts differ from what the first release made of the same rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self.rows[index])
        try:
            return self.reader.prompt(self.table[row])
        except BadRow as error:
            raise UserError(f"{self.table.place(row)}: {error}") from None

    def where(self, chosen: np.ndarray | slice) -> "Prompts":
        """Select some of the prompts, by a mask, indices or a slice."""
        return replace(self, rows=self.rows[chosen], hashes=self.hashes[chosen])

    def placed_rows(self, limit: int) -> Iterator[tuple[str, Row]]:
        """Yield the first `limit` rows, each with its place in the data for use in messages."""
        for row in self.rows[:limit].tolist():
            yield self.table.place(row), self.reader.with_answer(self.table[row])

    def fingerprint(self) -> str:
        """Hash the prompts in their order, so that a resumed run can tell whether its data has changed."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def rows_fingerprint(self) -> str:
        """Hash what the rewards and the chat template get from the rows besides the prompt."""
        digest = hashlib.sha256()
        for index in self.rows.tolist():
            row = self.reader.with_answer(self.table[index])
            if self.reward_columns is not None:
                columns = [find_column(name, row) for name in self.reward_columns]
                row = {column: row[column] for column in columns if column}
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
        return digest.hexdigest()

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """Return the prompt at a position in an endless stream of shuffled epochs."""
        epoch, offset = divmod(position, len(self))
        order = _epoch_order(seed, stream, epoch, len(self))
        return self[int(order[offset])]


@lru_cache(maxsize=4)
def _epoch_order(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


class _Scanned(NamedTuple):
    """Holds prompts that have been checked, before the long ones are dropped."""

    prompts: Prompts
    fits: np.ndarray  # for each prompt, whether it is within the token limit

    def where(self, chosen: np.ndarray) -> "_Scanned":
        """Select some of the prompts, by a mask or indices."""
        return _Scanned(self.prompts.where(chosen), self.fits[chosen])


def load_prompts(
    reader: RowReader,
    token_limit: int | None,
    check_row: Callable[[Row], None],
    note: Callable[[str], None],
    max_unscorable: float = 0.5,
    reward_columns: Collection[str] | None = None,
) -> tuple[Prompts, Prompts]:
    """Load the training and the held-out prompts. Every row is checked, and those over `token_limit` are dropped."""
    config = reader.config
    train_table = _open_split(config, config.path or "", config.split)
    train = _scan(train_table, reader, token_limit, check_row)

    if config.eval_path or (config.eval_split and train_table.has_splits):
        held_out_table = _open_split(config, config.eval_path or config.path or "", config.eval_split)
        held_out = _scan(held_out_table, reader, token_limit, check_row)
        _note_overlap(train.prompts, held_out.prompts, note)
    else:
        if config.eval_split:
            note(f"{config.path} has no splits, so data.holdout applies instead of data.eval_split.")
        # Split before dropping, so that every model is evaluated on the same prompts.
        held_out = train.where(_holdout_rows(train.prompts.hashes, config))
        is_held_out = np.isin(train.prompts.hashes, held_out.prompts.hashes)
        train = train.where(~is_held_out)

    if not train.fits.any():
        raise UserError(
            f"Every training prompt is over {token_limit} tokens, the limit that data.max_prompt_tokens, "
            "rollout.max_new_tokens and the model's context leave."
        )
    train_prompts = _drop_too_long(train, "training", token_limit, note)
    held_out_prompts = _drop_too_long(held_out, "held-out", token_limit, note)
    return replace(train_prompts, reward_columns=reward_columns), held_out_prompts


def _open_split(config: DataConfig, path: str, split: str | None) -> Table:
    if path == config.path:  # the subset and the revision belong to this source only
        return open_table(path, split, config.subset, config.revision)
    return open_table(path, split)


def _note_overlap(train: Prompts, held_out: Prompts, note: Callable[[str], None]) -> None:
    shared = int(np.isin(held_out.hashes, train.hashes).sum())
    if shared:
        note(f"{shared} of {len(held_out)} held-out prompts also occur in training, which may flatter the scores.")


def _drop_too_long(scanned: _Scanned, kind: str, token_limit: int | None, note: Callable[[str], None]) -> Prompts:
    dropped = int((~scanned.fits).sum())
    if dropped:
        note(f"Dropped {dropped} of {len(scanned.fits)} {kind} prompts that are over {token_limit} tokens.")
    return scanned.prompts.where(scanned.fits)


def _holdout_rows(hashes: np.ndarray, config: DataConfig) -> np.ndarray:
    """Pick one row for each of the prompts with the lowest hashes, so that no seed or row order changes the choice."""
    _, first_rows = np.unique(hashes, return_index=True)
    if config.holdout >= 1:
        count = int(config.holdout)
    else:
        count = int(min(config.holdout * len(first_rows), MAX_HOLDOUT_SHARE_PROMPTS))
    if count >= len(first_rows):
        raise UserError(f"data.holdout={count} leaves none of the {len(first_rows)} different prompts to train on.")
    return first_rows[:count]


def _scan(table: Table, reader: RowReader, token_limit: int | None, check_row: Callable[[Row], None]) -> _Scanned:
    """Check and hash every row, and find which prompts fit. The loop may run millions of times, so keep it lean."""
    hashes = bytearray()
    lengths = LengthCheck(reader, token_limit)
    for index, row in enumerate(table):
        try:
            content = reader.content(row)
            check_row(reader.with_answer(row))
            if isinstance(content, str):
                text = content
            else:
                # Without roles, so that a text and the same text as a user's message count as one prompt.
                parts = [message["content"] for message in content]
                text = "\0".join(parts)
            encoded = text.encode()
            lengths.add(index, content, len(encoded))
        except BadRow as error:
            message = f"{table.place(index)}: {error}"
            if isinstance(error, MissingColumn) and table.name.lower().endswith((".csv", ".tsv")):
                message += " The file's first line must be the header."
            raise UserError(message) from None
        except UnicodeEncodeError as error:
            raise UserError(f"{table.place(index)}: the prompt is not valid Unicode ({error.reason}).") from None
        hashes += hashlib.blake2b(encoded, digest_size=8).digest()

    prompts = Prompts(table, reader, np.arange(len(table)), np.frombuffer(hashes, dtype="<u8"))
    fits = np.ones(len(table), dtype=bool)
    fits[lengths.too_long()] = False
    return _Scanned(prompts, fits)
