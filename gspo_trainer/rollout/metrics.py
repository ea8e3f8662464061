"""The figures of a rollout. docs/metrics.md defines each."""

import math
from collections.abc import Sequence
from statistics import pstdev

from gspo_trainer.types import Metrics, Response, ScoredGroup, mean, responses_in


def rollout_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """Rewards, lengths and entropy, over all the responses of the groups."""
    return _reward_metrics(groups) | _response_metrics(responses_in(groups))


def _reward_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for group in groups for score in group.scores]
    totals = [score.total for score in scores if score.total is not None]
    metrics: Metrics = {
        "reward/mean": mean(totals),
        "reward/std": pstdev(totals) if totals else None,
        "reward/flat_share": mean(group.flat for group in groups),
        "reward/unscored_share": 1 - len(totals) / len(scores),
    }
    for name in scores[0].parts:
        metrics[f"rewards/{name}"] = mean(score.parts[name] for score in scores)
    for name in sorted({name for score in scores for name in score.extras}):
        metrics[f"rewards/{name}"] = mean(score.extras.get(name) for score in scores)
    return metrics


def _response_metrics(responses: Sequence[Response]) -> Metrics:
    lengths = [response.sampled_count for response in responses]
    total_logprob = math.fsum(sum(response.sampler_logprobs) for response in responses)
    return {
        "length/mean": mean(lengths),
        "length/max": max(lengths),
        "length/truncated_share": mean(response.truncated for response in responses),
        "policy/entropy": -total_logprob / sum(lengths),
    }
