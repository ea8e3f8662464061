"""Splits groups by their task and by verl's `data_source`, for the figures of each."""

from collections import defaultdict
from collections.abc import Sequence

from gspo_trainer.types import Prompt, ScoredGroup


def splits(groups: Sequence[ScoredGroup]) -> dict[str, list[ScoredGroup]]:
    """The groups of each task, and of each source within a task, as `TASK/SOURCE`. A plain run has none."""
    by_name = defaultdict(list)
    for group in groups:
        for name in _split_names(group.prompt):
            by_name[name].append(group)
    return dict(sorted(by_name.items()))


def _split_names(prompt: Prompt) -> list[str]:
    source = prompt.row.get("data_source")
    if not (source and isinstance(source, str)):
        return [prompt.task] if prompt.task else []
    if prompt.task:
        return [prompt.task, f"{prompt.task}/{source}"]
    return [source]
