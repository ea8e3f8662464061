"""Which rows are trained on, held out or dropped, and the order in which training takes them.

`load_prompts` splits one task's data. `keep_apart` then sees to it that, across all tasks and runs, held out means
never trained on.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from gspo_trainer.config.schema import DataConfig, is_generator
from gspo_trainer.config.tasks import about_task
from gspo_trainer.data.columns import BadRow, Row, Unscorable
from gspo_trainer.data.identity import Past, identities, is_marked, marks_of
from gspo_trainer.data.rows import MAX_PROMPT_BYTES, RowReader
from gspo_trainer.data.scan import Scan, scan_table
from gspo_trainer.data.sources.tables import RowsTable, Table, open_table
from gspo_trainer.errors import UserError
from gspo_trainer.types import ONLY_TASK, Prompt

MAX_HOLDOUT_SHARE_PROMPTS = 1000  # the most that `data.holdout` takes when it is a share
UNSCORABLE_ROWS_SHOWN = 3
UNSCORABLE_ADVICE = "Check data.answer_column, or choose another reward."
# An evaluation reads the training data only if it needs a share of it. A task that is only evaluated has none.
Purpose = Literal["training", "evaluation", "evaluation only"]
Note = Callable[[str], None]  # tells the user


@dataclass(frozen=True)
class Prompts:
    """The prompts of some of a table's rows. A row is read and tokenized only when it is asked for."""

    scan: Scan
    rows: np.ndarray  # the indices of the table's rows that are in use
    corrections: tuple[str, ...] = ()  # each way in which an earlier release made other prompts of the same rows
    task: str = ONLY_TASK

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self.rows[index])
        try:
            prompt = self.scan.reader.prompt(self.scan.table[row], self.scan.table.folder_of(row))
            marks = marks_of(self.scan.keys[row : row + 1]).tolist()
            return replace(prompt, row_index=row, task=self.task, marks=marks)
        except BadRow as error:
            raise UserError(f"{self.scan.table.place(row)}: {error}") from None

    def drawn_at(self, seed: int, stream: int, position: int) -> int:
        """The index of the prompt at a position in an endless stream of shuffled epochs."""
        epoch, offset = divmod(position, len(self))
        return int(epoch_order(seed, stream, epoch, len(self))[offset])

    def where(self, chosen: np.ndarray | slice) -> "Prompts":
        """Select some of the prompts, by a mask, indices or a slice."""
        return replace(self, rows=self.rows[chosen])

    def fixed_sample(self, count: int | None) -> "Prompts":
        """Chosen by their hashes, because a file may be sorted by its labels. Copies of a prompt come last."""
        _, firsts = np.unique(self.scan.hashes[self.rows], return_index=True)
        order = np.concatenate([firsts, np.setdiff1d(np.arange(len(self)), firsts)])
        return self.where(np.sort(order[:count]))

    @property
    def keys(self) -> np.ndarray:
        """By which each prompt is known in any spelling."""
        return self.scan.keys[self.rows]

    def fingerprint(self) -> str:
        """Hash the prompts in their order, so that a resumed run can tell whether its data has changed."""
        return hashlib.sha256(self.scan.hashes[self.rows].tobytes()).hexdigest()

    def rows_fingerprint(self) -> str:
        """Hash what `fingerprint` leaves out: the answers, the rewards' other columns, the roles and the tools."""
        return hashlib.sha256(self.scan.checksums[self.rows].tobytes()).hexdigest()


Splits = Mapping[str, tuple[Prompts, Prompts]]  # each task's training and held-out prompts


def load_prompts(
    reader: RowReader,
    token_limit: int | None,
    check_row: Callable[[Row], None],
    note: Note,
    max_unscorable: float = 0.5,
    reward_columns: Collection[str] | None = None,
    purpose: Purpose = "training",
    made: tuple[Table | None, Table | None] = (None, None),
) -> tuple[Prompts, Prompts]:
    """Load the training and the held-out prompts. Every row is checked, and long or unscorable ones are dropped.

    `check_row` raises `Unscorable` for a row to drop, and `max_unscorable` is the largest share of a table that may
    be. `reward_columns` are those that `rows_fingerprint` covers beside the answer; None means all. `made` has the
    rows of `data.path` and of `data.eval_path`, where code has made them.
    """
    config = reader.config
    for warning in reader.template.warnings():
        note(warning)

    def read(path: str | list[str] | None, split: str | None, is_eval_path: bool = False) -> Scan:
        table = made[is_eval_path] or _open_split(config, path, split)
        for text in table.notes:
            note(text)
        scan = scan_table(table, reader, token_limit, check_row, reward_columns)
        report_remarks(scan, note)
        _require_mostly_scorable(scan, max_unscorable)
        return scan

    if not (config.path or config.eval_path):  # a warm start alone
        none = Prompts(scan_table(RowsTable(name="", rows=[]), reader, None, check_row, ()), np.arange(0))
        return none, none
    if not _needs_training_rows(config, purpose):
        held_out = read(config.eval_path or config.path, _held_out_split(config), bool(config.eval_path))
        prompts = _usable(held_out, np.arange(len(held_out.hashes)), "held-out", note)
        return prompts.where(slice(0)), prompts

    train = read(config.path, config.split)
    if config.eval_path or (config.eval_split and train.table.has_splits):
        held_out = read(config.eval_path or config.path, config.eval_split, bool(config.eval_path))
        train_rows, held_out_rows = np.arange(len(train.hashes)), np.arange(len(held_out.hashes))
    else:
        if config.eval_split:
            note(f"{train.table.name} has no splits, so data.holdout applies instead of data.eval_split.")
        held_out = train
        # Split before dropping, so that every model is evaluated on the same prompts.
        train_rows, held_out_rows = _split_rows(train, config.holdout)
    _require_some_usable(train, train_rows)
    return _usable(train, train_rows, "training", note), _usable(held_out, held_out_rows, "held-out", note)


def keep_apart(splits: Splits, past: Past, note: Note) -> Splits:
    """What the weights have trained on leaves the held-out prompts. The rest of those then leave training."""
    trained = np.concatenate([np.array(past.marks, np.uint64), *_unrecorded_marks(splits, past)])
    held_out = {}
    for name, (_, prompts) in splits.items():
        held_out[name] = prompts.where(~is_marked(prompts.keys, trained))
        if dropped := len(prompts) - len(held_out[name]):
            reason = "are left out, because these weights have trained on them"
            note(about_task(name, f"{dropped:,} of {len(prompts):,} held-out prompts {reason}."))

    marks = np.concatenate([marks_of(prompts.keys) for prompts in held_out.values()])
    result = {}
    for name, (training, _) in splits.items():
        leaks = is_marked(training.keys, marks)
        for other, (its_training, _) in splits.items():  # another task may make quite another prompt of the same row
            if held_out[other].scan is its_training.scan and _source(its_training) == _source(training):
                leaks |= np.isin(training.rows, held_out[other].rows)
        if leaks.any():
            if leaks.all():
                advice = "Hold out other data, or none with data.holdout=0."
                raise UserError(about_task(name, f"Every training prompt is also held out. {advice}"))
            first = training.scan.table.place(int(training.rows[leaks][0]))
            count = f"{leaks.sum():,} of {len(training):,}"
            if not is_generator(training.scan.reader.config.path):  # whose rows here are only a sample
                note(about_task(name, f"Dropped {count} training prompts that are also held out (first: {first})."))
        result[name] = training.where(~leaks), held_out[name]
    return result


@lru_cache(maxsize=64)  # for every task of a mixture
def epoch_order(seed: int, stream: int, epoch: int, size: int) -> np.ndarray:
    """The indices of one shuffled epoch."""
    return np.random.default_rng([seed, stream, epoch]).permutation(size)


def _needs_training_rows(config: DataConfig, purpose: Purpose) -> bool:
    if purpose != "evaluation":
        return purpose == "training"
    if config.eval_path:
        return False
    return not (config.eval_split and _open_split(config, config.path, config.eval_split).has_splits)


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


def report_remarks(scan: Scan, note: Note) -> None:
    """Tell the user of rows that can be used, but perhaps not as they were meant."""
    for remark, rows in scan.remarks.items():
        if remark.note:
            which = f"{len(rows):,} of {_count_rows(len(scan.hashes))} (first: {scan.table.place(int(rows[0]))})"
            note(remark.note.replace("<rows>", which))


def _require_mostly_scorable(scan: Scan, max_unscorable: float) -> None:
    all_rows = _count_rows(len(scan.hashes))
    if len(scan.unscorable) > max_unscorable * len(scan.hashes):
        headline = f"No reward can score {len(scan.unscorable):,} of the {all_rows} of {scan.table.name}:"
        raise UserError(f"{headline}{_why_unscorable(scan, scan.unscorable)}\n{UNSCORABLE_ADVICE}")


def _split_rows(scan: Scan, holdout: float) -> tuple[np.ndarray, np.ndarray]:
    """The training rows, and one row of each prompt with the lowest hashes: no seed or row order changes the choice."""
    # Where most rows only look different, as by an unread id, a share of the rows would be most of the prompts.
    same = identities(scan.keys)
    hashes = same if 2 * len(np.unique(same)) <= len(np.unique(scan.hashes)) else scan.hashes
    _, first_rows = np.unique(hashes, return_index=True)
    count = int(holdout if holdout >= 1 else min(holdout * len(first_rows), MAX_HOLDOUT_SHARE_PROMPTS))
    if count >= len(first_rows):
        raise UserError(f"data.holdout={count} leaves none of the {len(first_rows)} different prompts to train on.")
    # Every copy of a held-out prompt has a hash below that of the first prompt that stays.
    return np.flatnonzero(hashes >= hashes[first_rows[count]]), first_rows[:count]


def _require_some_usable(scan: Scan, rows: np.ndarray) -> None:
    small = _without(rows, scan.too_large)
    if not len(small):
        first = scan.table.place(int(rows[0]))
        raise UserError(f"Every training prompt is over the limit of {MAX_PROMPT_BYTES:,} bytes (first: {first}).")
    short = _without(small, scan.too_long)
    if not len(short):
        raise UserError(
            f"Every training prompt is over {scan.token_limit} tokens, the limit that data.max_prompt_tokens, "
            "rollout.max_new_tokens and the model's context leave."
        )
    if not len(_without(short, scan.unscorable)):
        reasons = _why_unscorable(scan, short)
        raise UserError(f"No reward can score any training prompt that fits:{reasons}\n{UNSCORABLE_ADVICE}")


def _usable(scan: Scan, rows: np.ndarray, kind: str, note: Note) -> Prompts:
    """The prompts of these rows, less the long and the unscorable ones. `kind` names them in notes."""
    total = len(rows)
    corrections = []
    for remark, remarked_rows in scan.remarks.items():
        if remark.correction and (count := len(_among(rows, remarked_rows))):
            corrections.append(remark.correction.replace("<rows>", _count_rows(count)))

    too_large, too_long = _among(rows, scan.too_large), _among(rows, scan.too_long)
    for dropped, limit in ((too_large, f"{MAX_PROMPT_BYTES:,} bytes"), (too_long, f"{scan.token_limit} tokens")):
        if len(dropped):
            first = scan.table.place(int(dropped[0]))
            note(f"Dropped {len(dropped)} of {total} {kind} prompts that are over {limit} (first: {first}).")
            rows = _without(rows, dropped)
    if len(too_large) and scan.token_limit is None:
        corrections.append(f"prompts over {MAX_PROMPT_BYTES:,} bytes are dropped in {_count_rows(len(too_large))}")

    unscorable = _among(rows, scan.unscorable)
    if count := len(unscorable):
        note(f"Dropped {count} of {total} {kind} prompts that no reward can score:{_why_unscorable(scan, unscorable)}")
        corrections.append(f"{_count_rows(count)} that no reward can score {'is' if count == 1 else 'are'} dropped")
        rows = _without(rows, unscorable)
    return Prompts(scan, rows, tuple(corrections))


def _why_unscorable(scan: Scan, rows: np.ndarray) -> str:
    """A line for each of the first of these rows. They are checked again, so that the scan need keep no reasons."""
    lines = ""
    for row in rows[:UNSCORABLE_ROWS_SHOWN].tolist():
        try:
            scan.check_row(scan.reader.with_answer(scan.table[row]))
        except Unscorable as reason:
            lines += f"\n  {scan.table.place(row)}: {reason}"
    return lines


def _unrecorded_marks(splits: Splits, past: Past) -> list[np.ndarray]:
    """Steps that kept no record may have trained on any of their data, so a share of it is safe only if unchanged."""
    marks = []
    for name, (training, held_out) in splits.items():
        has_a_share = len(training) and len(held_out) and held_out.scan is training.scan
        if training.fingerprint() in past.unrecorded_fingerprints:
            marks.append(marks_of(training.keys))
        elif has_a_share and training.scan.reader.config.path in past.unrecorded_paths:
            problem = (
                "The run has no record of the prompts that it trained on, and its data or data.holdout has changed, so "
                "it may have trained on those that would be held out. Restore them, or set data.eval_path."
            )
            raise UserError(about_task(name, problem))
    return marks


def _source(prompts: Prompts) -> tuple[object, ...]:
    data = prompts.scan.reader.config
    return data.path, data.subset, data.revision, data.split


def _among(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.sort(rows[np.isin(rows, chosen)])


def _without(rows: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    return rows[~np.isin(rows, dropped)]


def _count_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
