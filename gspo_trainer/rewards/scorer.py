"""Runs every reward on every response. `results.py` checks what comes back, and adds it up."""

import asyncio
import inspect
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.data.columns import Row, Unscorable
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.calls import NestableLoop, Raised, Unscored, plain_result, run_calls, source_digest
from gspo_trainer.rewards.forms import Attempt, EnvReward, Reward, RewardContext
from gspo_trainer.rewards.results import batch_results, combine, with_broken_ranked_last, with_figures
from gspo_trainer.rewards.workers import WorkerPool
from gspo_trainer.runtime.signals import breaking_off
from gspo_trainer.types import Episode, Group, Score, ScoredGroup
from gspo_trainer.user_code import named_parameters, users_traceback

TRUNCATED = "truncated, with scoring.skip_truncated on"
MAX_DEFAULT_WORKERS = 8
SMALLEST_BATCH_TIMED = 10  # a batch reward may load a model on its first call, however small the batch


class Scorer:
    """Scores groups of responses with a run's rewards."""

    def __init__(
        self,
        entries: Sequence[RewardEntry],
        config: ScoringConfig,
        episode_fields: tuple[str, ...] = (),
        env_reward_name: str | None = None,
    ) -> None:
        """With a `env_reward_name`, what each episode was paid counts as one more reward, of that name."""
        self.config = config
        self.rewards = [Reward(_with_sign(entry), episode_fields) for entry in entries]
        self._counted: list[Reward | EnvReward] = [*self.rewards]
        if env_reward_name:
            self._counted.append(EnvReward(RewardEntry(env_reward_name, env_reward_name)))
        self._row_checks: list[Callable[[Row], None]] = []
        self._row_checks += [GoldCheck(reward) for reward in self.rewards if GoldCheck.applies_to(reward)]
        self._row_checks += [reward.check_whole_row for reward in self.rewards if reward.check_whole_row]
        self._loop = NestableLoop()  # one for the whole run: async clients bind to it
        self._pool: WorkerPool | None = None

    @property
    def names(self) -> list[str]:
        """Of all that counts as a reward."""
        return [reward.entry.name for reward in self._counted]

    @property
    def weights(self) -> dict[str, float]:
        """By those names."""
        return {reward.entry.name: reward.entry.weight for reward in self._counted}

    def start_workers(self) -> None:
        """Start the processes that run per-response rewards. Call this early, so they load while the model does."""
        entries = [reward.entry for reward in self.rewards if reward.needs_worker]
        size = self.config.workers
        if size is None:
            size = _default_worker_count()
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
        for check in self._row_checks:
            check(row)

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
        for reward in self.rewards:
            if parameter in named_parameters(reward.function):
                return reward.entry.name
        return None

    def code_digests(self) -> dict[str, str]:
        """A digest of the file of each reward that is the user's own, by the reward's name."""
        digests = {reward.entry.name: source_digest(reward.entry.fn) for reward in self.rewards}
        return {name: digest for name, digest in digests.items() if digest}

    def score(self, groups: Sequence[Group], context: RewardContext, training: bool) -> list[ScoredGroup]:
        """Give every response of the groups its score. Only training skips truncated ones, and ranks broken ones."""
        attempts = [Attempt(group.prompt, episode) for group in groups for episode in group.episodes]

        scores = self._score_attempts(attempts, context, skip_truncated=training and self.config.skip_truncated)

        scored_groups = []
        start = 0
        for group in groups:
            end = start + len(group.episodes)
            episodes = list(map(_without_environment, group.episodes))
            own = with_broken_ranked_last(scores[start:end], self.weights) if training else scores[start:end]
            scored_groups.append(ScoredGroup(group.prompt, episodes, own))
            start = end
        return scored_groups

    def _score_attempts(self, attempts: list[Attempt], context: RewardContext, skip_truncated: bool) -> list[Score]:
        wanted = {}
        for number, attempt in enumerate(attempts):
            if not (skip_truncated and attempt.episode.truncated):
                wanted[number] = attempt

        results_by_reward = []
        for reward in self._counted:
            if isinstance(reward, EnvReward):
                results_by_reward.append({number: _env_reward(attempt.episode) for number, attempt in wanted.items()})
            elif reward.batched:
                results_by_reward.append(self._run_batched(reward, wanted, context))
            else:
                results_by_reward.append(self._run_per_response(reward, wanted, context))

        skipped = Score(None, dict.fromkeys(self.names), TRUNCATED)
        scores = [skipped] * len(attempts)
        for number, attempt in wanted.items():
            own_results = [results[number] for results in results_by_reward]
            scores[number] = combine(self._counted, own_results, attempt)
            if isinstance(env_reward := _env_reward(attempt.episode), Unscored) and scores[number].total is not None:
                scores[number] = replace(
                    scores[number], total=None, unscored_because=env_reward.reason
                )  # it was not played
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
            returned = call_with_deadline(partial(reward.function, **arguments), seconds, self._loop)
        except Overdue:
            return dict.fromkeys(
                attempts, Unscored(f"no result for the batch within scoring.batch_timeout ({seconds:g} s)")
            )
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(_batch_failure_message(name, error, batch)) from None

        results = map(plain_result, batch_results(name, returned, expected=len(batch)))
        return {number: with_figures(result, logged) for number, result in zip(attempts, results, strict=True)}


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


def _default_worker_count() -> int:
    """Allow one worker per core of this rank's share of the machine, up to a limit."""
    ranks_on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = (os.cpu_count() or 1) // ranks_on_machine
    return min(max(cores, 1), MAX_DEFAULT_WORKERS)


def _batch_failure_message(name: str, error: BaseException, batch: list[Attempt]) -> str:
    message = (
        f"The reward '{name}' raised:\n{users_traceback(error)}\n"
        f"It was given {len(batch)} responses. The first:\n{batch[0].describe()}"
    )
    if "string indices" in str(error) and not batch[0].prompt.messages:
        message += "\nIf it expects chat messages, set data.chat=true."
    return message


# MERGED: Gives a batch reward a deadline. It runs in the trainer's own process, so it is interrupted and not
class Overdue(KeyboardInterrupt):
    """The deadline has passed. As a `KeyboardInterrupt`, it gets through `except Exception` and an event loop."""


def call_with_deadline(call: Callable[[], Any], seconds: float, loop: asyncio.AbstractEventLoop) -> Any:
    """Return what the call returns, awaited if need be, or raise `Overdue`."""
    deadline = time.monotonic() + seconds

    def lateness() -> Overdue | None:
        return Overdue() if time.monotonic() > deadline else None

    with breaking_off(lateness):
        returned = call()
        if not inspect.isawaitable(returned):
            return returned
        task = asyncio.ensure_future(returned, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # or one that was broken off would go on during the next call


# MERGED: Finds the rows whose gold answer a built-in reward cannot read, so that they are dropped before trai
THOROUGH_CHECKS = 2000  # different answers; math-verify needs milliseconds for one


class GoldCheck:
    """Asks one reward about each row's answer: thoroughly for the first ones, and by their look after that."""

    def __init__(self, reward: Reward) -> None:
        self._name = reward.entry.name
        self._can_use: Callable[[Any], Any] = vars(reward.function)["can_use_answer"]
        self._may_use: Callable[[Any], Any] | None = getattr(reward.function, "may_use_answer", None)
        self._verdicts: dict[str, bool] = {}

    @staticmethod
    def applies_to(reward: Reward) -> bool:
        """Whether the reward can judge a row's answer beforehand, and leaves a response unscored without one."""
        has_check = "can_use_answer" in getattr(reward.function, "__dict__", ())
        return has_check and "answer" not in reward.args and reward.entry.weight != 0

    def __call__(self, row: Row) -> None:
        """Raise `Unscorable` if the reward cannot read the row's answer."""
        answer = row["answer"]
        if not self._is_usable(answer):
            raise Unscorable(f"'{self._name}' cannot read the answer {answer!r:.60}")

    def _is_usable(self, answer: Any) -> Any:
        if self._may_use is None:
            return self._can_use(answer)
        key = answer if isinstance(answer, str) else repr(answer)
        verdict = self._verdicts.get(key)
        if verdict is not None:
            return verdict
        if len(self._verdicts) >= THOROUGH_CHECKS:
            return self._may_use(answer)
        self._verdicts[key] = bool(self._can_use(answer))
        return self._verdicts[key]
