"""The records that pass between stages: Prompt -> Group -> ScoredGroup -> MicroBatch -> loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Messages = list[dict[str, Any]]
Metrics = dict[str, float | None]
SampleRow = dict[str, Any]  # a line of samples.jsonl


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    content: str | Messages  # as the data gives it, after `data.prompt_template`
    text: str  # as the model sees it, after the chat template
    messages: Messages | None  # set where the data is conversational in TRL's sense
    row: dict[str, Any]


def prompt_text(prompt: str | Messages) -> str:
    """A row's prompt, which is text or chat messages."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{each['role']}: {each['content']}" for each in prompt)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Request:
    """Asks for one response a seed. All requests of a call have equally many seeds."""

    prompt_ids: list[int]
    seeds: list[int]


@dataclass(frozen=True)
class Response:
    ids: list[int]  # exactly as sampled, the stop token included
    sampler_logprobs: list[float]
    truncated: bool


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    responses: list[Response]
    completions: list[str]  # decoded for rewards and people; never tokenized again


@dataclass(frozen=True)
class Score:
    total: float | None  # None: the response is unscored
    parts: dict[str, float | None]
    unscored_because: str | None = None
    extras: dict[str, float] = field(default_factory=dict)  # other figures that a reward reported


@dataclass(frozen=True)
class ScoredGroup(Group):
    scores: list[Score]

    @property
    def flat(self) -> bool:
        return len({score.total for score in self.scores} - {None}) < 2


@dataclass(frozen=True)
class Subgroup:
    """A prompt with those of its responses that share a pass."""

    prompt_ids: list[int]
    responses: list[Response]


@dataclass
class MicroBatch:
    """What one forward pass holds. Tensors are [N responses, T longest response]."""

    subgroups: list[Subgroup]
    advantages: list[float]
    filler: bool = False  # only keeps this rank in step with the others
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    # For each router, the old policy's experts as [tokens, experts a token]. Only where churn is measured.
    old_choices: list[Tensor] = field(default_factory=list)

    @property
    def responses(self) -> list[Response]:
        return [response for subgroup in self.subgroups for response in subgroup.responses]


@dataclass
class Progress:
    """How far a run is. Prompts and random numbers follow from the step, so this is the data position too."""

    step: int = 0
    # The step's metrics, until its evaluation is over and its row is written.
    unlogged: Metrics | None = field(default_factory=dict)


class Engine(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: Callable[[int], None]
    ) -> list[list[Response]]:
        """Sample from the policy's weights as they are now. All ranks call this together.

        `on_finished` is called often, with the number of responses that have just ended. It may raise.
        """


class Tracker:
    """Hears what happens in a run, on rank 0. For a step: its samples, any evaluation, then its row."""

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        """Every response that the step trained on."""

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        """A response to each of the first few held-out prompts."""

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        """The step's row of figures."""


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that exist."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
