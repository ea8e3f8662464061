"""Scored groups as rows of samples.jsonl and eval_samples.jsonl."""

from collections.abc import Sequence

from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.types import SampleRow, ScoredGroup, Step

HELD_OUT_PROMPTS_SHOWN = 16


def training_rows(step: Step, minibatches: int) -> list[SampleRow]:
    """A row for each response that the step trained on."""
    rows = []
    for minibatch, members in enumerate(minibatch_ranges(len(step.groups), minibatches)):
        for index in members:
            for sample, advantage in enumerate(step.advantages[index]):
                row = _row(step.groups[index], sample)
                rows.append({"group": index, "minibatch": minibatch, **row, "advantage": advantage})
    return rows


def held_out_rows(groups: Sequence[ScoredGroup]) -> list[SampleRow]:
    """A row for the first response to each of the first few held-out prompts."""
    return [{"group": index, **_row(group, 0)} for index, group in enumerate(groups[:HELD_OUT_PROMPTS_SHOWN])]


def _row(group: ScoredGroup, sample: int) -> SampleRow:
    response = group.responses[sample]
    score = group.scores[sample]
    row = {
        "prompt": group.prompt.content,
        "completion": group.completions[sample],
        "prompt_ids": group.prompt.ids,
        "completion_ids": response.ids,
        "finish_reason": response.finish_reason,
        "reward": score.total,
        "rewards": score.parts,
    }
    if score.unscored_because:
        row["unscored_because"] = score.unscored_because
    if not all(response.sampled):
        row["sampled"] = list(map(int, response.sampled))
    return row
