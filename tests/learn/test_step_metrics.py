"""A step's metrics, on cases small enough to work out by hand."""

import math

import pytest
import torch
from rig import DEVICE, group

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Clip, gspo
from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.learn.metrics import MetricSums, objective_sums, total, update_metrics
from gspo_trainer.rollout.metrics import rollout_metrics
from gspo_trainer.types import Response, Score, ScoredGroup


def responses(*lengths):
    return [Response.all_sampled([5] * n, [-float(n)] * n, "length" if n == 4 else "stop") for n in lengths]


def test_rollout_metrics_leave_out_unscored_responses_and_weigh_entropy_by_token():
    def score(total):
        return Score(total, {"sum": total}, "it returned None" if total is None else None)

    groups = [
        ScoredGroup(**vars(group([1], responses(*lengths))), scores=list(map(score, totals)))
        for lengths, totals in [((1, 4), (1.0, 0.0)), ((2, 1), (0.5, None))]
    ]
    assert rollout_metrics(groups) == pytest.approx(
        {
            "reward/mean": 0.5,
            "reward/std": math.sqrt(0.5 / 3),
            "reward/flat_share": 0.5,
            "reward/unscored_share": 0.25,
            "rewards/sum": 0.5,
            "length/mean": 2,
            "length/max": 4,
            "length/truncated_share": 0.25,
            "policy/entropy": (1 + 16 + 4 + 1) / 8,
        }
    )


def test_update_metrics_combine_over_ranks_and_count_skipped_responses():
    sums = [MetricSums()]  # of a rank that had no pass
    for length, ratio, advantage in [(1, 2.0, 1.0), (3, 0.5, 1.0)]:
        logprobs = torch.full((1, length), math.log(ratio), device=DEVICE)
        mask = torch.ones_like(logprobs).bool()
        terms = gspo(logprobs, 0 * logprobs, logprobs.new_tensor([advantage]), mask, Clip(0.1, 0.1))
        sums.append(objective_sums(-terms.objective.sum(), terms, logprobs, mask, torch.ones(len(mask))))

    metrics = update_metrics(total(sums), [Minibatch([], size=4, tokens=8)], GspoConfig(), [3.0, None], False)

    assert metrics == pytest.approx(
        {
            "loss": -(1.1 + 0.5) / 4,
            "clip/low": 0,
            "clip/high": 1 / 4,
            "clip/tokens": 1 / 8,
            "ratio/mean": 1.25,
            "ratio/min": 0.5,
            "ratio/max": 2,
            "ratio/log_rms": math.log(2),
            "sampler/gap": None,
            "sampler/gap_max": None,
            "sampler/sequence_gap": None,
            "optim/grad_norm": 3,
            "optim/skipped": 1,
            "tokens/trained": 4,
        }
    )
