"""Signs in the metrics that a run will learn little, each with the setting to change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from gspo_trainer.config.schema import GspoConfig, RolloutConfig
from gspo_trainer.types import Metrics, SampleRow, Tracker, mean

WINDOW = 3  # steps; a single one may be chance
MOSTLY_FLAT, MOSTLY_TRUNCATED = 0.9, 0.5
COLLAPSED_SHARE, COLLAPSED_NATS = 0.2, 0.1  # entropy must be below both: some fall is what learning looks like


def flat_advice(share: float) -> str | None:
    if share < MOSTLY_FLAT:
        return None
    return (
        f"{share:.0%} of groups have equal rewards, and so teach nothing. If the task is too hard or too easy, change "
        "the data or the model; otherwise raise rollout.group_size or rollout.refill_rounds."
    )


def truncation_advice(share: float, rollout: RolloutConfig) -> str | None:
    if share <= MOSTLY_TRUNCATED:
        return None
    return (
        f"{share:.0%} of responses are cut off at {rollout.max_new_tokens} tokens. "
        "Unless that is meant, raise rollout.max_new_tokens."
    )


def entropy_advice(at_first: float, now: float) -> str | None:
    if now >= min(COLLAPSED_SHARE * at_first, COLLAPSED_NATS):
        return None
    return (
        f"Entropy has fallen from {at_first:.2f} to {now:.2g} nats a token, so a prompt's responses are nearly all the "
        "same. Unless the task is learnt, lower optim.lr, or raise gspo.kl_coef or rollout.temperature."
    )


def constant_reward_advice(name: str, values: set[float]) -> str | None:
    if len(values) != 1:
        return None
    return (
        f"The reward '{name}' has given {min(values):g} to every response so far, so it teaches nothing. Compare "
        "samples.jsonl with what it expects, and change its entry in rewards, or data.answer_column."
    )


def noise_advice(noise: float, gspo: GspoConfig, precision: str) -> str | None:
    limit = max(gspo.clip_range())
    from_engine = gspo.old_logprobs == "engine"
    if noise <= limit or (gspo.minibatches * gspo.epochs == 1 and not from_engine):
        return None
    finer = {"bf16": "Set model.precision=fp16 or fp32, or widen", "fp16": "Set model.precision=fp32, or widen"}
    cause = "The gap to the engine's log-probs" if from_engine else f"Rounding in {precision}"
    cure = "Set gspo.old_logprobs=trainer, or widen" if from_engine else finer.get(precision, "Widen")
    return (
        f"{cause} moves log s by about {noise:.1e}, more than the clip range of {limit:g}, "
        f"so it decides many clips. {cure} gspo.clip_low and gspo.clip_high."
    )


class Adviser(Tracker):
    """Gives each subgroup of advice once. `earlier` holds the rows that a resumed run has logged already."""

    def __init__(
        self,
        rollout: RolloutConfig,
        gspo: GspoConfig,
        precision: str,
        earlier: Iterable[Metrics],
        warn: Callable[[str], None],
    ) -> None:
        self._rollout, self._gspo, self._precision, self._warn = rollout, gspo, precision, warn
        self._first = list(islice((row for row in earlier if "time/step" in row), WINDOW))
        self._recent: list[Metrics] = []
        self._reward_values: dict[str, set[float]] = defaultdict(set)
        self._given: set[str] = set()

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        for row in rows:
            for name, value in row["rewards"].items():
                if value is not None and len(self._reward_values[name]) < 2:
                    self._reward_values[name].add(value)

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if "time/step" in metrics:
            self._first, self._recent = [*self._first, metrics][:WINDOW], [*self._recent, metrics][-WINDOW:]
            for topic, advice in self._advice():
                if advice and topic not in self._given:
                    self._given.add(topic)
                    self._warn(advice)

    def _advice(self) -> Iterator[tuple[str, str | None]]:
        def average(name: str, rows: Sequence[Metrics] = self._recent) -> float:
            return mean(row[name] for row in rows) or 0.0

        yield "noise", noise_advice(average("sampler/sequence_gap"), self._gspo, self._precision)
        if len(self._recent) == WINDOW:
            yield "flat", flat_advice(average("reward/flat_share"))
            yield "truncated", truncation_advice(average("length/truncated_share"), self._rollout)
            yield "entropy", entropy_advice(average("policy/entropy", self._first), average("policy/entropy"))
            for name, values in self._reward_values.items():
                yield f"rewards/{name}", constant_reward_advice(name, values)
