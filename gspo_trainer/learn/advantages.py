"""From a group's rewards to its advantages."""

import torch

from gspo_trainer.gspo import group_advantages
from gspo_trainer.types import ScoredGroup


def advantages_of(group: ScoredGroup) -> list[float]:
    """One for each episode. An unscored episode gets 0, as does every episode of a flat group."""
    rewards = [torch.nan if score.total is None else score.total for score in group.scores]
    return group_advantages(torch.tensor(rewards, dtype=torch.float64)).tolist()
