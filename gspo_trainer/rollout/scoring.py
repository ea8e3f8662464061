"""From groups to scored groups, through the rewards. Each rank scores what it has sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

from gspo_trainer.errors import ScoringFailed, UserError
from gspo_trainer.rollout.draws import Draw
from gspo_trainer.tasks.rewards.forms import RewardContext
from gspo_trainer.tasks.rewards.scorer import Scorer
from gspo_trainer.types import Group, ScoredGroup, StartPhase


@dataclass(frozen=True)
class Scoring:
    """Runs the rewards as a stage of a step, so that one that fails costs no finished step."""

    scorer: Scorer
    steps: int
    start_phase: StartPhase

    def score(self, draw: Draw, groups: Sequence[Group]) -> list[ScoredGroup]:
        """The groups with their scores."""
        self.start_phase("scoring", 0)
        context = RewardContext(draw.step, self.steps, draw.sampling.max_new_tokens)
        try:
            return self.scorer.score(groups, context, draw.training)
        except UserError as error:
            raise ScoringFailed(str(error)) from None

    def require_mostly_scored(self, groups: Sequence[ScoredGroup]) -> None:
        """Stop the run if the rewards have failed on more of these than `scoring.max_unscored` allows."""
        self.scorer.require_mostly_scored(groups)
