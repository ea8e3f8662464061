"""The training and held-out prompts. The batch for a step is a pure function of the seed and the step."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.lengths import LengthCheck
from gspo_trainer.tasks.data.rows import BadRow, MissingColumn, Row, RowReader
from gspo_trainer.tasks.data.tables import Table, open_table
from gspo_trainer.types import Prompt

MAX_HOLDOUT_SHARE_PROMPTS = 1000


@dataclass(frozen=True)
class Prompts:
    table: Table
    reader: RowReader
    rows: np.ndarray  # those of the table that are in use
    hashes: np.ndarray  # of their prompts

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self.rows[index])
        try:
            return self.reader.prompt(self.table[row])
        except BadRow as error:
            raise UserError(f"{self.table.place(row)}: {error}") from None

    def where(self, chosen: np.ndarray | slice) -> "Prompts":
        return replace(self, rows=self.rows[chosen], hashes=self.hashes[chosen])

    def placed_rows(self, limit: int) -> Iterator[tuple[str, Row]]:
        for row in self.rows[:limit].tolist():
            yield self.table.place(row), self.reader.with_answer(self.table[row])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """The prompt at a position of an endless stream of shuffled epochs."""
        epoch, offset = divmod(position, len(self))
        return self[int(_order(seed, stream, epoch, len(self))[offset])]


@lru_cache(maxsize=4)
def _order(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


def load_prompts(
    reader: RowReader, token_limit: int | None, check_row: Callable[[Row], None], note: Callable[[str], None]
) -> tuple[Prompts, Prompts]:
    """Training and held-out prompts, with every row checked and those over `token_limit` dropped."""
    config = reader.config

    def scan(path: str, split: str | None) -> tuple[Prompts, np.ndarray]:
        same_source = path == config.path
        options = (config.subset, config.revision) if same_source else ()
        return _scan(open_table(path, split, *options), reader, token_limit, check_row)

    train, train_fits = scan(str(config.path), config.split)
    if config.eval_split and not (config.eval_path or train.table.has_splits):
        note(f"{config.path} has no splits, so data.holdout applies instead of data.eval_split.")
    if config.eval_path or (config.eval_split and train.table.has_splits):
        held_out, held_out_fits = scan(config.eval_path or str(config.path), config.eval_split)
        if shared := int(np.isin(held_out.hashes, train.hashes).sum()):
            note(f"{shared} of {len(held_out)} held-out prompts also occur in training, which may flatter the scores.")
    else:
        # Split before dropping, so that every model is evaluated on the same prompts.
        first_rows = _holdout_rows(train.hashes, config)
        held_out, held_out_fits = train.where(first_rows), train_fits[first_rows]
        rest = ~np.isin(train.hashes, held_out.hashes)
        train, train_fits = train.where(rest), train_fits[rest]
    if not train_fits.any():
        raise UserError(
            f"Every training prompt is over {token_limit} tokens, the limit that data.max_prompt_tokens, "
            "rollout.max_new_tokens and the model's context leave."
        )
    for kind, fits in (("training", train_fits), ("held-out", held_out_fits)):
        if not fits.all():
            note(f"Dropped {int((~fits).sum())} of {len(fits)} {kind} prompts that are over {token_limit} tokens.")
    return train.where(train_fits), held_out.where(held_out_fits)


def _holdout_rows(hashes: np.ndarray, config: DataConfig) -> np.ndarray:
    """One row for each of the prompts with the lowest hashes: the same for any seed or row order."""
    _, first_rows = np.unique(hashes, return_index=True)
    share = min(config.holdout * len(first_rows), MAX_HOLDOUT_SHARE_PROMPTS)
    count = int(config.holdout if config.holdout >= 1 else share)
    if count >= len(first_rows):
        raise UserError(f"data.holdout={count} leaves none of the {len(first_rows)} different prompts to train on.")
    return first_rows[:count]


def _scan(
    table: Table, reader: RowReader, token_limit: int | None, check_row: Callable[[Row], None]
) -> tuple[Prompts, np.ndarray]:
    """Check and hash every row, and say which fit."""
    hashes = bytearray()
    lengths = LengthCheck(reader, token_limit)
    for index, row in enumerate(table):
        try:
            content = reader.content(row)
            check_row(reader.with_answer(row))
            # Without roles, so that a text and the same text as a user's message count as one prompt.
            text = content if isinstance(content, str) else "\0".join([message["content"] for message in content])
            encoded = text.encode()
            lengths.add(index, content, len(encoded))
        except BadRow as error:
            headed = isinstance(error, MissingColumn) and table.name.lower().endswith((".csv", ".tsv"))
            hint = " The file's first line must be the header." if headed else ""
            raise UserError(f"{table.place(index)}: {error}{hint}") from None
        except UnicodeEncodeError as error:
            raise UserError(f"{table.place(index)}: the prompt is not valid Unicode ({error.reason}).") from None
        hashes += hashlib.blake2b(encoded, digest_size=8).digest()
    fits = np.ones(len(table), dtype=bool)
    fits[lengths.too_long()] = False
    return Prompts(table, reader, np.arange(len(table)), np.frombuffer(hashes, dtype="<u8")), fits
