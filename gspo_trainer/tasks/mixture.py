"""Which task each training prompt comes from. Like the order within a task, it follows from the position alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property

from gspo_trainer.config.tasks import MAIN_TASK, drawn_before, place_in_a_task, task_shares
from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.types import Prompt


@dataclass(frozen=True)
class Mixture:
    """Interleaves the tasks evenly, so that every step holds each in its share, to within a prompt or two."""

    prompts: Mapping[str, Prompts]  # of the tasks that are trained on
    weights: Mapping[str, float]
    offsets: Mapping[str, int] = field(default_factory=dict)  # in each task's own prompts

    def __len__(self) -> int:
        return sum(map(len, self.prompts.values()))

    @cached_property
    def shares(self) -> dict[str, Fraction]:
        """Each task's share of the prompts."""
        return task_shares(self.weights)

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """The prompt at a position of the endless mixture. Each task goes through shuffled epochs of its own."""
        task, own_position = place_in_a_task(self.shares, position)
        return self.prompts[task].draw(seed, stream, own_position + self.offsets.get(task or MAIN_TASK, 0))

    def drawn(self, position: int) -> dict[str, int]:
        """How many prompts each task has given before a position, including tasks that are paused."""
        counts = Counter(self.offsets)
        counts.update(drawn_before(self.shares, position))
        return dict(counts)

    def going_on_from(self, drawn: Mapping[str, int], position: int) -> "Mixture":
        """The mixture in which each task has given so many before the position, whatever the earlier steps' shares."""
        offsets = Counter(drawn)
        offsets.subtract(drawn_before(self.shares, position))
        return replace(self, offsets=offsets)
