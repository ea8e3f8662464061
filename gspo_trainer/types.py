"""The records that pass between the stages of a step, and the protocols that the stages meet.

    Prompt -> Group -> ScoredGroup -> MicroBatch -> loss

Records are frozen: a stage returns its result, and fills in no argument.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

ONLY_TASK = ""  # the name of the task of a run that has no mixture

Messages = list[dict[str, Any]]
Metrics = dict[str, float | None]  # None: the metric does not exist for this step
SampleRow = dict[str, Any]  # a line of samples.jsonl
FinishReason = Literal["stop", "length"]
# Hears how much more of a phase's work is done.
Advance = Callable[[int], None]
# Starts a phase of the progress display, given its name and how much there is to do (0 if that is unknown).
StartPhase = Callable[[str, int], Advance]
# The user's function that gets each step's row of metrics. It stops the run by returning True.
OnStep = Callable[[dict[str, Any]], object]
T = TypeVar("T")
# Work that yields a future whenever it has to wait, and is resumed when that is done. Meanwhile other work runs.
Routine = Generator[Future[Any], None, T]


def waited(future: Future[T]) -> Routine[T]:
    """The future's result, as in `result = yield from waited(future)`."""
    yield future
    return future.result()


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that exist, or None if none does."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def standard_error(values: Iterable[float | None]) -> float | None:
    """The standard error of the mean of the values that exist. It needs two."""
    present = [value for value in values if value is not None]
    if len(present) < 2:
        return None
    return stdev(present) / len(present) ** 0.5


@dataclass(frozen=True)
class ModelInput:
    """All that the model reads before a response."""

    ids: list[int]

    def __hash__(self) -> int:
        return hash(tuple(self.ids))

    def followed_by(self, ids: list[int]) -> ModelInput:
        """With more tokens at its end."""
        return replace(self, ids=self.ids + ids)

    def first(self, count: int) -> ModelInput:
        """Its opening."""
        return replace(self, ids=self.ids[:count])


@dataclass(frozen=True)
class Prompt:
    """A row of the data, made ready for the model."""

    input: ModelInput
    content: str | Messages  # as the data gives it, after `data.prompt_template`
    text: str  # as the model sees it, after the chat template
    messages: Messages | None  # set where the data is conversational in TRL's sense
    row: dict[str, Any]
    row_index: int | None = None  # in its data, from 0
    task: str = ONLY_TASK
    marks: Sequence[int] = ()  # by which it is known in any task, spelling or later run

    @property
    def ids(self) -> list[int]:
        """Its tokens."""
        return self.input.ids


def prompt_text(prompt: str | Messages) -> str:
    """A row's prompt as text, whether the row holds text or chat messages."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)


class TopKTopP(NamedTuple):
    """Which of the likeliest tokens may be drawn: the first `top_k`, and of those the fewest that hold `top_p`."""

    top_k: int | None = None
    top_p: float | None = None

    @property
    def is_on(self) -> bool:
        """Whether any token can be left out."""
        return bool(self.top_k) or (self.top_p or 1) < 1


@dataclass(frozen=True)
class SamplingParams:
    """How an engine draws tokens, and when it stops."""

    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_ids: frozenset[int]
    truncation: TopKTopP = field(default_factory=TopKTopP)
    # Given the ids of a turn so far, whether the newest one completes a stop string.
    ends_turn: Callable[[Sequence[int]], bool] | None = None

    @property
    def distribution(self) -> tuple[float, TopKTopP]:
        """Rows can be decoded together only if they agree in this."""
        return self.temperature, self.truncation


@dataclass(frozen=True)
class Request:
    """Asks an engine for one response per seed."""

    prompt: ModelInput
    seeds: list[int]


class TeacherScores(NamedTuple):
    """What a teacher makes of a response."""

    logprobs: list[float]  # for each sampled token
    coef: float


@dataclass(frozen=True)
class Response:
    """All the tokens that follow a prompt.

    The model sampled some of them. Any others were supplied, as a tool's result is: the model attends to those, but
    they have no log-prob, and count in no loss and no metric.
    """

    ids: list[int]  # never tokenized again; the stop token is included
    sampled: list[bool]  # for each id, whether the model sampled it
    sampler_logprobs: list[float]  # for each sampled token
    finish_reason: FinishReason
    weights_step: int  # how many steps the weights that sampled it had been trained for
    teacher: TeacherScores | None = None

    @classmethod
    def all_sampled(
        cls, ids: list[int], logprobs: Sequence[float] = (), finish_reason: FinishReason = "stop", weights_step: int = 0
    ) -> Response:
        """A response with no supplied tokens. A made-up one, as in a start-up trial, needs only its ids."""
        return cls(ids, [True] * len(ids), list(logprobs), finish_reason, weights_step)

    @property
    def truncated(self) -> bool:
        """Whether it hit the length limit."""
        return self.finish_reason == "length"

    @property
    def sampled_ids(self) -> list[int]:
        """The tokens that training and the metrics are about."""
        return list(compress(self.ids, self.sampled))

    @property
    def sampled_count(self) -> int:
        """The response's length, as the objective and the metrics count it."""
        return sum(self.sampled)

    def first(self, count: int) -> Response:
        """The response as it was after its first `count` tokens."""
        if count >= len(self.ids):
            return self
        sampled = self.sampled[:count]
        logprobs = self.sampler_logprobs[: sum(sampled)]
        return replace(self, ids=self.ids[:count], sampled=sampled, sampler_logprobs=logprobs, finish_reason="length")


@dataclass(frozen=True)
class Segment:
    """One token sequence of an episode: exactly what the model saw, and what followed."""

    prompt: ModelInput
    response: Response


@dataclass(frozen=True)
class ToolUse:
    """One call of a tool by the model."""

    name: str | None  # None: there is no such tool
    failed: bool | None = None  # None, here and below: an agent ran the tool, out of our sight
    seconds: float | None = None


@dataclass(frozen=True)
class Dialogue:
    """What happened in an episode with tools, an environment or an agent."""

    messages: Messages
    opening: int  # how many of the messages are the prompt. The model wrote every assistant's message after those.
    out_of_turns: bool = False
    tool_uses: Sequence[ToolUse] = ()
    env_reward: Any = None  # what the environment or the agent gave, as a reward would return it
    environment: Any = None  # for the rewards to look at. It is gone once the episode is scored.
    last_prompt_text: str | None = None  # what the last reply followed, which may have opened its thinking
    retries: int = 0  # how many attempts had failed before this one
    failed: bool = False  # so did this one, and `env_reward` says why

    @property
    def after_prompt(self) -> Messages:
        """The model's replies, and what it was told in between."""
        return self.messages[self.opening :]

    @property
    def turns(self) -> int:
        """How often the model replied."""
        return sum(message["role"] == "assistant" for message in self.after_prompt)


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt, which gets one reward. It has several segments only if its history was rewritten."""

    segments: list[Segment]
    completion: str  # the model's last reply as text, for rewards and people
    truncated: bool  # whether the length limit ended it
    dialogue: Dialogue | None = None

    @classmethod
    def of_one_turn(cls, prompt: ModelInput, response: Response, completion: str = "") -> Episode:
        """A plain response to a prompt."""
        return cls([Segment(prompt, response)], completion, response.truncated)

    @property
    def sampled_count(self) -> int:
        """The episode's length, as the objective and the metrics count it."""
        return sum(segment.response.sampled_count for segment in self.segments)


@dataclass(frozen=True)
class Group:
    """A prompt with its episodes. Advantages compare the episodes within a group."""

    prompt: Prompt
    episodes: list[Episode]

    @property
    def responses(self) -> list[Response]:
        """Those of all the episodes' segments."""
        return [segment.response for episode in self.episodes for segment in episode.segments]


@dataclass(frozen=True)
class Score:
    """What the rewards gave one episode."""

    total: float | None  # None: the response is unscored
    parts: dict[str, float | None]  # by the name of the reward, unweighted
    unscored_because: str | None = None
    extras: dict[str, float] = field(default_factory=dict)  # other metrics that a reward reported
    outcomes: dict[str, str] = field(default_factory=dict)  # a reward's word on what happened, by its name

    def metric(self, name: str) -> float | None:
        """One reward, or a metric that one reported, unweighted."""
        return self.parts.get(name, self.extras.get(name))


@dataclass(frozen=True)
class ScoredGroup(Group):
    """A group with a score for each episode."""

    scores: list[Score]

    @property
    def flat(self) -> bool:
        """Whether its rewards are all equal, so that it teaches nothing."""
        return len({score.total for score in self.scores} - {None}) < 2

    def joined(self, other: ScoredGroup) -> ScoredGroup:
        """With the episodes of another group of the same prompt after its own."""
        return ScoredGroup(self.prompt, self.episodes + other.episodes, self.scores + other.scores)


@dataclass(frozen=True)
class Subgroup:
    """A prompt with those of its responses that share a pass."""

    prompt: ModelInput
    responses: list[Response]


def responses_in(groups: Iterable[Group | Subgroup]) -> list[Response]:
    """The responses of all the groups, in order."""
    return [response for group in groups for response in group.responses]


def episodes_in(groups: Iterable[Group]) -> list[Episode]:
    """The episodes of all the groups, in order."""
    return [episode for group in groups for episode in group.episodes]


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass holds. Tensors are [responses, most sampled tokens, ...], with 0 past a last token."""

    subgroups: list[Subgroup]
    advantages: list[float]
    shares: list[float]  # of each response in its episode's sampled tokens: 1, unless the history was rewritten
    weights: list[float]  # in the objective: its share, times what `gspo.weighting` gives the episode
    filler: bool = False  # only keeps this rank in step with the others
    trunk: tuple[ModelInput, ...] = ()  # openings, computed once for the consecutive passes that have this trunk
    # What the loss holds constant, by name: "old_logprobs", "reference_logprobs" and "old_experts/ROUTER".
    # With no "old_logprobs" the policy has not changed yet, so the pass itself gives them.
    per_token: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def responses(self) -> list[Response]:
        """In the order of the log-probs' rows."""
        return responses_in(self.subgroups)

    def holding(self, **tensors: Tensor) -> MicroBatch:
        """The batch with these among its per-token tensors."""
        return replace(self, per_token={**self.per_token, **tensors})


@dataclass(frozen=True)
class Step:
    """What a finished step did."""

    number: int  # from 1. Those of a warm start come before that, up to 0
    groups: list[ScoredGroup]
    advantages: list[list[float]]
    metrics: Metrics


@dataclass(frozen=True)
class History:
    """What the choice of prompts needs of the steps so far, by the name of each task."""

    drawn: dict[str, int] = field(default_factory=dict)  # its place in its data
    rewards: dict[str, list[float | None]] = field(default_factory=dict)  # each step's mean
    flat: dict[str, list[int]] = field(default_factory=dict)  # the sorted hashes of prompts whose last group was flat

    def rewards_before(self, step: int, task: str) -> tuple[float | None, ...]:
        """With None for the steps that have none on record."""
        known = self.rewards.get(task, [])
        return (*known, *[None] * (step - 1 - len(known)))


class Best(NamedTuple):
    """The evaluated step that leads in the metric that `checkpoint.best` names."""

    metric: str
    step: int
    value: float

    def beats(self, other: Best | None) -> bool:
        """Of two that are equal, the earlier one stays. A minus sign before the metric asks for the lowest."""
        if other is None:
            return True
        return self.value < other.value if self.metric.startswith("-") else self.value > other.value


class Sequences(Protocol):
    """Takes sampling work as it comes. A sequence is a prompt and the turns that follow it, known by a number."""

    def submit(self, request: Request, sampling: SamplingParams) -> list[int]:
        """Start a sequence for each seed, and queue its first turn."""

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        """After a turn, add tokens that the model did not sample, and queue the next turn.

        They count towards `max_new_tokens`, and must leave room for one sampled token.
        """

    def poll(self) -> dict[int, Response] | None:
        """Do a little work, and return the whole response so far of each sequence whose turn has just ended.

        None means that there was no work. Ranks that share a copy of the model poll together, and get None together.
        """

    def release(self, sequence: int) -> None:
        """Drop a sequence and its cache, in a turn or after one."""


class Engine(Sequences, Protocol):
    """Samples from a copy of the policy's weights. All ranks load and unload together."""

    def load(self, weights_step: int) -> None:
        """Take the policy's weights as they are now. This comes once for each version that is sampled from."""

    def anyone_expects_work(self, expects_work: bool) -> bool:
        """After a poll that gave None, whether this rank or one that shares its copy of the model must poll again."""

    def unload(self) -> None:
        """Give the memory back to the updates, until the next `load`. No sequence outlasts it."""

    def release_kept_memory(self) -> bool:
        """Free whatever `unload` kept for speed, and keep nothing from now on. Returns whether there was any.

        A rank that has run out of memory calls this alone.
        """


class Tracker:
    """Hears what happens in a run, on rank 0. For a step: its samples, any evaluation, then its row."""

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        """Every response that the step trained on."""

    def log_trained(self, step: int, marks: Sequence[int]) -> None:
        """The marks of the step's prompts."""

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        """A response to each of the first few held-out prompts."""

    def log_held_out_rewards(self, step: int, rewards: dict[str, float]) -> None:
        """The mean reward of every held-out prompt that was scored, by a digest of its row."""

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        """The step's row of metrics."""
