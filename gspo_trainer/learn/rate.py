"""The learning rate: its schedule, and `optim.lr=auto`, which finds the rate whose steps have `optim.target_kl`.

A small step's KL grows as the square of the rate, and every correction here follows from that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from gspo_trainer.config.schema import OptimConfig, share_of

# The search moves the weights by between these, as a root mean square.
LEAST_MOVE, MOST_MOVE = 1e-8, 1e-2
LEAST_GROWTH, MOST_GROWTH = 3, 10  # from one trial to the next
BEYOND_ROUNDING = 0.1  # a KL that no precision gives by itself
UPDATES_EXPONENT = 0.75  # n updates go about n ** 0.75 times as far as the first, since they share its momentum
SETTLING_STEPS, CHANCES = 3, 8  # so many steps may raise the rate, among the first so many
MOST_RISE, MOST_FALL = 2, 3  # after one step
TOO_LARGE = 3  # times the target. The KL of single steps varies by about this much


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


def search(kl_at: Callable[[float], float], direction_rms: float, target_kl: float, updates: int) -> AutoRate:
    """Try rates on the first update that has a gradient, from the smallest up. `kl_at` measures that one update."""
    lr, highest = LEAST_MOVE / direction_rms, MOST_MOVE / direction_rms
    trials = [(lr, kl_at(lr))]
    while lr < highest and not _is_enough(trials, target_kl):
        lr = min(lr * _correction(trials[-1][1], target_kl, LEAST_GROWTH, MOST_GROWTH), highest)
        trials.append((lr, kl_at(lr)))
    lr, kl = [trials[0], *(trial for trial in trials if math.isfinite(trial[1]))][-1]
    noise = max(each_kl - kl * (each_lr / lr) ** 2 for each_lr, each_kl in trials if each_lr <= lr)
    lr *= _correction(kl, target_kl, 0, highest / lr)
    return AutoRate(_rounded(lr / updates**UPDATES_EXPONENT), noise)


def _is_enough(trials: Sequence[tuple[float, float]], target_kl: float) -> bool:
    """Whether the last KL is near the target and is the update's own. That of rounding grows at most as the rate."""
    kl = trials[-1][1]
    if kl < target_kl / LEAST_GROWTH:
        return False
    pairs = list(pairwise(trials))[-2:]
    steep = [0 < low_kl * (high / low) ** 1.3 < high_kl for (low, low_kl), (high, high_kl) in pairs]
    return kl > BEYOND_ROUNDING or steep == [True, True]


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


def _correction(kl: float, wanted: float, least: float, most: float) -> float:
    if kl <= 0:
        return most
    return min(max(math.sqrt(wanted / kl), least), most)


def _rounded(lr: float) -> float:
    """To two digits, so that the rounding of another number of ranks does not show in it."""
    return float(f"{lr:.1e}")
