"""Copies of the trained weights: as they were at the start, for the KL term, and a step ago, for `rollout.lag=1`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from gspo_trainer.distributed.data_parallel import local_part
from gspo_trainer.distributed.tensor_files import Shard


class Reference:
    """A copy of the trained weights as they were at the start: just the adapter under LoRA, a shard under FSDP."""

    def __init__(self, trained_weights: Iterable[Tensor]) -> None:
        self._pairs = [(weight, local_part(weight).clone()) for weight in trained_weights]

    def retake(self) -> None:
        """Start from the weights as they are now, as after a warm start."""
        for weight, other in self._pairs:
            other.copy_(local_part(weight))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside this context, the policy is the starting policy."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, other in self._pairs:
            current = local_part(weight).clone()
            local_part(weight).copy_(other)
            other.copy_(current)


class PreviousWeights:
    """A copy of this rank's part of the trained weights, in the host's memory.

    The engine usually has them still. It needs them again after an evaluation, and when a run resumes.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self.step: int | None = None  # after which the copy was taken
        self.rows: dict[str, Shard] = {}

    def make_room_for(self, step: int) -> None:
        """Before a checkpoint's are read into `rows`."""
        self.step, self.rows = step, self.copy()

    @contextmanager
    def as_after(self, step: int) -> Iterator[None]:
        """Inside this context the policy has the weights after that step, which is the newest or the one before."""
        if step != self.step:
            yield
            return
        newest = self.copy()
        self._put(self.rows)
        try:
            yield
        finally:
            self._put(newest)

    def copy(self) -> dict[str, Shard]:
        """The weights as they are now."""
        return {name: Shard.held_of(weight).copied_to_the_host() for name, weight in self._weights.items()}

    def _put(self, rows: Mapping[str, Shard]) -> None:
        for name, weight in self._weights.items():
            Shard.held_of(weight).values.copy_(rows[name].values)
