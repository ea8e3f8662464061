"""The starting policy, for the KL term."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from gspo_trainer.runtime.sharding import local_part


class Reference:
    """A copy of the trained weights as they were at the start: just the adapter under LoRA, a shard under FSDP."""

    def __init__(self, trained_weights: Iterable[Tensor]) -> None:
        self._pairs = [(weight, local_part(weight).clone()) for weight in trained_weights]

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
