"""The size of a step, and the learning rate: its schedule, and `optim.lr=auto`, which aims at `optim.target_kl`.

The size is the KL from the old policy to the new one, per sampled token, on a few of the step's responses. Whole
distributions are compared. The sampled tokens alone would give a far noisier estimate, and a biased one, because the
step has trained on them. A small step's KL grows as the square of the rate, and every correction follows from that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gspo_trainer.config.schema import OptimConfig, share_of
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.tree import common_prefix
from gspo_trainer.types import Episode, Group, MicroBatch, Segment

SHARE_OF_TOKENS = 1 / 12  # of the step's, that the probe's passes take
MOST_RESPONSES = 16
MOST_POSITIONS = 512  # each has a whole vocabulary of logits
LIKELIEST = 256  # tokens that are compared one by one. The others count as one token

LEAST_TARGET, MOST_TARGET = 1e-3, 0.02  # per token. Below the least, bf16's rounding would hide a step
# The default target by the responses' mean length, from sweeps. Any one of a long response's tokens can derail it.
TARGETS = {5: MOST_TARGET, 12: 0.008, 50: 0.008, 100: LEAST_TARGET}

LEAST_MOVE, MOST_MOVE = 1e-8, 1e-2  # of the weights during the search, as a root mean square
LEAST_GROWTH, MOST_GROWTH = 3, 10  # from one trial to the next
GROWTH_PAST_TARGET = 2  # while rounding may still explain the KL
ABOVE_NOISE = 1.5  # times the first trial's KL, which is rounding alone
STEEPER_THAN_SQUARE = 2.3
BEYOND_ROUNDING = 0.1  # a KL that no precision gives by itself
UPDATES_EXPONENT = 0.75  # n updates go about n ** 0.75 times as far as the first, since they share its momentum
SETTLING_STEPS, CHANCES = 3, 8  # so many steps may raise the rate, among the first so many
MOST_RISE, MOST_FALL = 2, 3  # after one step
TOO_LARGE = 3  # times the target. The KL of single steps varies by about this much


class KlProbe:
    """Made before a step's updates, it remembers the old policy. All ranks make it, and measure, together."""

    @torch.no_grad()
    def __init__(self, policy: Policy, passes: PassRunner, temperature: float, groups: Sequence[Group]) -> None:
        self._policy = policy
        self._passes = passes
        self._temperature = temperature
        self._minibatch = passes.planned_as_one(probe_groups(groups) if passes.ranks.is_main else [])
        self._likeliest: list[Tensor] = []  # for each of this rank's positions
        self._old: list[Tensor] = []
        for likeliest, old in passes.run(self._minibatch, self._old_distributions):
            self._likeliest += likeliest
            self._old += old

    @torch.no_grad()
    def kl(self) -> float:
        """From the old policy to the weights as they are now. It is infinite if they are broken."""
        by_position: list[float] = []

        def compare(batch: MicroBatch) -> None:
            new = self._distributions(batch)
            if len(new):
                own = slice(len(by_position), len(by_position) + len(new))
                new = _coarse(new, torch.stack(self._likeliest[own]))
                by_position.extend(_divergence(torch.stack(self._old[own]), new).tolist())

        self._passes.run(self._minibatch, compare, start_over=by_position.clear)
        values = [value for own in self._passes.ranks.all_gather(by_position) for value in own]
        kl = math.fsum(values) / max(len(values), 1)
        return math.inf if math.isnan(kl) else kl

    def _old_distributions(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        distributions = self._distributions(batch)
        likeliest = distributions.topk(min(LIKELIEST, distributions.shape[1] - 1)).indices
        return likeliest, _coarse(distributions, likeliest)

    def _distributions(self, batch: MicroBatch) -> Tensor:
        distributions = self._policy.distributions(batch.subgroups, self._temperature)
        return distributions[:0] if batch.filler else distributions


def probe_groups(groups: Sequence[Group]) -> list[Group]:
    """One response each from groups all over the step, flat or not, with only the positions to compare as sampled."""
    firsts = [group.episodes[0].segments[0] for group in groups]
    opening = common_prefix(firsts[0].prompt, firsts[-1].prompt)  # which a pass computes once
    prompt_tokens = sum(max(len(first.prompt.ids) - opening, 1) for first in firsts)
    step_tokens = prompt_tokens + sum(len(response.ids) for group in groups for response in group.responses)
    tokens_each = (prompt_tokens + sum(len(first.response.ids) for first in firsts)) / len(groups)
    wanted = min(math.ceil((SHARE_OF_TOKENS * step_tokens + opening) / tokens_each), MOST_RESPONSES, len(groups))
    chosen = [number * len(groups) // wanted for number in range(wanted)]

    stride = math.ceil(sum(firsts[index].response.sampled_count for index in chosen) / MOST_POSITIONS)
    position = count()
    probe = []
    for index in chosen:
        response = firsts[index].response
        response = replace(response, sampled=[each and next(position) % stride == 0 for each in response.sampled])
        if response.sampled_count:
            episode = Episode([Segment(firsts[index].prompt, response)], "", False)
            probe.append(Group(groups[index].prompt, [episode]))
    return probe


class Aim(NamedTuple):
    """What the search for a rate needs to know of a step."""

    target_kl: float
    updates: int
    measure_kl: Callable[[], float]


@dataclass(frozen=True)
class AutoRate:
    """What `optim.lr=auto` has found. A checkpoint holds these fields by name."""

    lr: float  # the peak of the schedule
    noise: float  # the KL that rounding alone gives
    settling_steps: int = SETTLING_STEPS  # how many more steps may raise the rate
    chances: int = CHANCES


def schedule_factor(config: OptimConfig, step: int, steps: int) -> float:
    """The share of the peak rate for `step`, counted from 1. A decay would reach 0 one step after the last."""
    warmup_steps = config.warmup_steps
    if config.warmup_ratio is not None:
        warmup_steps = share_of(steps, config.warmup_ratio)
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps - 1) / (steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]


def target_for(config: OptimConfig, response_tokens: float) -> float:
    """`optim.target_kl` as a number, for responses of this mean length."""
    if config.target_kl != "auto":
        return config.target_kl
    return float(np.interp(response_tokens, list(TARGETS), list(TARGETS.values())))


def search(kl_at: Callable[[float], float], direction_rms: float, target_kl: float, updates: int) -> AutoRate:
    """Try rates on the first update that has a gradient, from the smallest up. `kl_at` measures that one update."""
    lr, highest = LEAST_MOVE / direction_rms, MOST_MOVE / direction_rms
    trials = [(lr, kl_at(lr))]
    while lr < highest and not _is_enough(trials, target_kl):
        kl = trials[-1][1]
        is_past = kl > max(target_kl, ABOVE_NOISE * trials[0][1])
        growth = GROWTH_PAST_TARGET if is_past else _correction(kl, target_kl, LEAST_GROWTH, MOST_GROWTH)
        lr = min(lr * growth, highest)
        trials.append((lr, kl_at(lr)))
    lr, kl = [trials[0], *(trial for trial in trials if math.isfinite(trial[1]))][-1]
    noise = max(each_kl - kl * (each_lr / lr) ** 2 for each_lr, each_kl in trials if each_lr <= lr)
    power = 2.0
    if before := [(each_lr, each_kl) for each_lr, each_kl in trials if each_lr < lr and 0 < each_kl < kl]:
        power = math.log(kl / before[-1][1]) / math.log(lr / before[-1][0])
    if power > STEEPER_THAN_SQUARE and kl > target_kl:  # the square law would go back too far
        lr *= (target_kl / kl) ** (1 / power)
    else:
        lr *= _correction(kl, target_kl, 0, highest / lr)
    return AutoRate(_rounded(lr / updates**UPDATES_EXPONENT), noise)


def adjusted(rate: AutoRate, kl: float, target_kl: float, factor: float, live_share: float) -> AutoRate:
    """The rate after a step at `factor` times it, of whose updates `live_share` had a gradient."""
    kl -= rate.noise
    # A step is small for another reason than its rate if it was early in a warm-up, or mostly flat.
    if rate.settling_steps and rate.chances and factor >= 0.5:
        rate = replace(rate, chances=rate.chances - 1)
        if live_share > 0.5:
            correction = _correction(kl, target_kl * factor**2, 1 / MOST_FALL, MOST_RISE)
            return replace(rate, lr=_rounded(rate.lr * correction), settling_steps=rate.settling_steps - 1)
    return replace(rate, lr=_rounded(rate.lr * _correction(kl, TOO_LARGE * target_kl, 1 / MOST_FALL, 1)))


def _divergence(old: Tensor, new: Tensor) -> Tensor:
    """KL(old || new) for each row of log-probs, as a sum of terms that are not negative and so cannot cancel."""
    old, new = old.double(), new.double()
    terms = new.exp() - old.exp() * (1 + new - old)
    return torch.where(old.isneginf(), new.exp(), terms).clamp(min=0).sum(-1)


def _coarse(distributions: Tensor, likeliest: Tensor) -> Tensor:
    others = distributions.scatter(1, likeliest, -math.inf).logsumexp(1, keepdim=True)
    return torch.cat([distributions.gather(1, likeliest), others], 1)


def _is_enough(trials: Sequence[tuple[float, float]], target_kl: float) -> bool:
    """Whether the last KL is near the target and is the update's own. That of rounding grows at most as the rate."""
    kl = trials[-1][1]
    if kl < target_kl / LEAST_GROWTH:
        return False
    pairs = list(pairwise(trials))[-2:]
    steep = [0 < low_kl * (high / low) ** 1.3 < high_kl for (low, low_kl), (high, high_kl) in pairs]
    return kl > BEYOND_ROUNDING or steep == [True, True]


def _correction(kl: float, wanted: float, least: float, most: float) -> float:
    if kl <= 0:
        return most
    return min(max(math.sqrt(wanted / kl), least), most)


def _rounded(lr: float) -> float:
    """To two digits, so that the rounding of another number of ranks does not show in it."""
    return float(f"{lr:.1e}")
