"""The training and held-out prompts. The batch for a step is a pure function of the seed and the step."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.config.tasks import MAIN_TASK, drawn_before, place_in_a_task, task_shares
from gspo_trainer.data.columns import BadRow, Row, Unscorable, count_rows
from gspo_trainer.data.identity import identities
from gspo_trainer.data.rows import MAX_PROMPT_BYTES, RowReader
from gspo_trainer.data.scan import Scan, scan_table
from gspo_trainer.data.sources.tables import Table, open_table
from gspo_trainer.data.template_checks import template_warnings
from gspo_trainer.errors import UserError
from gspo_trainer.types import ONLY_TASK, Prompt

MAX_HOLDOUT_SHARE_PROMPTS = 1000  # the most that `data.holdout` takes when it is a share
UNSCORABLE_ROWS_SHOWN = 3
UNSCORABLE_ADVICE = "Check data.answer_column, or choose another reward."
# An evaluation reads the training data only if it needs a share of it. A task that is only evaluated has none.
Purpose = Literal["training", "evaluation", "evaluation only"]


@dataclass(frozen=True)
class Prompts:
    """Gives the prompts of some of a table's rows. A row is read and tokenized only when it is asked for."""

    table: Table
    reader: RowReader
    rows: np.ndarray  # the indices of the table's rows that are in use
    hashes: np.ndarray  # the hash of each such row's prompt
    checksums: np.ndarray  # the checksum of what else each such row gives the rewards and the chat template
    keys: np.ndarray  # by which other spellings of each such row's prompt are known
    corrections: tuple[str, ...] = ()  # each way in which an earlier release made other prompts of the same rows
    task: str = ONLY_TASK

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self.rows[index])
        try:
            return replace(self.reader.prompt(self.table[row]), row_index=row, task=self.task)
        except BadRow as error:
            raise UserError(f"{self.table.place(row)}: {error}") from None

    def where(self, chosen: np.ndarray | slice) -> "Prompts":
        """Select some of the prompts, by a mask, indices or a slice."""
        rows, hashes, checksums, keys = (each[chosen] for each in (self.rows, self.hashes, self.checksums, self.keys))
        return replace(self, rows=rows, hashes=hashes, checksums=checksums, keys=keys)

    def fingerprint(self) -> str:
        """Hash the prompts in their order, so that a resumed run can tell whether its data has changed."""
        return hashlib.sha256(self.hashes.tobytes()).hexdigest()

    def rows_fingerprint(self) -> str:
        """Hash what `fingerprint` leaves out: the answers, the rewards' other columns, the roles and the tools."""
        return hashlib.sha256(self.checksums.tobytes()).hexdigest()

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """Return the prompt at a position in an endless stream of shuffled epochs."""
        epoch, offset = divmod(position, len(self))
        order = _epoch_order(seed, stream, epoch, len(self))
        return self[int(order[offset])]


@lru_cache(maxsize=64)  # for every task of a mixture
def _epoch_order(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


def load_prompts(
    reader: RowReader,
    token_limit: int | None,
    check_row: Callable[[Row], None],
    note: Callable[[str], None],
    max_unscorable: float = 0.5,
    reward_columns: Collection[str] | None = None,
    purpose: Purpose = "training",
) -> tuple[Prompts, Prompts]:
    """Load the training and the held-out prompts. Every row is checked, and long or unscorable ones are dropped.

    `check_row` raises `Unscorable` for a row to drop, and `max_unscorable` is the largest share of a table that may
    be. `reward_columns` are those that `rows_fingerprint` covers beside the answer; None means all.
    """
    config = reader.config
    loader = _Loader(reader, token_limit, check_row, note, max_unscorable, reward_columns)
    for warning in template_warnings(reader.template):
        note(warning)
    if purpose != "training" and (config.eval_path or purpose == "evaluation only"):
        return loader.held_out_alone(config.eval_path or config.path, _held_out_split(config))
    if purpose == "evaluation" and config.eval_split and _open_split(config, config.path, config.eval_split).has_splits:
        return loader.held_out_alone(config.path, config.eval_split)
    train = loader.scan(config.path, config.split)
    train_rows = np.arange(len(train.hashes))

    if config.eval_path or (config.eval_split and train.table.has_splits):
        held_out = loader.scan(config.eval_path or config.path, config.eval_split)
        held_out_rows = np.arange(len(held_out.hashes))
    else:
        if config.eval_split:
            note(f"{train.table.name} has no splits, so data.holdout applies instead of data.eval_split.")
        # Split before dropping, so that every model is evaluated on the same prompts.
        held_out = train
        hashes = _hashes_to_split_by(train)
        held_out_rows = _holdout_rows(hashes, config)
        if len(held_out_rows):  # they have the lowest hashes, and so has every copy of them
            train_rows = train_rows[hashes > hashes[held_out_rows].max()]

    loader.require_some_usable(train, train_rows)
    return loader.usable(train, train_rows, "training"), loader.usable(held_out, held_out_rows, "held-out")


@dataclass(frozen=True)
class _Loader:
    """Scans sources and drops the rows that cannot be used, telling the user of both."""

    reader: RowReader
    token_limit: int | None
    check_row: Callable[[Row], None]
    note: Callable[[str], None]
    max_unscorable: float
    reward_columns: Collection[str] | None

    def scan(self, path: str | list[str] | None, split: str | None) -> Scan:
        """Open a source, check its rows, and report what was found."""
        table = _open_split(self.reader.config, path, split)
        for text in table.notes:
            self.note(text)
        scan = scan_table(table, self.reader, self.token_limit, self.check_row, self.reward_columns)
        total = len(scan.hashes)
        for remark, rows in scan.remarks.items():
            if remark.note:
                which = f"{len(rows):,} of {count_rows(total)} (first: {table.place(int(rows[0]))})"
                self.note(remark.note.replace("<rows>", which))
        if len(scan.unscorable) > self.max_unscorable * total:
            headline = f"No reward can score {len(scan.unscorable):,} of the {count_rows(total)} of {table.name}:"
            raise UserError(f"{headline}{self._reasons(table, scan.unscorable)}\n{UNSCORABLE_ADVICE}")
        return scan

    def held_out_alone(self, path: str | list[str] | None, split: str | None) -> tuple[Prompts, Prompts]:
        """No training prompts, and all those of this source as held-out ones."""
        scan = self.scan(path, split)
        held_out = self.usable(scan, np.arange(len(scan.hashes)), "held-out")
        return held_out.where(slice(0)), held_out

    def require_some_usable(self, scan: Scan, rows: np.ndarray) -> None:
        """Raise `UserError` if every one of the training rows would be dropped."""
        small = _without(rows, scan.too_large)
        if not len(small):
            first = scan.table.place(int(rows[0]))
            raise UserError(f"Every training prompt is over the limit of {MAX_PROMPT_BYTES:,} bytes (first: {first}).")
        short = _without(small, scan.too_long)
        if not len(short):
            raise UserError(
                f"Every training prompt is over {self.token_limit} tokens, the limit that data.max_prompt_tokens, "
                "rollout.max_new_tokens and the model's context leave."
            )
        if not len(_without(short, scan.unscorable)):
            reasons = self._reasons(scan.table, short)
            raise UserError(f"No reward can score any training prompt that fits:{reasons}\n{UNSCORABLE_ADVICE}")

    def usable(self, scan: Scan, rows: np.ndarray, kind: str) -> Prompts:
        """Make prompts of these rows, less the long and the unscorable ones. `kind` names them in notes."""
        total = len(rows)
        corrections = _corrections(scan, rows)
        too_large = _among(rows, scan.too_large)
        too_long = _among(rows, scan.too_long)
        for dropped, limit in ((too_large, f"{MAX_PROMPT_BYTES:,} bytes"), (too_long, f"{self.token_limit} tokens")):
            if len(dropped):
                first = scan.table.place(int(dropped[0]))
                self.note(f"Dropped {len(dropped)} of {total} {kind} prompts that are over {limit} (first: {first}).")
                rows = _without(rows, dropped)
        if len(too_large) and self.token_limit is None:
            corrections.append(f"prompts over {MAX_PROMPT_BYTES:,} bytes are dropped in {count_rows(len(too_large))}")

        unscorable = _among(rows, scan.unscorable)
        if len(unscorable):
            reasons = self._reasons(scan.table, unscorable)
            self.note(f"Dropped {len(unscorable)} of {total} {kind} prompts that no reward can score:{reasons}")
            verb = "is" if len(unscorable) == 1 else "are"
            corrections.append(f"{count_rows(len(unscorable))} that no reward can score {verb} dropped")
            rows = _without(rows, unscorable)
        by_row = scan.hashes[rows], scan.checksums[rows], scan.keys[rows]
        return Prompts(scan.table, self.reader, rows, *by_row, tuple(corrections))

    def _reasons(self, table: Table, unscorable: np.ndarray) -> str:
        """Write a line for each of the first unscorable rows. They are checked again, so the scan keeps no reasons."""
        lines = ""
        for row in unscorable[:UNSCORABLE_ROWS_SHOWN].tolist():
            try:
                self.check_row(self.reader.with_answer(table[row]))
            except Unscorable as reason:
                lines += f"\n  {table.place(row)}: {reason}"
        return lines


def _held_out_split(config: DataConfig) -> str | None:
    """A task that is only evaluated may name its split with either key."""
    if config.eval_split or config.eval_path or config.split == DataConfig.split:
        return config.eval_split
    return config.split


def _open_split(config: DataConfig, path: str | list[str] | None, split: str | None) -> Table:
    if path is None:
        raise UserError("data.path is required, as in data.path=prompts.jsonl")
    if path == config.path:  # the subset and the revision belong to this source only
        return open_table(path, split, config.subset, config.revision)
    return open_table(path, split)


def _corrections(scan: Scan, rows: np.ndarray) -> list[str]:
    phrases = []
    for remark, remarked_rows in scan.remarks.items():
        if not remark.correction:
            continue
        count = len(_among(rows, remarked_rows))
        if count:
            phrases.append(remark.correction.replace("<rows>", count_rows(count)))
    return phrases


def _among(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.sort(rows[np.isin(rows, chosen)])


def _without(rows: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    return rows[~np.isin(rows, dropped)]


def _hashes_to_split_by(scan: Scan) -> np.ndarray:
    """Where most rows only look different, as by an unread id, a share of the rows would be most of the prompts."""
    same = identities(scan.keys)
    return same if 2 * len(np.unique(same)) <= len(np.unique(scan.hashes)) else scan.hashes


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


# MERGED: Which task each training prompt comes from. Like the order within a task, it follows from the positi
@dataclass(frozen=True)
class Mixture:
    """Interleaves the tasks evenly, so that every step holds each in its share, to within a prompt or two."""

    prompts: Mapping[str, Prompts]  # of the tasks that are trained on
    weights: Mapping[str, float]
    offsets: Mapping[str, int] = field(default_factory=dict)  # in each task's own prompts

    def __len__(self) -> int:
        return sum(map(len, self.prompts.values()))

    @cached_property
    def shares(self) -> dict[str, Fraction]:
        """Each task's share of the prompts."""
        return task_shares(self.weights)

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """The prompt at a position of the endless mixture. Each task goes through shuffled epochs of its own."""
        task, own_position = place_in_a_task(self.shares, position)
        return self.prompts[task].draw(seed, stream, own_position + self.offsets.get(task or MAIN_TASK, 0))

    def drawn(self, position: int) -> dict[str, int]:
        """How many prompts each task has given before a position, including tasks that are paused."""
        counts = Counter(self.offsets)
        counts.update(drawn_before(self.shares, position))
        return dict(counts)

    def going_on_from(self, drawn: Mapping[str, int], position: int) -> "Mixture":
        """The mixture in which each task has given so many before the position, whatever the earlier steps' shares."""
        offsets = Counter(drawn)
        offsets.subtract(drawn_before(self.shares, position))
        return replace(self, offsets=offsets)
