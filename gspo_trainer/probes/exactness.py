"""On the user's own model and responses: the gradient against the closed form, and the sampler against the trainer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.metrics import MetricSums, gap_metrics, gap_sums, total
from gspo_trainer.model.policy import FastPaths
from gspo_trainer.types import Group, Metrics, MicroBatch, Subgroup, responses_in

CLIP = 0.2  # wide, so that rounding cannot decide a clip
Case = tuple[float, float]  # a response's advantage, and its log-ratio
# The second and the fifth are clipped.
CASES = [(1.0, 0.0), (0.7, 0.5), (-0.5, 0.5), (0.4, -0.5), (-0.8, -0.5), (-0.3, 0.1)]


def gradient_error(learner: Learner, groups: Sequence[Group]) -> float:
    """|fast - closed form| / |closed form| over all trained weights. All ranks call this with the same groups.

    The advantages and old log-probs are made up, so that it works on flat groups and covers both clips.
    """
    subgroups = []
    for group in groups[:2]:
        segments = [episode.segments[0] for episode in group.episodes]
        prompt = segments[0].prompt
        subgroups.append(Subgroup(prompt, [segment.response for segment in segments if segment.prompt == prompt][:3]))
    cases = list(islice(cycle(CASES), len(responses_in(subgroups))))
    weight = min(learner.optimizer.counters.loss_scale, 256.0) / len(cases)

    old_logprobs = _add_closed_form_gradient(learner, subgroups, cases, weight)
    expected = _gradient_norm(learner)

    # The learner descends on -J, so what it adds cancels dJ. No second copy of the gradient is needed.
    advantages = [advantage for advantage, _ in cases]
    ones = [1.0] * len(cases)
    batch = MicroBatch(subgroups, advantages, ones, ones, per_token={"old_logprobs": old_logprobs})
    objective_alone = replace(learner, config=GspoConfig(clip_low=CLIP, clip_high=CLIP))
    objective_alone.train_on(batch, weight)
    error = _gradient_norm(learner) / expected
    learner.policy.zero_grad()
    return error


@torch.no_grad()
def sampler_gaps(learner: Learner, groups: Sequence[Group]) -> Metrics:
    """The sampler's gap over every response, where a step measures only some of those that get a pass."""

    def gap_of(batch: MicroBatch) -> MetricSums:
        return gap_sums(batch.holding(old_logprobs=learner.policy(batch.subgroups, learner.temperature)))

    own = total(learner.passes.run(learner.passes.planned_as_one(groups), gap_of))
    return gap_metrics(total(learner.ranks.all_gather(own)))


def _add_closed_form_gradient(learner: Learner, subgroups: list[Subgroup], cases: list[Case], weight: float) -> Tensor:
    """One response at a time, through the model's own forward. Returns the old log-probs that the cases imply."""
    policy = learner.policy
    singles = [Subgroup(subgroup.prompt, [response]) for subgroup in subgroups for response in subgroup.responses]
    old_logprobs = []
    fast = policy.fast_paths
    policy.use(FastPaths())
    try:
        for single, (advantage, log_ratio) in zip(singles, cases, strict=True):
            logprobs = policy([single], learner.temperature)[0]
            old_logprobs.append(logprobs.detach() - log_ratio)
            ratio = math.exp(log_ratio)
            unclipped = ratio <= 1 + CLIP if advantage > 0 else ratio >= 1 - CLIP
            (unclipped * advantage * ratio * logprobs.mean() * weight).backward()
    finally:
        policy.use(fast)
    return pad_sequence(old_logprobs, batch_first=True)


def _gradient_norm(learner: Learner) -> float:
    weights = learner.optimizer.weights.values()
    return learner.ranks.norm([weight.grad for weight in weights if weight.grad is not None])
