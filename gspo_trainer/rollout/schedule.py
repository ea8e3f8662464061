"""Which prompts a step samples, and with which random numbers. Both follow from the seed and the step alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.data.prompts import Mixture
from gspo_trainer.rollout.metrics import UnscoredCount, rollout_metrics, wholly_failed
from gspo_trainer.types import Metrics, Prompt, SamplingParams, ScoredGroup, mean, responses_in

TRAINING, EVALUATION = 0, 1  # separate random streams, so that evaluating never changes what training samples
MAX_RETRIES = 3  # in a step that drew too many prompts that the rewards cannot score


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
    """What a step has drawn so far."""

    attempts: tuple[dict[int, ScoredGroup], ...] = ()  # each draw's groups, by their position in the batch

    def extended(self, request: RolloutRequest, groups: list[ScoredGroup]) -> "Rollout":
        """The rollout with one more draw, whose groups replace those at the same positions."""
        positions = [asked.position for asked in request.groups]
        return Rollout((*self.attempts, dict(zip(positions, groups, strict=True))))

    @property
    def groups(self) -> list[ScoredGroup]:
        """The batch to train on: the newest group at each position."""
        newest: dict[int, ScoredGroup] = {}
        for request in self.attempts:
            newest |= request
        return list(newest.values())

    @property
    def every_group(self) -> list[ScoredGroup]:
        """Those that were replaced too."""
        return [group for request in self.attempts for group in request.values()]

    @property
    def sampled_tokens(self) -> int:
        """The engine's work in this step."""
        return sum(response.sampled_count for response in responses_in(self.every_group))


@dataclass(frozen=True)
class PromptSchedule:
    """Decides what each step draws: its batch of prompts, and then new ones in place of flat or unscored groups."""

    config: RolloutConfig
    prompts: Mixture
    sampling: SamplingParams
    seed: int
    max_unscored: float
    steps: int = 0

    def next_request(self, step: int, rollout: Rollout) -> RolloutRequest | None:
        """The draw that should follow those in `rollout`, or None if the batch is complete."""
        attempt = len(rollout.attempts)
        positions = self._open_positions(attempt, rollout.groups)
        if not positions:
            return None
        groups = [self._group_request(step, attempt, position) for position in positions]
        return RolloutRequest(groups, self.sampling, step, training=True, lag=self.config.lag)

    def request_during(self, step: int) -> RolloutRequest | None:
        """With a lag, the next step's first draw, which is made while this one trains."""
        if self.config.lag and step < self.steps:
            return self.next_request(step + 1, Rollout())
        return None

    def drawn_after(self, step: int) -> dict[str, int]:
        """Each task's place in its data."""
        return self.prompts.drawn(step * self.config.prompts)

    def going_on_from(self, step: int, drawn: dict[str, int]) -> "PromptSchedule":
        """The schedule whose tasks are at those places after the step."""
        return replace(self, prompts=self.prompts.going_on_from(drawn, step * self.config.prompts))

    def metrics(self, rollout: Rollout) -> Metrics:
        """The figures of the first draw, because a refill keeps only prompts of middling difficulty."""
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
        # A resumed run draws the same prompts, so bad luck would otherwise stop it at this step for good.
        if retry <= MAX_RETRIES and UnscoredCount.of(groups).exceeds(self.max_unscored):
            return [position for position, group in enumerate(groups) if wholly_failed(group)]
        return []

    def _group_request(self, step: int, attempt: int, position: int) -> GroupRequest:
        place_in_the_data = (step - 1) * self.config.prompts + position
        read_prompt = partial(self.prompts.draw, self.seed, attempt, place_in_the_data)
        seeds = response_seeds(self.config.group_size, TRAINING, step, attempt, position, self.seed)
        return GroupRequest(position, read_prompt, seeds)
