"""Signs in the metrics that a run will learn little, each with the setting to change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gspo_trainer.config import Config
from gspo_trainer.metrics import mean
from gspo_trainer.types import Metrics, Tracker

WINDOW = 3  # steps; a single one may be chance
MOSTLY_FLAT, MOSTLY_TRUNCATED = 0.9, 0.5


def flat_advice(share: float) -> str | None:
    if share < MOSTLY_FLAT:
        return None
    return (
        f"{share:.0%} of groups have equal rewards, and so teach nothing. If the task is too hard or too easy, change "
        "the data or the model; otherwise raise rollout.group_size or rollout.refill_rounds."
    )


def truncation_advice(share: float, config: Config) -> str | None:
    if share <= MOSTLY_TRUNCATED:
        return None
    return (
        f"{share:.0%} of responses are cut off at {config.rollout.max_new_tokens} tokens. "
        "Unless that is meant, raise rollout.max_new_tokens."
    )


def noise_advice(noise: float, config: Config, precision: str) -> str | None:
    limit = max(config.gspo.clip_range())
    if noise <= limit or config.gspo.minibatches * config.gspo.epochs == 1:
        return None
    better = {"bf16": "Set model.precision=fp16 or fp32, or widen", "fp16": "Set model.precision=fp32, or widen"}
    return (
        f"Rounding in {precision} moves log s by about {noise:.1e}, more than the clip range of {limit:g}, "
        f"so it decides many clips. {better.get(precision, 'Widen')} gspo.clip_low and gspo.clip_high."
    )


@dataclass
class Adviser(Tracker):
    """Gives each piece of advice once."""

    config: Config
    precision: str
    warn: Callable[[str], None]
    _recent: list[Metrics] = field(default_factory=list)
    _given: set[str] = field(default_factory=set)

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if "time/step" in metrics:
            self._recent = [*self._recent, metrics][-WINDOW:]
            for topic, advice in self._advice(self._recent):
                if advice and topic not in self._given:
                    self._given.add(topic)
                    self.warn(advice)

    def _advice(self, rows: Sequence[Metrics]) -> Iterator[tuple[str, str | None]]:
        def average(name: str) -> float:
            return mean(row[name] for row in rows) or 0.0

        yield "noise", noise_advice(average("sampler/sequence_gap"), self.config, self.precision)
        if len(rows) == WINDOW:
            yield "flat", flat_advice(average("reward/flat_share"))
            yield "truncated", truncation_advice(average("length/truncated_share"), self.config)
