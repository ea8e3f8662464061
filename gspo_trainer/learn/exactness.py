"""On the user's own model and responses: the gradient against the closed form, and the sampler against the trainer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.tally import UpdateTally
from gspo_trainer.model.policy import Shortcuts
from gspo_trainer.types import Group, Metrics, MicroBatch, Subgroup

# Wide, so that rounding cannot decide a clip. Each case is (A, log s); the second and fifth are clipped.
CLIP = 0.2
CASES = [(1.0, 0.0), (0.7, 0.5), (-0.5, 0.5), (0.4, -0.5), (-0.8, -0.5), (-0.3, 0.1)]


def gradient_error(learner: Learner, groups: Sequence[Group]) -> float:
    """|fast - closed form| / |closed form| over all trained weights. All ranks call this with the same groups.

    The advantages and old log-probs are made up, so that it works on flat groups and covers both clips.
    """
    policy, temperature = learner.policy, learner.temperature
    subgroups = [Subgroup(group.prompt.ids, group.responses[:3]) for group in groups[:2]]
    singles = [Subgroup(subgroup.prompt_ids, [response]) for subgroup in subgroups for response in subgroup.responses]
    cases = [case for case, _ in zip(cycle(CASES), singles, strict=False)]
    scale = min(learner.optimizer.counters.loss_scale, 256.0)

    fast, olds = policy.shortcuts, []
    policy.use(Shortcuts())
    try:
        for single, (advantage, log_ratio) in zip(singles, cases, strict=True):
            logprobs = policy([single], temperature)[0]
            olds.append(logprobs.detach() - log_ratio)
            ratio = torch.tensor(log_ratio).exp().item()
            indicator = (advantage > 0 and ratio <= 1 + CLIP) or (advantage < 0 and ratio >= 1 - CLIP)
            (indicator * advantage * ratio * logprobs.mean() * (scale / len(singles))).backward()
    finally:
        policy.use(fast)
    expected = _gradient_norm(learner)

    # The learner descends on -J, so what it adds cancels dJ. No second copy of the gradient is needed.
    old_logprobs = torch.nn.utils.rnn.pad_sequence(olds, batch_first=True)
    batch = MicroBatch(subgroups, [advantage for advantage, _ in cases], old_logprobs=old_logprobs)
    bare = replace(learner, config=GspoConfig(clip_low=CLIP, clip_high=CLIP))
    bare.train_on(batch, scale / len(singles), UpdateTally())
    error = _gradient_norm(learner) / expected
    policy.zero_grad()
    return error


def _gradient_norm(learner: Learner) -> float:
    return learner.ranks.norm([weight.grad for weight in learner.optimizer.weights.values() if weight.grad is not None])


@torch.no_grad()
def sampler_gaps(learner: Learner, groups: Sequence[Group]) -> Metrics:
    """Over every response, where a step measures only some of those that get a pass."""
    batcher = replace(learner.passes.batcher, minibatches=1, skip_zero_advantage=False)
    (everything,) = batcher.plan(groups, [[0.0] * len(group.responses) for group in groups])
    tally = UpdateTally()
    for batch in everything.micro_batches:
        batch.old_logprobs = learner.policy(batch.subgroups, learner.temperature)
        tally.add_sampler_gap(batch)
    return UpdateTally.total(learner.ranks.gather(tally)).sampler_gaps()
