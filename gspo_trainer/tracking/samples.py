"""Scored groups as rows of samples.jsonl and eval_samples.jsonl."""

from collections.abc import Sequence

from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.types import SampleRow, ScoredGroup, Segment, Step

HELD_OUT_PROMPTS_SHOWN = 16


def training_rows(step: Step, minibatches: int) -> list[SampleRow]:
    """A row for each response that the step trained on."""
    rows = []
    for minibatch, members in enumerate(minibatch_ranges(len(step.groups), minibatches)):
        for index in members:
            for sample, advantage in enumerate(step.advantages[index]):
                row = sample_row(step.groups[index], sample)
                rows.append({"group": index, "minibatch": minibatch, **row, "advantage": advantage})
    return rows


def held_out_rows(groups: Sequence[ScoredGroup]) -> list[SampleRow]:
    """A row for the first response to each of the first few held-out prompts."""
    return [{"group": index, **sample_row(group, 0)} for index, group in enumerate(groups[:HELD_OUT_PROMPTS_SHOWN])]


def sample_row(group: ScoredGroup, sample: int) -> SampleRow:
    """What every log has of one of the group's episodes."""
    episode = group.episodes[sample]
    score = group.scores[sample]
    first, *later = episode.segments
    row: SampleRow = {
        "prompt": group.prompt.content,
        "completion": episode.completion,
        "prompt_ids": first.prompt_ids,
        "completion_ids": first.response.ids,
        "finish_reason": "length" if episode.truncated else "stop",
        "reward": score.total,
        "rewards": score.parts,
    }
    if score.unscored_because:
        row["unscored_because"] = score.unscored_because
    if score.outcomes:
        row["outcomes"] = score.outcomes
    if episode.dialogue or not all(first.response.sampled):
        row |= _sequence(first)
    if episode.dialogue:
        row |= {"messages": episode.dialogue.messages, "prompt_messages": episode.dialogue.opening}
    if later:
        row["later_sequences"] = list(map(_sequence, later))
    return row


def _sequence(segment: Segment) -> SampleRow:
    sampled = list(map(int, segment.response.sampled))
    return {"prompt_ids": segment.prompt_ids, "completion_ids": segment.response.ids, "sampled": sampled}
