"""Scores on the held-out prompts, with standard errors and pass@k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import stdev

from gspo_trainer.config.schema import EvalConfig
from gspo_trainer.rollout.draws import EVALUATION, Draw, GroupOrder, response_seeds
from gspo_trainer.rollout.exchange import Exchange
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.stopwatch import Stopwatch
from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.types import Metrics, Sampling, ScoredGroup, mean


@dataclass(frozen=True)
class Evaluation:
    """The responses to the held-out prompts, and their figures."""

    groups: list[ScoredGroup]
    metrics: Metrics


@dataclass(frozen=True)
class Evaluator:
    """Samples and scores the held-out prompts, through the same stages as a step."""

    config: EvalConfig
    prompts: Prompts
    sampling: Sampling
    seed: int
    sampler: Sampler
    scoring: Scoring
    exchange: Exchange

    def is_due(self, step: int, steps: int) -> bool:
        """A run is evaluated before its first step, after its last, and every `eval.every` steps."""
        periodic = self.config.every > 0 and step % self.config.every == 0
        return len(self.prompts) > 0 and (periodic or step in (0, steps))

    def evaluate(self, step: int) -> Evaluation:
        """Score the weights as they are after `step`. All ranks call this together."""
        draw = Draw([self._order(index) for index in range(len(self.prompts))], self.sampling, step, training=False)
        clock = Stopwatch(self.exchange.ranks)
        with self.exchange.stopping_together(), clock.phase("eval"):
            scored = self.scoring.score(draw, self.sampler.sample(draw))
        groups = self.exchange.gather(draw, scored)
        self.scoring.require_mostly_scored(groups)
        metrics = {f"eval/{name}": value for name, value in summarize(groups, self.config.pass_threshold).items()}
        return Evaluation(groups, metrics | {"time/eval": clock.seconds["eval"]})

    def _order(self, index: int) -> GroupOrder:
        """Every evaluation draws the same random numbers, so that two differ by their weights alone."""
        seeds = response_seeds(self.config.samples, EVALUATION, index, self.seed)
        return GroupOrder(index, partial(self.prompts.__getitem__, index), seeds)


def summarize(groups: Sequence[ScoredGroup], pass_threshold: float) -> Metrics:
    """Each figure beside its standard error. Responses to one prompt are alike, so the prompt is the unit."""
    by_prompt = [_prompt_figures(group, pass_threshold) for group in groups]
    metrics: Metrics = {}
    for name in by_prompt[0]:
        values = [figures[name] for figures in by_prompt]
        metrics[name] = mean(values)
        metrics[f"{name}/stderr"] = standard_error(values)
    return metrics


def _prompt_figures(group: ScoredGroup, pass_threshold: float) -> Metrics:
    totals = [score.total for score in group.scores]
    figures: Metrics = {"reward": mean(totals)}
    for name in group.scores[0].parts:
        figures[f"rewards/{name}"] = mean(score.parts[name] for score in group.scores)
    samples = len(totals)
    passed = sum(total is not None and total >= pass_threshold for total in totals)
    powers_of_two = {2**power for power in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        figures[f"pass@{k}"] = pass_at_k(samples, passed, k)
    figures["length"] = mean(response.sampled_count for response in group.responses)
    figures["truncated_share"] = mean(response.truncated for response in group.responses)
    figures["unscored_share"] = totals.count(None) / samples
    return figures


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass: unbiased for k fresh samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def standard_error(values: Sequence[float | None]) -> float | None:
    """The standard error of the mean of the values that exist. It needs two."""
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return None
    return stdev(present) / math.sqrt(len(present))
