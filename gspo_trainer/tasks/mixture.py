"""Which task each training prompt comes from. Like the order within a task, it follows from the position alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from gspo_trainer.tasks.data.prompts import Prompts
from gspo_trainer.types import Prompt

HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Mixture:
    """Interleaves the tasks evenly, so that every step holds each in its share, to within a prompt or two."""

    prompts: Mapping[str, Prompts]  # of the tasks that are trained on
    weights: Mapping[str, float]

    def __len__(self) -> int:
        return sum(map(len, self.prompts.values()))

    @cached_property
    def shares(self) -> dict[str, Fraction]:
        """Each task's share of the prompts. They are exact, and by name, so that nothing else decides a tie."""
        weights = {name: Fraction(str(self.weights[name])) for name in sorted(self.prompts)}
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def draw(self, seed: int, stream: int, position: int) -> Prompt:
        """The prompt at a position of the endless mixture. Each task goes through shuffled epochs of its own."""
        task, own_position = place_in_a_task(self.shares, position)
        return self.prompts[task].draw(seed, stream, own_position)


def place_in_a_task(shares: Mapping[str, Fraction], position: int) -> tuple[str, int]:
    """The task at a position of the mixture, and how many of its prompts came before.

    A task's prompt number n is due at the time (n + 1/2) / share, and the prompts come in the order of those times.
    """
    shortly_before = max(position - len(shares), 0)
    drawn = {task: math.floor(shortly_before * share + HALF) for task, share in shares.items()}
    while True:
        task = min(shares, key=lambda name: (drawn[name] + HALF) / shares[name])
        if sum(drawn.values()) == position:
            return task, drawn[task]
        drawn[task] += 1
