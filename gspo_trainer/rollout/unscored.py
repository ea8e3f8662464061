"""Counts the responses that got no score, by cause."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from gspo_trainer.tasks.rewards.scorer import TRUNCATED
from gspo_trainer.types import ScoredGroup


@dataclass(frozen=True)
class UnscoredCount:
    """How many of some responses are unscored, and why."""

    responses: int
    causes: Counter[str]

    @classmethod
    def of(cls, groups: Iterable[ScoredGroup]) -> "UnscoredCount":
        """The count for all the responses of the groups."""
        causes = [score.unscored_because for group in groups for score in group.scores]
        return cls(len(causes), Counter(filter(None, causes)))

    @property
    def attempted(self) -> int:
        """The responses that the rewards were given. Skipping a truncated one is no failure."""
        return self.responses - self.causes[TRUNCATED]

    @property
    def failed(self) -> int:
        """The responses that the rewards could not score."""
        return self.causes.total() - self.causes[TRUNCATED]

    def exceeds(self, max_unscored: float) -> bool:
        """Whether the rewards failed on more than that share of what they were given."""
        return self.failed > max_unscored * self.attempted

    def commonest_causes(self) -> str:
        """A line for each, to end a message with."""
        return "".join(f"\n  {count} x {cause}" for cause, count in self.causes.most_common(3))


def wholly_failed(group: ScoredGroup) -> bool:
    """Whether the rewards scored none of the responses that they were given, which points to the prompt."""
    count = UnscoredCount.of([group])
    return count.failed == count.attempted > 0
