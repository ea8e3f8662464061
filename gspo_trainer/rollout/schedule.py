"""Which prompts a step samples, and with which random numbers. Both follow from the seed, the step and `History`."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.config.tasks import MAIN_TASK, Weight, drawn_before, place_in_a_task, task_shares, weight_at
from gspo_trainer.data.generator import Generated
from gspo_trainer.data.prompts import Prompts
from gspo_trainer.rollout.metrics import UnscoredCount, rollout_metrics, wholly_failed
from gspo_trainer.types import History, Metrics, Prompt, SamplingParams, ScoredGroup, mean, responses_in

TRAINING, EVALUATION = 0, 1  # separate random streams, so that evaluating never changes what training samples
MOST_REDRAWS = 50  # for one position, while its prompts were flat before
MAX_RETRIES = 3  # in a step that got too many prompts that the rewards cannot score


def response_seeds(count: int, *place: int) -> list[int]:
    """A seed for each response of a group. They depend on its place in the run, not on ranks, batching or restarts."""
    return np.random.SeedSequence(place).generate_state(count, np.uint64).tolist()


@dataclass(frozen=True)
class GroupRequest:
    """A group that is yet to be sampled."""

    position: int  # in the step's batch, or among the held-out prompts
    read_prompt: Callable[[], Prompt]  # only the rank that samples the group reads and tokenizes it
    seeds: list[int]
    max_new_tokens: int | None = None  # its task's, in place of the request's
    first_seed: int | None = None  # of the whole group, where this is a piece of one

    @property
    def group_seed(self) -> int:
        """What all the environments of the group are reset with."""
        return self.seeds[0] if self.first_seed is None else self.first_seed


@dataclass(frozen=True)
class RolloutRequest:
    """Groups that all ranks sample and score together."""

    groups: list[GroupRequest]
    sampling: SamplingParams
    step: int
    training: bool
    lag: int = 0

    @property
    def weights_step(self) -> int:
        """A step samples from the weights before it, less the lag, and its evaluation from those after it."""
        return max(self.step - 1 - self.lag, 0) if self.training else self.step


@dataclass(frozen=True)
class Rollout:
    """What a step has sampled and scored so far."""

    attempts: tuple[dict[int, ScoredGroup], ...] = ()  # each request's groups, by their position in the batch

    def extended(self, request: RolloutRequest, groups: list[ScoredGroup]) -> Rollout:
        """The rollout with one more request, whose groups replace those at the same positions."""
        positions = [asked.position for asked in request.groups]
        return Rollout((*self.attempts, dict(zip(positions, groups, strict=True))))

    @property
    def groups(self) -> list[ScoredGroup]:
        """The batch to train on: the newest group at each position."""
        newest: dict[int, ScoredGroup] = {}
        for attempt in self.attempts:
            newest |= attempt
        return list(newest.values())

    @property
    def every_group(self) -> list[ScoredGroup]:
        """Those that were replaced too."""
        return [group for attempt in self.attempts for group in attempt.values()]

    @property
    def sampled_tokens(self) -> int:
        """The engine's work in this step."""
        return sum(response.sampled_count for response in responses_in(self.every_group))


@dataclass(frozen=True)
class Mixture:
    """The tasks that are trained on. Every step holds each in its share, to within a prompt or two."""

    prompts: Mapping[str, Prompts]
    weights: Mapping[str, Weight]
    limits: Mapping[str, int] = field(default_factory=dict)  # each task's `rollout.max_new_tokens`
    generated: Mapping[str, Generated] = field(default_factory=dict)  # for these tasks, `prompts` has only a sample

    def __len__(self) -> int:
        return sum(map(len, self.prompts.values()))

    def shares(self, step: int) -> dict[str, Fraction]:
        """Each task's share of a step's prompts."""
        return task_shares({name: weight_at(weight, step) for name, weight in self.weights.items()})


@dataclass(frozen=True)
class PromptSchedule:
    """Decides what the next step samples: its prompts, and then new ones in place of flat or unscored groups."""

    config: RolloutConfig
    mixture: Mixture
    sampling: SamplingParams
    seed: int
    max_unscored: float
    steps: int = 0
    history: History = field(default_factory=History)

    def next_request(self, step: int, rollout: Rollout) -> RolloutRequest | None:
        """The request that should follow those in `rollout`, or None if the batch is complete."""
        attempt = len(rollout.attempts)
        positions = self._open_positions(attempt, rollout.groups)
        if not positions:
            return None
        places = [self._place(step, position) for position in positions]
        counts, seen = Counter(task for task, _ in places), Counter[str]()
        groups = []
        for position, (task, own_position) in zip(positions, places, strict=True):
            read_prompt: Callable[[], Prompt] = partial(self._draw, task, attempt, own_position)
            if generated := self.mixture.generated.get(task):
                rewards = self.history.rewards_before(step, task or MAIN_TASK)
                read_prompt = partial(generated.prompt, self.seed, step, attempt, rewards, counts[task], seen[task])
            seen[task] += 1
            seeds = response_seeds(self.config.group_size, TRAINING, step, attempt, position, self.seed)
            groups.append(GroupRequest(position, read_prompt, seeds, self.mixture.limits.get(task)))
        return RolloutRequest(groups, self.sampling, step, training=True, lag=self.config.lag)

    def request_during(self, step: int) -> RolloutRequest | None:
        """With a lag, the next step's first request, which is sampled while this one trains."""
        if self.config.lag and step < self.steps:
            return self.next_request(step + 1, Rollout())
        return None

    def after(self, step: int, rollout: Rollout) -> PromptSchedule:
        """The schedule for the next step."""
        drawn = Counter(self.history.drawn)
        drawn.update(self._place(step, position)[0] or MAIN_TASK for position in range(self.config.prompts))
        rewards, flat = dict(self.history.rewards), dict(self.history.flat)
        for task, prompts in self.mixture.prompts.items():
            name = task or MAIN_TASK
            firsts = [group for group in rollout.attempts[0].values() if group.prompt.task == task]
            newest = mean(score.total for group in firsts for score in group.scores)
            rewards[name] = [*self.history.rewards_before(step, name), newest]
            if self.config.flat_weight < 1 and task not in self.mixture.generated:
                own = [group for group in rollout.every_group if group.prompt.task == task]
                is_flat = {int(prompts.scan.hashes[group.prompt.row_index]): group.flat for group in own}
                flat[name] = sorted(key for key in {*flat.get(name, []), *is_flat} if is_flat.get(key, True))
        return replace(self, history=History(dict(drawn), rewards, flat))

    def metrics(self, rollout: Rollout) -> Metrics:
        """The metrics of the first request, because a refill keeps only prompts of middling difficulty."""
        metrics = rollout_metrics(list(rollout.attempts[0].values()))
        if self.config.refill_rounds:
            metrics["refill/groups"] = len(rollout.every_group) - len(rollout.groups)
            metrics["refill/flat_share"] = mean(group.flat for group in rollout.groups)
        return metrics

    def _open_positions(self, attempt: int, groups: list[ScoredGroup]) -> list[int]:
        if attempt == 0:
            return list(range(self.config.prompts))
        retry = attempt - self.config.refill_rounds
        if retry <= 0:
            return [position for position, group in enumerate(groups) if group.flat]
        # A resumed run gets the same prompts, so bad luck would otherwise stop it at this step for good.
        if retry <= MAX_RETRIES and UnscoredCount.of(groups).exceeds(self.max_unscored):
            return [position for position, group in enumerate(groups) if wholly_failed(group)]
        return []

    def _place(self, step: int, position: int) -> tuple[str, int]:
        """The task at a position of the batch, and how many of its prompts came before."""
        shares, start = self.mixture.shares(step), (step - 1) * self.config.prompts
        task, count = place_in_a_task(shares, start + position)
        name = task or MAIN_TASK
        return task, self.history.drawn.get(name, 0) + count - drawn_before(shares, start)[name]

    def _draw(self, task: str, attempt: int, position: int) -> Prompt:
        """A prompt that was flat last time stays with a chance of `rollout.flat_weight`. Otherwise another is drawn."""
        prompts = self.mixture.prompts[task]
        index = prompts.drawn_at(self.seed, attempt, position)
        if flat := self.history.flat.get(task or MAIN_TASK):
            chance = np.random.default_rng([self.seed, attempt, position])
            for _ in range(MOST_REDRAWS):
                key = int(prompts.scan.hashes[prompts.rows[index]])
                was_flat = flat[min(bisect_left(flat, key), len(flat) - 1)] == key
                if not was_flat or chance.random() < self.config.flat_weight:
                    break
                index = int(chance.integers(len(prompts)))
        return prompts[index]
