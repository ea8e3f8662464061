"""Runs every reward on every response, checks the results, and adds them up into each response's `Score`."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.data.columns import Row, as_lists
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.calls import Broken, NestableLoop, Raised, Unscored, as_float, plain_result, run_calls
from gspo_trainer.rewards.forms import Attempt, Reward, RewardContext
from gspo_trainer.rewards.workers import WorkerPool
from gspo_trainer.runtime.signals import breaking_off
from gspo_trainer.types import Episode, Group, Score, ScoredGroup
from gspo_trainer.user_code import file_digest, users_traceback

TRUNCATED = "truncated, with scoring.skip_truncated on"
MAX_DEFAULT_WORKERS = 8
SMALLEST_BATCH_TIMED = 10  # a batch reward may load a model on its first call, however small the batch
LARGEST_REWARD = 1e100  # so that sums and squares stay finite
BROKE = " on this response"  # ends the cause of a failure that the response brought about


class Scorer:
    """Scores groups of responses with a run's rewards."""

    def __init__(
        self,
        entries: Sequence[RewardEntry],
        config: ScoringConfig,
        episode_fields: tuple[str, ...] = (),
        env_reward_name: str | None = None,
    ) -> None:
        """With `env_reward_name`, the reward from each episode's environment or agent counts too, under that name."""
        self.config = config
        self.rewards = [Reward(_with_sign(entry), episode_fields) for entry in entries]
        self._counted: list[Reward | _EnvReward] = [*self.rewards]
        if env_reward_name:
            self._counted.append(_EnvReward(RewardEntry(env_reward_name, env_reward_name)))
        self._loop = NestableLoop()  # one for the whole run: async clients bind to it
        self._pool: WorkerPool | None = None

    @property
    def names(self) -> list[str]:
        """The names of all that counts as a reward."""
        return [reward.entry.name for reward in self._counted]

    @property
    def weights(self) -> dict[str, float]:
        """The weights, by those names."""
        return {reward.entry.name: reward.entry.weight for reward in self._counted}

    def start_workers(self) -> None:
        """Start the processes that run per-response rewards. Call this early, so they load while the model does."""
        entries = [reward.entry for reward in self.rewards if reward.needs_worker]
        size = self.config.workers
        if size is None:  # one for each core of this rank's share of the machine
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            size = min(max(cores, 1), MAX_DEFAULT_WORKERS)
        if entries and size:
            self._pool = WorkerPool(entries, size, self.config)

    def close(self) -> None:
        """End the worker processes and the event loop."""
        if self._pool:
            self._pool.close()
        self._loop.set_exception_handler(lambda *_: None)  # calls that were broken off are still pending
        self._loop.close()

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that a reward needs."""
        for reward in self.rewards:
            reward.check_row(row)

    def check_scorable(self, row: Row) -> None:
        """As `check_row`, and raise `Unscorable` if a reward would leave every response to the row unscored."""
        self.check_row(row)
        for reward in self.rewards:
            reward.check_answer(row)
        for reward in self.rewards:
            if reward.check_whole_row:
                reward.check_whole_row(as_lists(row))

    def columns(self) -> set[str] | None:
        """The columns that some reward can read besides `answer`, or None if one gets them all."""
        names: set[str] = set()
        for reward in self.rewards:
            if reward.columns is None:
                return None
            names.update(reward.columns)
        return names

    def first_asking_for(self, parameter: str) -> str | None:
        """The name of a reward that has this parameter, if any has."""
        return next((reward.entry.name for reward in self.rewards if parameter in reward.parameters), None)

    def may_see_instances(self) -> bool:
        """Whether a reward asks for the episodes' environments, or gets them among its other keywords."""
        return any(reward.may_see_instances for reward in self.rewards)

    def code_digests(self) -> dict[str, str]:
        """A digest of the file of each reward that is the user's own, by the reward's name."""
        digests = {reward.entry.name: file_digest(reward.entry.fn) for reward in self.rewards if not reward.is_builtin}
        return {name: digest for name, digest in digests.items() if digest}

    def score(self, groups: Sequence[Group], context: RewardContext, training: bool) -> list[ScoredGroup]:
        """Give every response of the groups its score. Only training skips truncated ones, and ranks broken ones."""
        attempts = [Attempt(group.prompt, episode) for group in groups for episode in group.episodes]
        scores = iter(self._score_attempts(attempts, context, skip_truncated=training and self.config.skip_truncated))
        scored_groups = []
        for group in groups:
            own = list(islice(scores, len(group.episodes)))
            if training:
                own = _with_broken_ranked_last(own, self.weights)
            scored_groups.append(ScoredGroup(group.prompt, list(map(_without_environment, group.episodes)), own))
        return scored_groups

    def _score_attempts(self, attempts: list[Attempt], context: RewardContext, skip_truncated: bool) -> list[Score]:
        wanted = dict(enumerate(attempts))
        if skip_truncated:
            wanted = {number: attempt for number, attempt in wanted.items() if not attempt.episode.truncated}
        failed = {
            number: each for number, each in wanted.items() if each.episode.dialogue and each.episode.dialogue.failed
        }
        wanted = {number: attempt for number, attempt in wanted.items() if number not in failed}
        results_by_reward = []
        for reward in self._counted:
            if isinstance(reward, _EnvReward):
                results_by_reward.append({number: _env_reward(attempt.episode) for number, attempt in wanted.items()})
            elif reward.batched:
                results_by_reward.append(self._run_batched(reward, wanted, context))
            else:
                results_by_reward.append(self._run_per_response(reward, wanted, context))

        scores = [Score(None, dict.fromkeys(self.names), TRUNCATED)] * len(attempts)
        for number, attempt in failed.items():
            cause = _env_reward(attempt.episode)
            because = f"{cause.reason}\nIt kept failing{BROKE}" if isinstance(cause, Broken) else cause.reason
            scores[number] = Score(None, dict.fromkeys(self.names), because)
        for number, attempt in wanted.items():
            score = _combine(self._counted, [results[number] for results in results_by_reward], attempt)
            env_reward = _env_reward(attempt.episode)
            if isinstance(env_reward, Unscored) and score.total is not None:  # the episode could not run
                score = replace(score, total=None, unscored_because=env_reward.reason)
            scores[number] = score
        return scores

    def _run_per_response(self, reward: Reward, attempts: dict[int, Attempt], context: RewardContext) -> dict[int, Any]:
        """Call a native or verl reward once per response. The results have the same keys as `attempts`."""
        name = reward.entry.name
        calls = {number: reward.arguments(attempt, context) for number, attempt in attempts.items()}
        results: dict[int, Any] = {}
        if self._pool and reward.needs_worker:
            results = self._pool.run(name, calls, reward.is_async)
        else:
            run_calls(reward.function, calls, self.config, self._loop, report=results.__setitem__)
        for number, result in results.items():
            if isinstance(result, Raised):
                raise UserError(f"The reward '{name}' raised:\n{result.traceback}\n{attempts[number].describe()}")
        return results

    def _run_batched(self, reward: Reward, attempts: dict[int, Attempt], context: RewardContext) -> dict[int, Any]:
        """Call a TRL reward once with all the responses. The results have the same keys as `attempts`."""
        if not attempts:
            return {}
        name = reward.entry.name
        batch = list(attempts.values())
        logged: dict[str, float] = {}
        seconds = self.config.batch_timeout or self.config.timeout * max(len(batch), SMALLEST_BATCH_TIMED)
        try:
            arguments = reward.batch_arguments(batch, context, log_metric=logged.__setitem__)
            returned = self._call_with_deadline(reward, arguments, seconds)
        except _Overdue:
            reason = f"no result for the batch within scoring.batch_timeout ({seconds:g} s)"
            return dict.fromkeys(attempts, Unscored(reason))
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            is_misread = "string indices" in str(error) or isinstance(error, IndexError)
            wants_messages = is_misread and not batch[0].prompt.messages
            advice = "\nIf it expects chat messages, set data.chat=true." if wants_messages else ""
            raise UserError(
                f"The reward '{name}' raised:\n{users_traceback(error)}\n"
                f"It was given {len(batch)} responses. The first:\n{batch[0].describe()}{advice}"
            ) from None
        results = map(plain_result, _checked_batch(name, returned, expected=len(batch)))
        # The metrics that it logged go beside each score, in the form that verl's rewards use.
        with_metrics = [logged | (each if isinstance(each, dict) else {"score": each}) for each in results]
        return dict(zip(attempts, with_metrics, strict=True))

    def _call_with_deadline(self, reward: Reward, arguments: dict[str, Any], seconds: float) -> Any:
        """A batch reward runs in the trainer's own process, so it cannot be killed. `_Overdue` interrupts it."""
        deadline = time.monotonic() + seconds
        with breaking_off(lambda: _Overdue() if time.monotonic() > deadline else None):
            returned = reward.function(**arguments)
            if not inspect.isawaitable(returned):
                return returned
            task = asyncio.ensure_future(returned, loop=self._loop)
            try:
                return self._loop.run_until_complete(task)
            finally:
                task.cancel()  # or one that was broken off would go on during the next call


class _EnvReward(NamedTuple):
    """Stands among the rewards for the one that an environment or an agent gives."""

    entry: RewardEntry
    batched: bool = True  # as for a TRL reward, None means that it is not meant for this episode


class _Overdue(KeyboardInterrupt):
    """The deadline has passed. As a `KeyboardInterrupt`, it gets through `except Exception` and an event loop."""


def _with_sign(entry: RewardEntry) -> RewardEntry:
    """An unfinished response gets a reward's worst score, and under a negative weight that is its highest."""
    if entry.weight < 0 and entry.fn in ("judge", "regex", "reward_model"):
        return replace(entry, args=entry.args | {"is_penalty": True})
    return entry


def _env_reward(episode: Episode) -> Any:
    return episode.dialogue and episode.dialogue.env_reward


def _without_environment(episode: Episode) -> Episode:
    """A scored episode goes to other ranks, where the user's object cannot follow."""
    if episode.dialogue is None:
        return episode
    return replace(episode, dialogue=replace(episode.dialogue, environment=None))


def _checked_batch(name: str, returned: Any, expected: int) -> Sequence[Any]:
    """Check that a TRL reward returned one result per response, and give them as a sequence."""
    if hasattr(returned, "tolist"):
        returned = returned.tolist()
    is_list = isinstance(returned, list | tuple)
    if is_list and len(returned) == expected and not any(isinstance(value, str) for value in returned):
        return returned
    got = f"{len(returned)} values ({returned!r:.60})" if is_list else f"{returned!r:.60}"
    raise UserError(f"The reward '{name}' returned {got} for {expected} responses; it must return a number for each.")


def _checked_number(name: str, result: Any, attempt: Attempt) -> float | None:
    """Read a result as a finite number, or as None if the reward gave no score."""
    if result is None or isinstance(result, Unscored):
        return None
    value = as_float(result)
    if value is None or abs(value) > LARGEST_REWARD:
        raise UserError(
            f"The reward '{name}' returned {result!r:.60}; it must return a finite number or None. "
            f"The largest size allowed is {LARGEST_REWARD:g}.\n"
            f"{attempt.describe()}"
        )
    return None if math.isnan(value) else value


def _combine(rewards: Sequence[Reward | _EnvReward], results: Sequence[Any], attempt: Attempt) -> Score:
    """Add up one response's results, by their rewards' weights. A failure leaves it unscored, and never counts as 0."""
    parts: dict[str, float | None] = {}
    extras: dict[str, float] = {}
    outcomes: dict[str, str] = {}
    terms = []
    failures: list[str] = []
    for reward, result in zip(rewards, results, strict=True):
        name = reward.entry.name
        if isinstance(result, Mapping) and "score" in result:  # verl's way of reporting more metrics
            for key, reported in result.items():
                if key != "score" and (metric := as_float(reported)) is not None and abs(metric) <= LARGEST_REWARD:
                    extras[f"{name}/{key}"] = metric
            if isinstance(result.get("outcome"), str):
                outcomes[name] = result["outcome"]
            result = result["score"]
        value = parts[name] = _checked_number(name, result, attempt)
        if not reward.entry.weight:
            continue  # it is only logged
        if value is not None:
            terms.append(reward.entry.weight * value)
        elif isinstance(result, Broken):
            failures.insert(0, f"'{name}': {result.reason}{BROKE}")
        elif isinstance(result, Unscored):
            failures.append(f"'{name}': {result.reason}")
        elif not reward.batched:  # to TRL, None means that a reward is not meant for this row
            failures.append(f"'{name}' returned None or NaN")

    if failures:
        return Score(None, parts, failures[0], extras, outcomes)
    weighted_names = [repr(reward.entry.name) for reward in rewards if reward.entry.weight]
    if weighted_names and not terms:
        return Score(None, parts, f"{', '.join(weighted_names)} returned None or NaN", extras, outcomes)
    return Score(math.fsum(terms), parts, None, extras, outcomes)


def _with_broken_ranked_last(scores: list[Score], weights: Mapping[str, float]) -> list[Score]:
    """Give each response that broke a reward the worst of its group. It keeps its cause, so it counts as a failure."""
    totals = {score.total for score in scores if score.total is not None}
    if not totals:  # the prompt or the reward is at fault
        return scores
    others = [score.parts for score in scores if score.total is not None]
    if len(totals) == 1:  # or it would tie with a group that is all right
        totals.add(0.0)
        others.append(dict.fromkeys(weights, 0.0))
    worst = {}  # of each reward too, because an advantage may read those and not the total
    for name, weight in weights.items():
        values = [value for parts in others if (value := parts[name]) is not None]
        if weight and values:
            worst[name] = min(values) if weight > 0 else max(values)
    return [
        replace(score, total=min(totals), parts=score.parts | worst)
        if (score.unscored_because or "").endswith(BROKE)
        else score
        for score in scores
    ]
