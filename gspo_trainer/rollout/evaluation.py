"""Scores on the held-out prompts, with standard errors and pass@k."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import stdev
from typing import NamedTuple

from gspo_trainer.config.schema import EvalConfig
from gspo_trainer.rollout.collect import EVALUATION, Ask, Responder, response_seeds
from gspo_trainer.runtime.stopwatch import Stopwatch
from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.tasks.rewards.forms import RewardContext
from gspo_trainer.types import Metrics, Sampling, Score, ScoredGroup, mean


class Evaluation(NamedTuple):
    groups: list[ScoredGroup]
    metrics: Metrics


@dataclass
class Evaluator:
    config: EvalConfig
    responder: Responder
    prompts: Prompts
    sampling: Sampling
    seed: int
    steps: int

    def is_due(self, step: int) -> bool:
        periodic = self.config.every > 0 and step % self.config.every == 0
        return len(self.prompts) > 0 and (periodic or step in (0, self.steps))

    def evaluate(self, step: int) -> Evaluation:
        """Every evaluation draws the same random numbers, so that two differ by their weights alone."""
        asks = [
            Ask(
                partial(self.prompts.__getitem__, index),
                response_seeds(self.config.samples, EVALUATION, index, self.seed),
            )
            for index in range(len(self.prompts))
        ]
        clock = Stopwatch(self.responder.ranks.device)
        moment = RewardContext(step, self.steps, self.sampling.max_new_tokens)
        groups = self.responder.respond(asks, self.sampling, moment, clock, training=False)
        metrics = {f"eval/{name}": value for name, value in summarize(groups, self.config.pass_threshold).items()}
        return Evaluation(groups, metrics | {"time/eval": sum(clock.seconds.values())})


def summarize(groups: Sequence[ScoredGroup], pass_threshold: float) -> Metrics:
    """Each figure beside its standard error. Responses to one prompt are alike, so the prompt is the unit."""

    def prompt_means(read: Callable[[Score], float | None]) -> list[float | None]:
        return [mean(map(read, group.scores)) for group in groups]

    samples = len(groups[0].scores)
    passes = [sum(each.total is not None and each.total >= pass_threshold for each in group.scores) for group in groups]
    by_prompt: dict[str, Sequence[float | None]] = {"reward": prompt_means(lambda score: score.total)}
    for name in groups[0].scores[0].parts:
        by_prompt[f"rewards/{name}"] = [mean(score.parts[name] for score in group.scores) for group in groups]
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        by_prompt[f"pass@{k}"] = [pass_at_k(samples, passed, k) for passed in passes]
    by_prompt["length"] = [mean(len(response.ids) for response in group.responses) for group in groups]
    by_prompt["truncated_share"] = [mean(response.truncated for response in group.responses) for group in groups]
    by_prompt["unscored_share"] = prompt_means(lambda score: score.total is None)
    metrics: Metrics = {}
    for name, values in by_prompt.items():
        metrics |= {name: mean(values), f"{name}/stderr": standard_error(values)}
    return metrics


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass: unbiased for k fresh samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def standard_error(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return stdev(present) / math.sqrt(len(present)) if len(present) > 1 else None
