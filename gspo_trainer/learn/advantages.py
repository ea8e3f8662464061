"""From a step's rewards to its advantages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gspo_trainer.baselines import Parts
from gspo_trainer.types import Score, ScoredGroup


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
