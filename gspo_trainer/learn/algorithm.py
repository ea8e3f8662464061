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
from gspo_trainer.user_code import find_callable, named_parameters, takes_any_keyword, users_traceback


# MERGED: From a step's rewards to its advantages.
@dataclass(frozen=True)
class Advantages:
    """Applies the function that `gspo.advantage` names."""

    function: Callable[[Tensor, Parts], Tensor]
    weights: Mapping[str, Mapping[str, float]]  # by the name of the task, and then of the reward

    def of(self, groups: Sequence[ScoredGroup]) -> list[list[float]]:
        """One for each episode of each group. An unscored episode gets 0."""
        rewards = _table(groups, lambda score: score.total)
        names = dict.fromkeys(name for weights in self.weights.values() for name in weights)
        parts = {name: (_part(groups, name), self._weights_of(name, groups)) for name in names}
        return self.function(rewards, parts).tolist()

    def _weights_of(self, reward: str, groups: Sequence[ScoredGroup]) -> Tensor:
        weights = [[self.weights[group.prompt.task].get(reward, 0.0)] for group in groups]
        return torch.tensor(weights, dtype=torch.float64)


def _part(groups: Sequence[ScoredGroup], name: str) -> Tensor:
    return _table(groups, lambda score: None if score.total is None else score.parts.get(name))


def _table(groups: Sequence[ScoredGroup], value_of: Callable[[Score], float | None]) -> Tensor:
    rows = []
    for group in groups:
        rows.append([torch.nan if value is None else value for value in map(value_of, group.scores)])
    return torch.tensor(rows, dtype=torch.float64)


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


def _checked_call(function: Callable[..., Any], title: str, offered: dict[str, Any], shape: torch.Size) -> Tensor:
    """Call it with the arguments that it names."""
    asked = named_parameters(function)
    for name, is_required in asked.items():
        if is_required and name not in offered:
            raise UserError(f"{title} asks for '{name}'. It can ask for {', '.join(offered)}.")
    if not takes_any_keyword(function):
        offered = {name: value for name, value in offered.items() if name in asked}
    try:
        result = function(**offered)
    except Exception as error:
        raise UserError(f"{title} raised:\n{users_traceback(error)}") from None
    if not isinstance(result, Tensor) or result.shape != shape:
        got = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UserError(f"{title} must return a tensor of the shape {list(shape)}, and returned {got}.")
    return result
