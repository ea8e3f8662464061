"""Finds the rows whose gold answer a built-in reward cannot read, so that they are dropped before training."""

from collections.abc import Callable
from typing import Any

from gspo_trainer.tasks.data.columns import Row, Unscorable
from gspo_trainer.tasks.rewards.forms import Reward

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
