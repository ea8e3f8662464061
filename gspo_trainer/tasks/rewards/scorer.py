"""Runs every reward on every response. `results.py` checks what comes back, and adds it up."""

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.errors import ScoringFailed, UserError
from gspo_trainer.tasks.data.columns import Row
from gspo_trainer.tasks.rewards.calls import NestableLoop, Raised, run_calls
from gspo_trainer.tasks.rewards.forms import Attempt, Reward, RewardContext
from gspo_trainer.tasks.rewards.loading import users_traceback
from gspo_trainer.tasks.rewards.results import batch_results, combine, with_figures
from gspo_trainer.tasks.rewards.workers import WorkerPool
from gspo_trainer.types import Group, Score, ScoredGroup

TRUNCATED = "truncated, with scoring.skip_truncated on"
MAX_DEFAULT_WORKERS = 8


class Scorer:
    """Scores groups of responses with a run's rewards."""

    def __init__(self, entries: Sequence[RewardEntry], config: ScoringConfig) -> None:
        self.config = config
        self.rewards = [Reward(entry) for entry in entries]
        self._loop = NestableLoop()  # one for the whole run: async clients bind to it
        self._pool: WorkerPool | None = None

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
        self._loop.close()

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that a reward needs."""
        for reward in self.rewards:
            reward.check_row(row)

    def unusable_answers(self, placed_rows: Iterable[tuple[str, Row]]) -> list[str]:
        """Describe each row whose gold answer a built-in reward cannot read, one line per row and reward."""
        checks = []
        for reward in self.rewards:
            can_use_answer = getattr(reward.function, "can_use_answer", None)
            if can_use_answer and "answer" not in reward.args:
                checks.append((reward.entry.name, can_use_answer))
        if not checks:
            return []  # without reading any row

        lines = []
        for place, row in placed_rows:
            for name, can_use_answer in checks:
                if not can_use_answer(row["answer"]):
                    lines.append(f"{place}: '{name}' cannot read the answer {row['answer']!r:.60}")
        return lines

    def score(self, groups: Sequence[Group], context: RewardContext, training: bool) -> list[ScoredGroup]:
        """Give every response of the groups its score. `scoring.skip_truncated` applies only in training."""
        attempts = []
        for group in groups:
            for response, completion in zip(group.responses, group.completions, strict=True):
                attempts.append(Attempt(group.prompt, response, completion))

        scores = self._score_attempts(attempts, context, skip_truncated=training and self.config.skip_truncated)

        scored_groups = []
        start = 0
        for group in groups:
            end = start + len(group.responses)
            scored_groups.append(ScoredGroup(group.prompt, group.responses, group.completions, scores[start:end]))
            start = end
        return scored_groups

    def require_mostly_scored(self, groups: Sequence[ScoredGroup]) -> None:
        """Stop the run, naming the commonest causes, if more responses are unscored than the config allows."""
        attempted = 0
        reasons: Counter[str] = Counter()
        for group in groups:
            for score in group.scores:
                if score.unscored_because == TRUNCATED:
                    continue  # skipping is no failure
                attempted += 1
                if score.unscored_because is not None:
                    reasons[score.unscored_because] += 1

        if reasons.total() > self.config.max_unscored * attempted:
            causes = "".join(f"\n  {count} x {reason}" for reason, count in reasons.most_common(3))
            raise ScoringFailed(
                f"{reasons.total()} of {attempted} responses could not be scored, "
                f"more than scoring.max_unscored={self.config.max_unscored:g} allows:{causes}"
            )

    def _score_attempts(self, attempts: list[Attempt], context: RewardContext, skip_truncated: bool) -> list[Score]:
        wanted = {}
        for number, attempt in enumerate(attempts):
            if not (skip_truncated and attempt.response.truncated):
                wanted[number] = attempt

        results_by_reward = []
        for reward in self.rewards:
            if reward.batched:
                results_by_reward.append(self._run_batched(reward, wanted, context))
            else:
                results_by_reward.append(self._run_per_response(reward, wanted, context))

        skipped = Score(None, {reward.entry.name: None for reward in self.rewards}, TRUNCATED)
        scores = [skipped] * len(attempts)
        for number, attempt in wanted.items():
            own_results = [results[number] for results in results_by_reward]
            scores[number] = combine(self.rewards, own_results, attempt)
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
        try:
            arguments = reward.batch_arguments(batch, context, log_metric=logged.__setitem__)
            returned = reward.function(**arguments)
            if inspect.isawaitable(returned):
                returned = self._loop.run_until_complete(returned)
        except UserError:
            raise
        except Exception as error:
            raise UserError(_batch_failure_message(name, error, batch)) from None

        results = batch_results(name, returned, expected=len(batch))
        return {number: with_figures(result, logged) for number, result in zip(attempts, results, strict=True)}


def _default_worker_count() -> int:
    """Allow one worker per core of this rank's share of the machine, up to a limit."""
    ranks_on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = (os.cpu_count() or 1) // ranks_on_machine
    return min(max(cores, 1), MAX_DEFAULT_WORKERS)


def _batch_failure_message(name: str, error: Exception, batch: list[Attempt]) -> str:
    message = (
        f"The reward '{name}' raised:\n{users_traceback(error)}\n"
        f"It was given {len(batch)} responses. The first:\n{batch[0].describe()}"
    )
    if "string indices" in str(error) and not batch[0].prompt.messages:
        message += "\nIf it expects chat messages, set data.chat=true."
    return message
