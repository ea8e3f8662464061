"""The figures of a rollout. docs/metrics.md defines each."""

import math
from collections.abc import Sequence
from statistics import pstdev

from gspo_trainer.types import Metrics, ScoredGroup, mean


def rollout_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for group in groups for score in group.scores]
    responses = [response for group in groups for response in group.responses]
    totals = [score.total for score in scores if score.total is not None]
    lengths = [len(response.ids) for response in responses]
    extras = sorted({name for score in scores for name in score.extras})
    return {
        "reward/mean": mean(totals),
        "reward/std": pstdev(totals) if totals else None,
        "reward/flat_share": mean(group.flat for group in groups),
        "reward/unscored_share": 1 - len(totals) / len(scores),
        **{f"rewards/{name}": mean(score.parts[name] for score in scores) for name in scores[0].parts},
        **{f"rewards/{name}": mean(score.extras.get(name) for score in scores) for name in extras},
        "length/mean": mean(lengths),
        "length/max": max(lengths),
        "length/truncated_share": mean(response.truncated for response in responses),
        "policy/entropy": -math.fsum(sum(response.sampler_logprobs) for response in responses) / sum(lengths),
    }
