"""From groups to scored groups, through the rewards. Each rank scores what it has sampled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from gspo_trainer.config.tasks import about_task
from gspo_trainer.errors import ScoringFailed, UserError
from gspo_trainer.rewards.forms import RewardContext
from gspo_trainer.rewards.scorer import Scorer
from gspo_trainer.rollout.metrics import UnscoredCount
from gspo_trainer.rollout.schedule import RolloutRequest
from gspo_trainer.runtime.signals import StopRequest, breaking_off
from gspo_trainer.types import Group, ScoredGroup, StartPhase

MAX_CAUSES_REPORTED = 20  # a cause that quotes a server may be new every time


@dataclass(frozen=True)
class Scoring:
    """Runs the rewards as a stage of a step, so that one that fails or hangs costs no finished step."""

    scorers: Mapping[str, Scorer]  # by the name of the task
    limits: Mapping[str, tuple[int, int]]  # each task's most new tokens, in evaluation and in training
    max_unscored: float
    steps: int
    stop: StopRequest
    start_phase: StartPhase
    warn: Callable[[str], None]
    _reported_shares: dict[str, float] = field(default_factory=dict)  # by cause

    def score(self, request: RolloutRequest, groups: Sequence[Group]) -> list[ScoredGroup]:
        """The groups with their scores."""
        self.start_phase("scoring", 0)
        scored = {}
        for task, scorer in self.scorers.items():
            own = [group for group in groups if group.prompt.task == task]
            context = RewardContext(max(request.step, 0), self.steps, self.limits[task][request.training])
            try:
                with breaking_off(self.stop.interruption):
                    scored[task] = iter(scorer.score(own, context, request.training))
            except UserError as error:
                raise ScoringFailed(about_task(task, str(error))) from None
        return [next(scored[group.prompt.task]) for group in groups]

    def require_mostly_scored(self, groups: Sequence[ScoredGroup]) -> None:
        """Stop the run if the rewards have failed on more of these than `scoring.max_unscored` allows."""
        count = UnscoredCount.of(groups)
        limit = self.max_unscored
        if count.exceeds(limit):
            raise ScoringFailed(
                f"{count.failed} of {count.attempted} responses could not be scored, "
                f"more than scoring.max_unscored={limit:g} allows:{count.commonest_causes()}"
            )

    def report_unscored(self, groups: Sequence[ScoredGroup], place: str) -> None:
        """Say why responses are unscored, when a cause is new or its share has doubled since it was last reported."""
        count = UnscoredCount.of(groups)
        reported = self._reported_shares
        news = {}
        for cause, times in count.causes.most_common(3):
            share = times / count.responses
            has_room = cause in reported or len(reported) < MAX_CAUSES_REPORTED
            if has_room and share >= 2 * reported.get(cause, 0):
                news[cause] = share
        if news:
            reported.update(news)
            unscored = count.causes.total()
            self.warn(
                f"{unscored} of {count.responses} responses ({unscored / count.responses:.0%}) are unscored {place}:"
                f"{count.commonest_causes()}"
            )
