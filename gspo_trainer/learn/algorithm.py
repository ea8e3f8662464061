"""The objective and the advantage that the `gspo` settings name: built-in ones, or the user's own functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gspo_trainer.baselines import ADVANTAGES, OBJECTIVES, Parts
from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.errors import ScoringFailed, UserError
from gspo_trainer.gspo import Clip, Objective, Terms
from gspo_trainer.types import Score, ScoredGroup
from gspo_trainer.user_code import Binder, find_callable, users_traceback


@dataclass(frozen=True)
class Advantages:
    """Turns a step's rewards into advantages, with the function that `gspo.advantage` names."""

    function: Callable[[Tensor, Parts], Tensor]
    weights: Mapping[str, Mapping[str, float]]  # by the name of the task, and then of the reward

    def of(self, groups: Sequence[ScoredGroup]) -> list[list[float]]:
        """One for each episode of each group. An unscored episode gets 0."""
        rewards = _table([[score.total for score in group.scores] for group in groups])
        parts = {}
        for name in dict.fromkeys(name for weights in self.weights.values() for name in weights):
            values = [[_part(score, name) for score in group.scores] for group in groups]
            weights = [[self.weights[group.prompt.task].get(name, 0.0)] for group in groups]
            parts[name] = _table(values), _table(weights)
        return self.function(rewards, parts).tolist()


def find_objective(name: str) -> Objective:
    """The user's own gives one term per response, and reports no clipping."""
    if name in OBJECTIVES:
        return OBJECTIVES[name]
    function = find_callable(name, "objective")

    def own(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, clip: Clip) -> Terms:
        offered = {"logprobs": logprobs, "old_logprobs": old_logprobs, "advantages": advantages, "mask": mask}
        terms = _checked_call(function, f"The objective '{name}'", offered | {"clip": clip}, advantages.shape)
        if not terms.requires_grad:
            raise UserError(f"The objective '{name}' returned a tensor that has no gradient to logprobs.")
        return Terms(terms, torch.zeros_like(mask), torch.zeros_like(mask))

    return own


def find_advantage(name: str) -> Callable[[Tensor, Parts], Tensor]:
    """Whatever the user's own gives an unscored response, its advantage is 0."""
    if name in ADVANTAGES:
        return ADVANTAGES[name]
    function = find_callable(name, "advantage")

    def own(rewards: Tensor, parts: Parts) -> Tensor:
        offered = {"rewards": rewards.clone(), "parts": {part: values for part, (values, _) in parts.items()}}
        try:
            advantages = _checked_call(function, f"The advantage '{name}'", offered, rewards.shape)
        except UserError as error:
            raise ScoringFailed(str(error)) from None
        advantages = advantages.masked_fill(rewards.isnan(), 0)
        if not advantages.isfinite().all():
            raise ScoringFailed(f"The advantage '{name}' is not finite for the rewards {rewards.tolist()!s:.500}")
        return advantages

    return own


def try_out(config: GspoConfig, reward_names: Sequence[str]) -> None:
    """Call both on made-up numbers, so that a mistake in the user's own shows before the model loads."""
    rewards = torch.tensor([[0.0, 1.0, 0.5], [1.0, 0.0, 0.0]], dtype=torch.float64)
    find_advantage(config.advantage)(rewards, {name: (rewards.clone(), 1.0) for name in reward_names})
    mask = torch.tensor([[True, True, True], [True, False, False]])
    logprobs = (-1.0 * mask).requires_grad_()
    advantages = torch.tensor([1.0, -1.0])
    find_objective(config.objective)(logprobs, logprobs.detach(), advantages, mask, Clip(*config.clip_range()))


def _part(score: Score, name: str) -> float | None:
    return None if score.total is None else score.parts.get(name)


def _table(rows: Sequence[Sequence[float | None]]) -> Tensor:
    return torch.tensor([[torch.nan if value is None else value for value in row] for row in rows], dtype=torch.float64)


def _checked_call(function: Callable[..., Any], title: str, offered: dict[str, Any], shape: torch.Size) -> Tensor:
    """Call it with the arguments that it names."""
    binder = Binder(function)
    if missing := binder.missing(offered):
        raise UserError(f"{title} asks for '{missing[0]}'. It can ask for {', '.join(offered)}.")
    try:
        result = function(**binder.bind(offered))
    except Exception as error:
        raise UserError(f"{title} raised:\n{users_traceback(error)}") from None
    if not isinstance(result, Tensor) or result.shape != shape:
        got = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(f"{title} must return a tensor of the shape {list(shape)}, and returned {got}.")
    return result
