"""Held out means never trained on: the one place that keeps the two apart, for training and for `gspo-eval`."""

from collections.abc import Callable, Mapping

import numpy as np

from gspo_trainer.config.tasks import about_task
from gspo_trainer.data.identity import Past, is_marked, joined_marks, marks_of
from gspo_trainer.data.prompts import Prompts
from gspo_trainer.errors import UserError

Splits = Mapping[str, tuple[Prompts, Prompts]]  # each task's training and held-out prompts


def separated(splits: Splits, past: Past, note: Callable[[str], None]) -> Splits:
    """What the weights have trained on leaves the held-out prompts. The rest of those then leave training."""
    trained = joined_marks([np.array(past.marks, np.uint64), *_unrecorded_marks(splits, past)])
    held_out = {}
    for name, (_, prompts) in splits.items():
        held_out[name] = prompts.where(~is_marked(prompts.keys, trained))
        if dropped := len(prompts) - len(held_out[name]):
            reason = "are left out, because these weights have trained on them"
            note(about_task(name, f"{dropped:,} of {len(prompts):,} held-out prompts {reason}."))

    marks = joined_marks(marks_of(prompts.keys) for prompts in held_out.values())
    result = {}
    for name, (training, _) in splits.items():
        leaks = is_marked(training.keys, marks)
        for other, (its_training, _) in splits.items():  # another task may make quite another prompt of the same row
            if held_out[other].table is its_training.table and _source(its_training) == _source(training):
                leaks |= np.isin(training.rows, held_out[other].rows)
        if leaks.any():
            if leaks.all():
                advice = "Hold out other data, or none with data.holdout=0."
                raise UserError(about_task(name, f"Every training prompt is also held out. {advice}"))
            first = training.table.place(int(training.rows[leaks][0]))
            count = f"{leaks.sum():,} of {len(training):,}"
            note(about_task(name, f"Dropped {count} training prompts that are also held out (first: {first})."))
        result[name] = training.where(~leaks), held_out[name]
    return result


def seeded_sample(prompts: Prompts, count: int | None) -> Prompts:
    """Chosen by their hashes, because a file may be sorted by its labels. Copies of a prompt come last."""
    _, firsts = np.unique(prompts.hashes, return_index=True)
    order = np.concatenate([firsts, np.setdiff1d(np.arange(len(prompts)), firsts)])
    return prompts.where(np.sort(order[:count]))


def _unrecorded_marks(splits: Splits, past: Past) -> list[np.ndarray]:
    """Steps that kept no record may have trained on any of their data, so a share of it is safe only if unchanged."""
    marks = []
    for name, (training, held_out) in splits.items():
        has_a_share = len(training) and len(held_out) and held_out.table is training.table
        if training.fingerprint() in past.unrecorded_fingerprints:
            marks.append(marks_of(training.keys))
        elif has_a_share and training.reader.config.path in past.unrecorded_paths:
            problem = (
                "The run has no record of the prompts that it trained on, and its data or data.holdout has changed, so "
                "it may have trained on those that would be held out. Restore them, or set data.eval_path."
            )
            raise UserError(about_task(name, problem))
    return marks


def _source(prompts: Prompts) -> tuple[object, ...]:
    data = prompts.reader.config
    return data.path, data.subset, data.revision, data.split
