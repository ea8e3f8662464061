"""Runs every reward on every response, checks what comes back, and adds it up."""

import inspect
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.errors import ScoringFailed, UserError
from gspo_trainer.tasks.data.rows import Row
from gspo_trainer.tasks.rewards.calls import NestableLoop, Raised, run_calls
from gspo_trainer.tasks.rewards.forms import Reward, RewardContext, Sample
from gspo_trainer.tasks.rewards.loading import Unscored, users_traceback
from gspo_trainer.tasks.rewards.workers import WorkerPool
from gspo_trainer.types import Group, Score, ScoredGroup

TRUNCATED = "truncated, with scoring.skip_truncated on"
MAX_DEFAULT_WORKERS = 8


class Scorer:
    def __init__(self, entries: Sequence[RewardEntry], config: ScoringConfig) -> None:
        self.config = config
        self.rewards = [Reward(entry) for entry in entries]
        self._loop = NestableLoop()  # one for the whole run: async clients bind to it
        self._pool: WorkerPool | None = None

    def start_workers(self) -> None:
        """Early, so that they load while the model does."""
        entries = [reward.entry for reward in self.rewards if reward.needs_worker]
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        size = min(max(cores, 1), MAX_DEFAULT_WORKERS) if self.config.workers is None else self.config.workers
        if entries and size:
            self._pool = WorkerPool(entries, size, self.config)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self._loop.close()

    def check_row(self, row: Row) -> None:
        for reward in self.rewards:
            reward.check_row(row)

    def unusable_answers(self, placed_rows: Iterable[tuple[str, Row]]) -> list[str]:
        """A line for each row whose gold answer a built-in reward cannot read."""
        readers = [reward for reward in self.rewards if "answer" not in reward.args]
        tests = [(r.entry.name, test) for r in readers if (test := getattr(r.function, "can_use_answer", None))]
        return [
            f"{place}: '{name}' cannot read the answer {row['answer']!r:.60}"
            for place, row in (placed_rows if tests else [])
            for name, can_use in tests
            if not can_use(row["answer"])
        ]

    def score(self, groups: Sequence[Group], context: RewardContext, training: bool) -> list[ScoredGroup]:
        samples = [Sample(g.prompt, *pair) for g in groups for pair in zip(g.responses, g.completions, strict=True)]
        skip_truncated = training and self.config.skip_truncated
        wanted = {number: s for number, s in enumerate(samples) if not (skip_truncated and s.response.truncated)}
        results = [self._run(reward, wanted, context) for reward in self.rewards]
        skipped = Score(None, {reward.entry.name: None for reward in self.rewards}, TRUNCATED)
        scores = (
            self._combine([result[number] for result in results], sample) if number in wanted else skipped
            for number, sample in enumerate(samples)
        )
        return [ScoredGroup(g.prompt, g.responses, g.completions, [next(scores) for _ in g.responses]) for g in groups]

    def require_mostly_scored(self, groups: Sequence[ScoredGroup]) -> None:
        reasons = Counter(score.unscored_because for group in groups for score in group.scores)
        del reasons[TRUNCATED]
        attempted = reasons.total()
        del reasons[None]
        if reasons.total() > self.config.max_unscored * attempted:
            causes = "".join(f"\n  {count} x {reason}" for reason, count in reasons.most_common(3))
            raise ScoringFailed(
                f"{reasons.total()} of {attempted} responses could not be scored, "
                f"more than scoring.max_unscored={self.config.max_unscored:g} allows:{causes}"
            )

    def _run(self, reward: Reward, samples: dict[int, Sample], context: RewardContext) -> dict[int, Any]:
        if reward.batched:
            return (
                dict(zip(samples, self._run_batch(reward, list(samples.values()), context), strict=True))
                if samples
                else {}
            )
        calls = {number: reward.arguments(sample, context) for number, sample in samples.items()}
        results: dict[int, Any] = {}
        if self._pool and reward.needs_worker:
            results = self._pool.run(reward.entry.name, calls, reward.is_async)
        else:
            run_calls(reward.function, calls, self.config, self._loop, results.__setitem__)
        for number, result in results.items():
            if isinstance(result, Raised):
                raise UserError(
                    f"The reward '{reward.entry.name}' raised:\n{result.traceback}\n{_shown(samples[number])}"
                )
        return results

    def _run_batch(self, reward: Reward, samples: list[Sample], context: RewardContext) -> list[Any]:
        name, logged = reward.entry.name, dict[str, float]()
        try:
            values = reward.function(**reward.batch_arguments(samples, context, logged.__setitem__))
            if inspect.isawaitable(values):
                values = self._loop.run_until_complete(values)
        except UserError:
            raise
        except Exception as error:
            hint = ""
            if "string indices" in str(error) and not samples[0].prompt.messages:
                hint = "\nIf it expects chat messages, set data.chat=true."
            raise UserError(
                f"The reward '{name}' raised:\n{users_traceback(error)}\n"
                f"It was given {len(samples)} responses. The first:\n{_shown(samples[0])}{hint}"
            ) from None
        values = values.tolist() if hasattr(values, "tolist") else values
        count = len(values) if isinstance(values, list | tuple) else None
        if count != len(samples) or any(isinstance(value, str) for value in values):
            got = f"{values!r:.60}" if count is None else f"{count} values ({values!r:.60})"
            raise UserError(
                f"The reward '{name}' returned {got} for {len(samples)} responses; it must return a number for each."
            )
        return [logged | {"score": value} if logged and not isinstance(value, Mapping) else value for value in values]

    def _combine(self, results: Sequence[Any], sample: Sample) -> Score:
        parts: dict[str, float | None] = {}
        extras: dict[str, float] = {}
        terms, failures = [], []
        for reward, result in zip(self.rewards, results, strict=True):
            name = reward.entry.name
            if isinstance(result, Mapping) and "score" in result:  # verl's way of reporting more figures
                figures = {f"{name}/{key}": _as_float(value) for key, value in result.items() if key != "score"}
                extras |= {key: value for key, value in figures.items() if value is not None and math.isfinite(value)}
                result = result["score"]
            parts[name] = value = None if isinstance(result, Unscored) else _number(name, result, sample)
            if not reward.entry.weight:
                continue  # only watched
            if value is not None:
                terms.append(reward.entry.weight * value)
            elif isinstance(result, Unscored):
                failures.append(f"'{name}': {result.reason}")
            elif not reward.batched:  # to TRL, None means that a reward is not meant for this row
                failures.append(f"'{name}' returned None or NaN")
        weighted = [repr(reward.entry.name) for reward in self.rewards if reward.entry.weight]
        if failures or (weighted and not terms):
            reason = failures[0] if failures else f"{', '.join(weighted)} returned None or NaN"
            return Score(None, parts, reason, extras)
        return Score(math.fsum(terms), parts, None, extras)


def _number(name: str, result: Any, sample: Sample) -> float | None:
    if result is None:
        return None
    value = _as_float(result)
    if value is not None and not math.isinf(value):
        return None if math.isnan(value) else value
    raise UserError(
        f"The reward '{name}' returned {result!r:.60}; it must return a finite number or None.\n{_shown(sample)}"
    )


def _as_float(result: Any) -> float | None:
    """A number of any library, or an array of one, as a float."""
    if isinstance(result, str) or not hasattr(result, "__float__") or math.prod(getattr(result, "shape", ())) != 1:
        return None
    return float(result.item() if hasattr(result, "item") else result)


def _shown(sample: Sample) -> str:
    return f"Prompt: {sample.prompt.content!r:.500}\nResponse: {sample.completion!r:.2000}"
