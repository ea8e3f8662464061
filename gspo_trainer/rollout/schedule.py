"""Which prompts a step samples, and with which random numbers. Both follow from the seed and the step alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial

import numpy as np

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.config.tasks import MAIN_TASK, drawn_before, place_in_a_task, task_shares
from gspo_trainer.data.prompts import Prompts
from gspo_trainer.rollout.metrics import UnscoredCount, rollout_metrics, wholly_failed
from gspo_trainer.types import Metrics, Prompt, SamplingParams, ScoredGroup, mean, responses_in

TRAINING, EVALUATION = 0, 1  # separate random streams, so that evaluating never changes what training samples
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

    @property
    def group_seed(self) -> int:
        """What all the environments of the group are reset with."""
        return self.seeds[0]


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
    weights: Mapping[str, float]

    def __len__(self) -> int:
        return sum(map(len, self.prompts.values()))

    @cached_property
    def shares(self) -> dict[str, Fraction]:
        """Each task's share of the prompts."""
        return task_shares(self.weights)


@dataclass(frozen=True)
class PromptSchedule:
    """Decides what each step samples: its batch of prompts, and then new ones in place of flat or unscored groups."""

    config: RolloutConfig
    mixture: Mixture
    sampling: SamplingParams
    seed: int
    max_unscored: float
    steps: int = 0
    offsets: Mapping[str, int] = field(default_factory=dict)  # by task, if earlier steps had other shares

    def next_request(self, step: int, rollout: Rollout) -> RolloutRequest | None:
        """The request that should follow those in `rollout`, or None if the batch is complete."""
        attempt = len(rollout.attempts)
        positions = self._open_positions(attempt, rollout.groups)
        if not positions:
            return None
        groups = [self._group_request(step, attempt, position) for position in positions]
        return RolloutRequest(groups, self.sampling, step, training=True, lag=self.config.lag)

    def request_during(self, step: int) -> RolloutRequest | None:
        """With a lag, the next step's first request, which is sampled while this one trains."""
        if self.config.lag and step < self.steps:
            return self.next_request(step + 1, Rollout())
        return None

    def drawn_after(self, step: int) -> dict[str, int]:
        """How many prompts each task has given by then, including tasks that are paused."""
        counts = Counter(self.offsets)
        counts.update(self._drawn_by(step))
        return dict(counts)

    def going_on_from(self, step: int, drawn: dict[str, int]) -> PromptSchedule:
        """The schedule in which each task has given so many prompts by then, whatever the earlier steps' shares."""
        offsets = Counter(drawn)
        offsets.subtract(self._drawn_by(step))
        return replace(self, offsets=offsets)

    def metrics(self, rollout: Rollout) -> Metrics:
        """The metrics of the first request, because a refill keeps only prompts of middling difficulty."""
        metrics = rollout_metrics(list(rollout.attempts[0].values()))
        if self.config.refill_rounds:
            metrics["refill/groups"] = len(rollout.every_group) - len(rollout.groups)
            metrics["refill/flat_share"] = mean(group.flat for group in rollout.groups)
        return metrics

    def _drawn_by(self, step: int) -> dict[str, int]:
        return drawn_before(self.mixture.shares, max(step, 0) * self.config.prompts)  # a warm start draws none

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

    def _group_request(self, step: int, attempt: int, position: int) -> GroupRequest:
        task, own_position = place_in_a_task(self.mixture.shares, (step - 1) * self.config.prompts + position)
        own_position += self.offsets.get(task or MAIN_TASK, 0)
        read_prompt = partial(self.mixture.prompts[task].draw, self.seed, attempt, own_position)
        seeds = response_seeds(self.config.group_size, TRAINING, step, attempt, position, self.seed)
        return GroupRequest(position, read_prompt, seeds)
