"""Scores on the held-out prompts, with standard errors and pass@k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import stdev

from gspo_trainer.config.schema import EvalConfig
from gspo_trainer.errors import UserError
from gspo_trainer.rollout.draws import EVALUATION, Draw, GroupOrder, response_seeds
from gspo_trainer.rollout.exchange import Exchange
from gspo_trainer.rollout.metrics import dialogues_in
from gspo_trainer.rollout.sampler import Sampler
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.stopwatch import Stopwatch
from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.types import Metrics, Sampling, Score, ScoredGroup, mean


@dataclass(frozen=True)
class Evaluation:
    """The responses to the held-out prompts, and their figures."""

    groups: list[ScoredGroup]  # one for each different prompt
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
        with self.exchange.stopping_together(), self.sampler.player.tidying_up(), clock.phase("eval"):
            scored = self.scoring.score(draw, self.sampler.sample(draw))
        groups = self.exchange.gather(draw, scored)
        if step == 0:  # later, a bad evaluation is no reason to stop training, which has the same check
            self.scoring.require_mostly_scored(groups)
        self.scoring.report_unscored(groups, "in the evaluation")
        prompts = groups if self.prompts.reader.use.whole_row_is_the_task else pooled(groups)
        if step == 0:
            _require_reported(self.config.pass_reward, prompts)
        samples = self.config.samples
        if self.sampling.temperature:  # copies of a prompt then give independent samples
            samples = min(len(prompt.scores) for prompt in prompts)
        figures = summarize(prompts, self.config.pass_threshold, self.config.pass_reward, samples)
        metrics = {f"eval/{name}": value for name, value in figures.items()}
        return Evaluation(prompts, metrics | {"time/eval": clock.seconds["eval"]})

    def _order(self, index: int) -> GroupOrder:
        """Every evaluation draws the same random numbers, so that two differ by their weights alone."""
        seeds = response_seeds(self.config.samples, EVALUATION, index, self.seed)
        return GroupOrder(index, partial(self.prompts.__getitem__, index), seeds)


def pooled(groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
    """One group for each different prompt. Responses to the copies of a prompt are samples of that one prompt."""
    by_prompt: dict[tuple[int, ...], ScoredGroup] = {}
    for group in groups:
        key = tuple(group.prompt.ids)
        earlier = by_prompt.get(key, ScoredGroup(group.prompt, [], []))
        by_prompt[key] = ScoredGroup(earlier.prompt, earlier.episodes + group.episodes, earlier.scores + group.scores)
    return list(by_prompt.values())


def summarize(
    groups: Sequence[ScoredGroup], pass_threshold: float, pass_reward: str | None = None, largest_k: int | None = None
) -> Metrics:
    """Each figure beside its standard error. Responses to one prompt are alike, so the prompt is the unit."""
    names = _reward_names(groups)
    largest_k = largest_k or len(groups[0].scores)
    ks = sorted({2**power for power in range(largest_k.bit_length())} | {largest_k})
    by_prompt = []
    for group in groups:
        by_prompt.append(
            _reward_figures(group, names)
            | _pass_figures(group, ks, pass_threshold, pass_reward)
            | _shape_figures(group)
        )
    metrics: Metrics = {}
    for name in by_prompt[0]:
        values = [figures[name] for figures in by_prompt]
        metrics[name] = mean(values)
        metrics[f"{name}/stderr"] = standard_error(values)
    return metrics


def _reward_names(groups: Sequence[ScoredGroup]) -> list[str]:
    """The rewards, and then the other figures that they reported."""
    extras = {name for group in groups for score in group.scores for name in score.extras}
    return [*groups[0].scores[0].parts, *sorted(extras)]


def _require_reported(pass_reward: str | None, groups: Sequence[ScoredGroup]) -> None:
    names = _reward_names(groups)
    if pass_reward and pass_reward not in names:
        raise UserError(f"eval.pass_reward={pass_reward}, but the rewards reported only {', '.join(names)}.")


def _reward_figures(group: ScoredGroup, names: Sequence[str]) -> Metrics:
    figures: Metrics = {"reward": mean(score.total for score in group.scores)}
    for name in names:
        figures[f"rewards/{name}"] = mean(_figure(score, name) for score in group.scores)
    return figures


def _pass_figures(group: ScoredGroup, ks: Sequence[int], threshold: float, pass_reward: str | None) -> Metrics:
    values = [_figure(score, pass_reward) for score in group.scores]
    passed = sum(value is not None and value >= threshold for value in values)
    return {f"pass@{k}": pass_at_k(len(values), passed, k) for k in ks}


def _shape_figures(group: ScoredGroup) -> Metrics:
    figures = {
        "length": mean(episode.sampled_count for episode in group.episodes),
        "truncated_share": mean(episode.truncated for episode in group.episodes),
        "unscored_share": mean(score.total is None for score in group.scores),
    }
    if dialogues := dialogues_in([group]):
        figures["turns"] = mean(dialogue.turns for dialogue in dialogues)
        figures["tool_calls"] = mean(len(dialogue.tool_uses) for dialogue in dialogues)
        figures["tool_error_share"] = mean(use.failed for dialogue in dialogues for use in dialogue.tool_uses)
    return figures


def _figure(score: Score, name: str | None) -> float | None:
    """One reward or reported figure, unweighted; or with no name, the weighted sum."""
    if name is None:
        return score.total
    return score.parts.get(name, score.extras.get(name))


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass: unbiased for k fresh samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def standard_error(values: Sequence[float | None]) -> float | None:
    """The standard error of the mean of the values that exist. It needs two."""
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return None
    return stdev(present) / math.sqrt(len(present))
