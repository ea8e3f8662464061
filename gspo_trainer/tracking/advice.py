"""Watches the metrics for signs that a run will learn little, and names the setting to change."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice

from gspo_trainer.config.schema import Config, GspoConfig, OptimConfig, RolloutConfig
from gspo_trainer.errors import Warn
from gspo_trainer.tracking.text import one_line
from gspo_trainer.types import Metrics, SampleRow, Tracker, mean

WINDOW = 3  # steps; a single one may be chance
MOSTLY_FLAT = 0.9
MOSTLY_TRUNCATED = 0.5
MOSTLY_FAILING = 0.9
FEWEST_CALLS = 8  # for their failing to be more than chance
# Entropy has collapsed only when it is below both of these, because some fall is what learning looks like.
COLLAPSED_SHARE = 0.2  # of its value at the start
COLLAPSED_NATS = 0.1
COLLAPSED_LENGTH = 0.5  # of its value at the start
LARGE_STEP = 0.3  # a KL per token. Steps of 0.16 have been seen to learn, and one of 2 to break a model


class Adviser(Tracker):
    """Warns with each piece of advice at most once. `earlier` holds the rows that a resumed run has already logged."""

    def __init__(self, config: Config, precision: str, earlier: Iterable[Metrics], warn: Warn) -> None:
        self._config = config
        self._precision = precision
        self._warn = warn
        self._first = list(islice((row for row in earlier if "time/step" in row), WINDOW))
        self._recent: deque[Metrics] = deque(maxlen=WINDOW)
        self._reward_values: dict[str, set[float]] = defaultdict(set)  # two values show that a reward varies
        self._given: set[str] = set()
        self._samples: Sequence[SampleRow] = []  # of the newest step

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._samples = rows
        for row in rows:
            for name, value in row["rewards"].items():
                if value is not None and len(self._reward_values[name]) < 2:
                    self._reward_values[name].add(value)

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if "time/step" not in metrics:  # the row holds only an evaluation, or a step of the warm start
            return
        if len(self._first) < WINDOW:
            self._first.append(metrics)
        self._recent.append(metrics)
        for topic, advice in self._advice_by_topic().items():
            if advice and topic not in self._given:
                self._given.add(topic)
                self._warn(advice)

    def _advice_by_topic(self) -> dict[str, str | None]:
        config, recent = self._config, self._recent
        advice = {
            "step size": step_size_advice(recent[-1].get("update/kl") or 0, config.optim),
            "length": _length_advice(self._first[0]["length/mean"] or 0, _average(list(recent)[-2:], "length/mean")),
        }
        if share := recent[-1].get("episodes/unlike_share"):
            advice["unlike"] = (
                f"In {share:.0%} of groups the episodes open with different messages, so the rewards of different "
                "tasks are compared. Have reset or the agent ask for seed, and make the task from that."
            )
        if not config.rollout.lag:  # with one, the gap is that of a whole step's updates, and not of rounding
            advice["noise"] = noise_advice(_average(recent, "sampler/sequence_gap"), config.gspo, self._precision)
        if _average(recent, "tools/calls") * len(self._samples) * len(recent) >= FEWEST_CALLS:
            advice["tools"] = tool_advice(_average(recent, "tools/error_share"), self._samples)
        if len(recent) < WINDOW:
            return advice
        if "teacher/kl" not in recent[-1]:
            advice["flat"] = flat_advice(_average(recent, "reward/flat_share"))
        advice["truncated"] = truncation_advice(_average(recent, "length/truncated_share"), config.rollout)
        advice["entropy"] = _entropy_advice(_average(self._first, "policy/entropy"), _average(recent, "policy/entropy"))
        for name, values in self._reward_values.items():
            advice[f"rewards/{name}"] = _constant_reward_advice(name, values)
        return advice


def flat_advice(share: float) -> str | None:
    """Give advice if nearly all groups have equal rewards."""
    if share < MOSTLY_FLAT:
        return None
    return (
        f"{share:.0%} of groups have equal rewards, and so teach nothing. If the model never finds the reward, start "
        "from demonstrations with warm_start.path, or set teacher.name. If it always does, use harder data. Otherwise "
        "raise rollout.group_size or rollout.refill_rounds."
    )


def truncation_advice(share: float, rollout: RolloutConfig) -> str | None:
    """Give advice if most responses hit the length limit."""
    if share <= MOSTLY_TRUNCATED:
        return None
    return (
        f"{share:.0%} of responses are cut off at {rollout.max_new_tokens} tokens. "
        "Unless that is meant, raise rollout.max_new_tokens."
    )


def tool_advice(error_share: float, rows: Sequence[SampleRow]) -> str | None:
    """Give advice if nearly every tool call fails, with the commonest error in those samples."""
    if error_share < MOSTLY_FAILING:
        return None
    results = [message for row in rows for message in row.get("messages", []) if message["role"] == "tool"]
    errors = Counter(f"{each.get('name')} gave {each['content']}" for each in results if "'error': " in each["content"])
    commonest = "".join(f" Most often, {one_line(text, 300)}" for text, _ in errors.most_common(1))
    return f"{error_share:.0%} of tool calls fail. Check the tools, and rollout.tool_timeout.{commonest}"


def step_size_advice(kl: float, optim: OptimConfig) -> str | None:
    """Give advice if a step has moved the policy far enough to damage it."""
    if kl <= LARGE_STEP:
        return None
    cure = "Lower optim.target_kl" if optim.lr == "auto" else "Set optim.lr=auto, or a lower rate"
    return f"A step moved the policy by a KL of {kl:.2g} per token, which can break a model. {cure}."


def noise_advice(noise: float, gspo: GspoConfig, precision: str) -> str | None:
    """Give advice if numerical noise in the log of the ratio is larger than the clip range."""
    limit = max(gspo.clip_range())
    from_engine = gspo.old_logprobs == "engine"
    ratio_is_always_one = gspo.minibatches * gspo.epochs == 1 and not from_engine
    if noise <= limit or ratio_is_always_one:
        return None
    if from_engine:
        cause = "The gap to the engine's log-probs"
        cure = "Set gspo.old_logprobs=trainer, or widen"
    else:
        cause = f"Rounding in {precision}"
        cures = {"bf16": "Set model.precision=fp16 or fp32, or widen", "fp16": "Set model.precision=fp32, or widen"}
        cure = cures.get(precision, "Widen")
    return (
        f"{cause} moves log s by about {noise:.1e}, more than the clip range of {limit:g}, "
        f"so it decides many clips. {cure} gspo.clip_low and gspo.clip_high."
    )


def _entropy_advice(at_first: float, now: float) -> str | None:
    if now >= min(COLLAPSED_SHARE * at_first, COLLAPSED_NATS):
        return None
    return (
        f"Entropy has fallen from {at_first:.2f} to {now:.2g} nats per token, so a prompt's responses are nearly all "
        "the same. Unless the task is learnt, take smaller steps with optim.target_kl or optim.lr, or raise "
        "gspo.kl_coef or rollout.temperature."
    )


def _length_advice(at_first: float, now: float) -> str | None:
    if now >= COLLAPSED_LENGTH * at_first:
        return None
    return (
        f"Responses have shrunk from {at_first:.0f} tokens to {now:.0f}. Unless the task wants short answers, read "
        "samples.jsonl: the reward may favour them, or the model may be dropping its reasoning."
    )


def _constant_reward_advice(name: str, values: set[float]) -> str | None:
    if len(values) != 1:
        return None
    return (
        f"The reward '{name}' has given {min(values):g} to every response so far, so it teaches nothing. Compare "
        "samples.jsonl with what it expects, and change its entry in rewards, or data.answer_column."
    )


def _average(rows: Iterable[Metrics], name: str) -> float:
    return mean(row.get(name) for row in rows) or 0.0
