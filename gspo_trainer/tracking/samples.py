"""Scored groups as rows of samples.jsonl and eval_samples.jsonl."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.rollout.evaluation import counted_scores
from gspo_trainer.types import SampleRow, ScoredGroup, Segment, Step, mean

HELD_OUT_PROMPTS_SHOWN = 16


def training_rows(step: Step, minibatches: int) -> list[SampleRow]:
    """A row for each response that the step trained on."""
    rows = []
    for minibatch, members in enumerate(minibatch_ranges(len(step.groups), minibatches)):
        for index in members:
            place = {"group": index, "minibatch": minibatch}
            weights_step = step.groups[index].responses[0].weights_step
            for sample, advantage in enumerate(step.advantages[index]):
                row = sample_row(step.groups[index], sample)
                rows.append({**place, **row, "advantage": advantage, "weights_step": weights_step})
    return rows


def held_out_rows(groups: Sequence[ScoredGroup]) -> list[SampleRow]:
    """A row for the first response to each of the first few held-out prompts. Several tasks share those evenly."""
    tasks = {group.prompt.task for group in groups}
    each = max(HELD_OUT_PROMPTS_SHOWN // len(tasks), 1)
    seen: Counter[str] = Counter()
    rows = []
    for index, group in enumerate(groups):
        seen[group.prompt.task] += 1
        if seen[group.prompt.task] <= each:
            rows.append({"group": index, **sample_row(group, 0)})
    return rows


def every_row(groups: Sequence[ScoredGroup]) -> Iterator[SampleRow]:
    """A row for each response of an evaluation."""
    for index, group in enumerate(groups):
        for sample in range(len(group.episodes)):
            yield {"group": index, "sample": sample, **sample_row(group, sample)}


def rewards_by_prompt(groups: Sequence[ScoredGroup]) -> dict[str, float]:
    """Each prompt's mean reward, under `TASK:DIGEST`. The digest is its row's, so two runs can be paired."""
    rewards = {}
    seen: Counter[str] = Counter()
    for group, scores in zip(groups, counted_scores(groups), strict=True):
        row = json.dumps([group.prompt.task, group.prompt.row], default=str)
        seen[row] += 1  # for an environment, equal rows are different tasks
        digest = hashlib.sha256(f"{seen[row]} {row}".encode()).hexdigest()[:12]
        rewards[f"{group.prompt.task}:{digest}"] = mean(score.total for score in scores) or 0.0
    return rewards


def sample_row(group: ScoredGroup, sample: int) -> SampleRow:
    """What every log has of one of the group's episodes."""
    episode = group.episodes[sample]
    score = group.scores[sample]
    first, *later = episode.segments
    row: SampleRow = {
        "row": group.prompt.row_index,
        "prompt": group.prompt.content,
        "answer": group.prompt.row.get("answer"),
        "completion": episode.completion,
        "prompt_ids": first.prompt_ids,
        "completion_ids": first.response.ids,
        "finish_reason": "length" if episode.truncated else "stop",
        "reward": score.total,
        "rewards": score.parts,
    }
    if group.prompt.task:
        row["task"] = group.prompt.task
    if score.extras:
        row["extras"] = score.extras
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
