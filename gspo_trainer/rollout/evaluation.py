"""Scores on the held-out prompts, with standard errors and pass@k."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from gspo_trainer.config.schema import EvalConfig
from gspo_trainer.data.prompts import Prompts
from gspo_trainer.distributed.timer import Timer
from gspo_trainer.errors import UserError
from gspo_trainer.rollout.episodes import closing_environments
from gspo_trainer.rollout.metrics import dialogues_in, metric_names, splits
from gspo_trainer.rollout.sampler import STOPS, Sampler
from gspo_trainer.rollout.schedule import EVALUATION, GroupRequest, RolloutRequest, response_seeds
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.types import Metrics, SamplingParams, Score, ScoredGroup, mean, standard_error

TOTAL = "weighted sum"  # decides a pass where there is only one reward


@dataclass(frozen=True)
class Evaluation:
    """The responses to the held-out prompts, and their metrics. Only rank 0 has the responses' tokens."""

    groups: list[ScoredGroup]  # one for each row
    prompts: list[ScoredGroup]  # the same, with the copies of a prompt joined
    metrics: Metrics


@dataclass(frozen=True)
class Evaluator:
    """Samples and scores the held-out prompts, through the same stages as a step."""

    config: EvalConfig
    prompts: Sequence[Prompts]  # of each task that has any
    sampling: SamplingParams
    seed: int
    sampler: Sampler
    scoring: Scoring
    pass_rewards: Mapping[str, str | None]  # by task: what decides a pass, if anything does

    def is_due(self, step: int, first_step: int, steps: int) -> bool:
        """A run is evaluated at its start, after any warm start, at its end, and every `eval.every` steps from 0."""
        periodic = self.config.every > 0 and step > 0 and step % self.config.every == 0
        return bool(self.prompts) and (periodic or step in (first_step, 0, steps))

    def evaluate(self, step: int) -> Evaluation:
        """Score the weights as they are after `step`. All ranks call this together."""
        request = RolloutRequest(self._group_requests(), self.sampling, step, training=False)
        sharder = self.sampler.sharder
        timer = Timer(sharder.ranks)
        scored, failure = [], None
        with timer.phase("eval"):
            try:
                with closing_environments(self.sampler.runners, sharder.stop):
                    scored = self.scoring.score(request, self.sampler.sample(request))
            except STOPS as error:
                failure = error
            sharder.stop_together(failure)
        groups = sharder.gather(request, scored)
        if step <= 0:  # later, a bad evaluation is no reason to stop training, which has the same check
            self.scoring.require_mostly_scored(groups)
            wanted, names = self.config.pass_reward, metric_names(groups)
            if wanted and wanted not in names:
                raise UserError(f"eval.pass_reward={wanted}, but the rewards reported only {', '.join(names)}.")
        self.scoring.report_unscored(groups, "in the evaluation")
        prompts = self._pooled(groups)
        metrics = sharder.ranks.broadcast_result(self._metrics, prompts)
        return Evaluation(groups, prompts, metrics | {"time/eval": timer.seconds["eval"]})

    def _group_requests(self) -> list[GroupRequest]:
        """Every evaluation has the same seeds, so that two differ by their weights alone."""
        groups: list[GroupRequest] = []
        for prompts in self.prompts:
            for index in range(len(prompts)):
                seeds = response_seeds(self.config.samples, EVALUATION, index, self.seed)
                limit, _ = self.scoring.limits[prompts.task]
                groups.append(GroupRequest(len(groups), partial(prompts.__getitem__, index), seeds, limit))
        return groups

    def _pooled(self, groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
        """One group for each different prompt. Responses to the copies of a prompt are samples of that one prompt."""
        # An environment or an agent may make different tasks of one prompt.
        never_copies = {prompts.task for prompts in self.prompts if prompts.scan.reader.use.reads}
        by_prompt: dict[object, ScoredGroup] = {}
        for position, group in enumerate(groups):
            task = group.prompt.task
            key = position if task in never_copies else (task, group.prompt.input)
            by_prompt[key] = by_prompt[key].joined(group) if key in by_prompt else group
        return list(by_prompt.values())

    def _metrics(self, prompts: Sequence[ScoredGroup]) -> Metrics:
        metrics = self._summary("eval", prompts)
        for name, own in splits(prompts).items():
            metrics[f"eval/{name}/prompts"] = len(own)
            metrics |= self._summary(f"eval/{name}", own)
        return metrics

    def _summary(self, prefix: str, prompts: Sequence[ScoredGroup]) -> Metrics:
        samples = self.config.samples
        if self.sampling.temperature:  # copies of a prompt then give independent samples
            samples = min(len(prompt.scores) for prompt in prompts)
        summary = summarize(prompts, self.config.pass_threshold, self.pass_rewards, samples)
        return {f"{prefix}/{name}": value for name, value in summary.items()}


def summarize(
    groups: Sequence[ScoredGroup],
    pass_threshold: float,
    pass_rewards: Mapping[str, str | None],
    largest_k: int | None = None,
) -> Metrics:
    """Each metric beside its standard error. Responses to one prompt are alike, so the prompt is the unit."""
    names = metric_names(groups)
    largest_k = largest_k or len(groups[0].scores)
    ks = sorted({2**power for power in range(largest_k.bit_length())} | {largest_k})
    deciding = [pass_rewards[group.prompt.task] for group in groups]
    by_prompt = []
    for group, scores, pass_reward in zip(groups, counted_scores(groups), deciding, strict=True):
        own: Metrics = {"reward": mean(score.total for score in scores)}
        own |= {f"rewards/{name}": mean(score.metric(name) for score in scores) for name in names}
        if None not in deciding:
            passed = passes_in(group, str(pass_reward), pass_threshold)
            own |= {f"pass@{k}": pass_at_k(len(group.scores), passed, k) for k in ks}
        by_prompt.append(own | _episode_metrics(group))
    metrics: Metrics = {}
    for name in dict.fromkeys(name for own in by_prompt for name in own):
        values = [own.get(name) for own in by_prompt]
        metrics[name] = mean(values)
        metrics[f"{name}/stderr"] = standard_error(values)
    return metrics


def counted_scores(groups: Sequence[ScoredGroup]) -> list[list[Score]]:
    """Each group's scores. An unscored response gets 0, or its task's lowest reward, so that it never raises a mean."""
    totals: dict[str, float] = defaultdict(float)
    parts: dict[tuple[str, str], float] = {}
    for group in groups:
        task = group.prompt.task
        for score in group.scores:
            totals[task] = min(totals[task], score.total or 0.0)
            for name, value in (score.parts | score.extras).items():
                if value is not None:
                    parts[task, name] = min(parts.get((task, name), 0.0), value)

    def counted(score: Score, task: str) -> Score:
        if score.total is not None:
            return score
        lowest: Metrics = {name: value for (of_task, name), value in parts.items() if of_task == task}
        lowest.update((name, value) for name, value in score.parts.items() if value is not None)
        return Score(totals[task], lowest)

    return [[counted(score, group.prompt.task) for score in group.scores] for group in groups]


def passes_in(group: ScoredGroup, pass_reward: str, threshold: float) -> int:
    """How many of the group's responses pass."""
    values = [score.total if pass_reward == TOTAL else score.metric(pass_reward) for score in group.scores]
    return sum(value is not None and value >= threshold for value in values)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass: unbiased for k fresh samples."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _episode_metrics(group: ScoredGroup) -> Metrics:
    metrics = {
        "length": mean(episode.sampled_count for episode in group.episodes),
        "truncated_share": mean(episode.truncated for episode in group.episodes),
        "unscored_share": mean(score.total is None for score in group.scores),
    }
    if dialogues := dialogues_in([group]):
        metrics["turns"] = mean(dialogue.turns for dialogue in dialogues)
        metrics["tool_calls"] = mean(len(dialogue.tool_uses) for dialogue in dialogues)
        metrics["tool_error_share"] = mean(use.failed for dialogue in dialogues for use in dialogue.tool_uses)
    return metrics
