"""reasoning-gym's problems as a generator of rows, and its scorers as a reward."""

from dataclasses import asdict
from functools import cache
from statistics import fmean
from typing import Any

from gspo_trainer.rewards.builtin.answers import after_thinking, tagged_answer
from gspo_trainer.user_code import import_extra

STEPS_AT_A_LEVEL = 3  # at least. Their mean reward decides on the next level


def rows(
    count: int,
    seed: int,
    step: int,
    rewards: list[float | None],
    task: str,
    promote_at: float | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """With `promote_at`, training follows the task's curriculum. The held-out rows of step 0 never do."""
    gym = import_extra("reasoning_gym", "reasoning-gym")
    if promote_at is not None and step:
        curriculum = gym.factory.create_curriculum(task)
        curriculum.set_global_level(level_after(rewards, promote_at))
        settings = asdict(curriculum.generate_configuration(settings))
    problems = gym.create_dataset(task, **settings | {"size": count, "seed": seed})
    return [
        {"prompt": entry["question"], "answer": entry["answer"], "task": task, "entry": entry} for entry in problems
    ]


def level_after(rewards: list[float | None], promote_at: float) -> int:
    """The level rises whenever the last few steps at it have reached that mean reward."""
    level, recent = 0, []
    for reward in rewards:
        recent += [] if reward is None else [reward]
        if len(recent) >= STEPS_AT_A_LEVEL and fmean(recent[-STEPS_AT_A_LEVEL:]) >= promote_at:
            level, recent = level + 1, []
    return level


def score(completion: str, task: str, entry: dict[str, Any], prompt_text: str = "") -> float:
    """The task's own score of what <answer> tags hold, or else of all that follows the thinking."""
    reply = after_thinking(completion, prompt_text)
    answer = tagged_answer(reply)
    return _scorer(task)((reply if answer is None else answer).strip(), entry)


@cache
def _scorer(task: str) -> Any:
    return import_extra("reasoning_gym", "reasoning-gym").get_score_answer_fn(task)
