"""Scored groups as rows of samples.jsonl and eval_samples.jsonl."""

from collections.abc import Sequence

from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.types import SampleRow, ScoredGroup

HELD_OUT_PROMPTS_SHOWN = 16


def training_rows(
    groups: Sequence[ScoredGroup], advantages: Sequence[Sequence[float]], minibatches: int
) -> list[SampleRow]:
    return [
        {"group": index, "minibatch": minibatch, **_row(groups[index], sample), "advantage": advantage}
        for minibatch, members in enumerate(minibatch_ranges(len(groups), minibatches))
        for index in members
        for sample, advantage in enumerate(advantages[index])
    ]


def held_out_rows(groups: Sequence[ScoredGroup]) -> list[SampleRow]:
    return [{"group": index, **_row(group, 0)} for index, group in enumerate(groups[:HELD_OUT_PROMPTS_SHOWN])]


def _row(group: ScoredGroup, sample: int) -> SampleRow:
    response, score = group.responses[sample], group.scores[sample]
    return {
        "prompt": group.prompt.content,
        "completion": group.completions[sample],
        "prompt_ids": group.prompt.ids,
        "completion_ids": response.ids,
        "finish_reason": "length" if response.truncated else "stop",
        "reward": score.total,
        "rewards": score.parts,
    }
