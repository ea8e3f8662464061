"""From prompts to scored groups: each rank samples and scores its share, and all ranks get all groups."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.errors import ScoringFailed, StepFailed, UserError
from gspo_trainer.rollout.metrics import rollout_metrics
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone, out_of_memory_message
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.signals import Interrupted, StopRequest
from gspo_trainer.runtime.stopwatch import Stopwatch
from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.tasks.rewards.forms import RewardContext
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.types import Engine, Group, Metrics, Prompt, Request, Response, Sampling, ScoredGroup, mean

TRAINING, EVALUATION = 0, 1  # separate random streams, so that evaluating never changes what training samples

# (the phase's name, how much there is to do) -> a function that hears how much more is done
StartPhase = Callable[[str, int], Callable[[int], None]]


class Ask(NamedTuple):
    prompt: Callable[[], Prompt]  # only the rank that samples it reads and tokenizes it
    seeds: list[int]


def response_seeds(count: int, *place: int) -> list[int]:
    """They depend on where a group stands in the run, and not on ranks, batching or restarts."""
    return np.random.SeedSequence(place).generate_state(count, np.uint64).tolist()


@dataclass
class Responder:
    engine: Engine
    tokenizer: Any
    scorer: Scorer
    ranks: Ranks
    stop: StopRequest
    start_phase: StartPhase
    check_engine: Callable[[Sequence[Group], float], None] = lambda groups, temperature: None

    def respond(
        self, asks: Sequence[Ask], sampling: Sampling, moment: RewardContext, clock: Stopwatch, training: bool
    ) -> list[ScoredGroup]:
        """All ranks call this together, and all raise if one has had a signal, or has failed to sample or score."""
        own: list[ScoredGroup] = []
        failure: StepFailed | None = None
        phase = "sampling" if training else "evaluating"
        try:
            # With several ranks, only an engine knows which of its work involves no other.
            with clock.phase("sample"), on_this_rank_alone() if self.ranks.count == 1 else nullcontext():
                groups = self._sample(asks[self.ranks.rank :: self.ranks.count], sampling, phase)
            with clock.phase("score"):
                own = self._score(groups, moment, training)
        except Interrupted:
            pass
        except OutOfMemory:
            failure = StepFailed(out_of_memory_message(phase))
        except StepFailed as error:
            failure = error
        numbers, failures, shares = zip(*self.ranks.gather((self.stop.number, failure, own)), strict=True)
        if any(numbers):
            raise Interrupted(max(numbers))
        if any(failures):
            raise next(filter(None, failures))
        scored = [shares[index % self.ranks.count][index // self.ranks.count] for index in range(len(asks))]
        self.check_engine(scored, sampling.temperature)
        self.scorer.require_mostly_scored(scored)
        return scored

    def _score(self, groups: Sequence[Group], moment: RewardContext, training: bool) -> list[ScoredGroup]:
        self.start_phase("scoring", 0)
        try:
            return self.scorer.score(groups, moment, training)
        except UserError as error:
            raise ScoringFailed(str(error)) from None

    def _sample(self, asks: Sequence[Ask], sampling: Sampling, phase: str) -> list[Group]:
        advance = self.start_phase(phase, sum(len(ask.seeds) for ask in asks))

        def on_finished(count: int) -> None:
            advance(count)
            self.stop.honour()

        prompts = [ask.prompt() for ask in asks]
        requests = [Request(prompt.ids, ask.seeds) for prompt, ask in zip(prompts, asks, strict=True)]
        sampled = zip(prompts, self.engine.generate(requests, sampling, on_finished), strict=True)
        return [Group(prompt, responses, [self._text(each) for each in responses]) for prompt, responses in sampled]

    def _text(self, response: Response) -> str:
        ids = response.ids if response.truncated else response.ids[:-1]
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Rollout(NamedTuple):
    groups: list[ScoredGroup]
    metrics: Metrics
    sampled_tokens: int


@dataclass
class Collector:
    config: RolloutConfig
    responder: Responder
    prompts: Prompts
    stop_ids: frozenset[int]
    seed: int
    steps: int

    def collect(self, step: int, clock: Stopwatch) -> Rollout:
        """The metrics describe the first draw, because a refill keeps only prompts of middling difficulty."""
        groups = self._draw(step, 0, range(self.config.prompts), clock)
        metrics, drawn = rollout_metrics(groups), list(groups)
        for attempt in range(1, self.config.refill_rounds + 1):
            if flat := [position for position, group in enumerate(groups) if group.flat]:
                for position, group in zip(flat, self._draw(step, attempt, flat, clock), strict=True):
                    groups[position] = group
                    drawn.append(group)
        if self.config.refill_rounds:
            metrics["refill/groups"] = len(drawn) - len(groups)
            metrics["refill/flat_share"] = mean(group.flat for group in groups)
        return Rollout(groups, metrics, sum(len(response.ids) for group in drawn for response in group.responses))

    def _draw(self, step: int, attempt: int, positions: Sequence[int], clock: Stopwatch) -> list[ScoredGroup]:
        config = self.config
        asks = [
            Ask(
                partial(self.prompts.draw, self.seed, attempt, (step - 1) * config.prompts + position),
                response_seeds(config.group_size, TRAINING, step, attempt, position, self.seed),
            )
            for position in positions
        ]
        sampling = Sampling(config.max_new_tokens, config.temperature, self.stop_ids)
        return self.responder.respond(
            asks, sampling, RewardContext(step, self.steps, config.max_new_tokens), clock, True
        )
