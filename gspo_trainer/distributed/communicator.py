"""Some ranks that work together, and all that passes between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gspo_trainer.errors import RankLost

T = TypeVar("T")
BUCKET_BYTES = 64 << 20
WATCHDOG_MARGIN = timedelta(minutes=2)  # NCCL's watchdog ends the process, so our own wait must run out first


class Communicator:
    """With one member, every method is the identity. Otherwise all members call each method together."""

    def __init__(
        self, members: Sequence[int], own_rank: int, device: torch.device, timeout: timedelta, purpose: str = ""
    ) -> None:
        """Every rank of the job builds each one, in the same order. Threads need ones of different `purpose`."""
        self.members = list(members)
        self.count = len(members)
        self.is_member = own_rank in members
        self.rank = self.members.index(own_rank) if self.is_member else -1
        self.device = device
        self.timeout = timeout
        self.group: Any = process_group(tuple(members), device.type, timeout, purpose) if self.count > 1 else None

    @property
    def is_main(self) -> bool:
        """Whether this is the first member. That of the whole job alone prints and writes the logs."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            self._wait_for_all()
            dist.all_gather_object(values, value, self.group)
        return values

    def gather(self, value: T, receiver: int = 0) -> list[T]:
        """Every member's value on one of them, and an empty list on the others."""
        values: list[Any] = [value] * self.count if self.rank == receiver else []
        if self.count > 1:
            self._wait_for_all()
            dist.gather_object(value, values or None, self.members[receiver], self.group)
        return values

    def broadcast_object(self, value: T) -> T:
        """The first member's value, on every member."""
        box = [value]
        if self.count > 1:
            self._wait_for_all()
            dist.broadcast_object_list(box, self.members[0], self.group)
        return box[0]

    def broadcast_result(self, function: Callable[..., T], *arguments: Any) -> T:
        """Only the first member calls the function, and every member gets its result."""
        return self.broadcast_object(cast(T, function(*arguments) if self.is_main else None))

    def scatter_objects(self, values: Sequence[T]) -> T:
        """Each member's own one of the first member's values. The others pass none."""
        if self.count == 1:
            return values[0]
        box: list[Any] = [None]
        self._wait_for_all()
        dist.scatter_object_list(box, list(values) if self.is_main else None, self.members[0], self.group)
        return box[0]

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite every member's tensor with the first member's."""
        dist.broadcast(tensor, self.members[0], self.group)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its sum over the members."""
        if self.count == 1:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self.group)
            for tensor, summed in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(summed.view_as(tensor))

    def barrier(self) -> None:
        """Wait for all members."""
        self.all_gather(None)

    def _wait_for_all(self) -> None:
        """Only a wait with a time limit makes NCCL raise an error, which we can explain."""
        arrivals = dist.all_reduce(torch.zeros(1, device=self.device), group=self.group, async_op=True)
        try:
            arrivals.wait(self.timeout)
        except RuntimeError as error:
            raise lost_contact(error) from None


@cache  # the runs of a sweep share them
def process_group(members: tuple[int, ...], device_type: str, timeout: timedelta, purpose: str) -> Any:
    """Every rank of the job asks for every group, in the same order."""
    if device_type == "cpu":
        return dist.new_group(members, timeout, backend="gloo")
    return dist.new_group(members, timeout + WATCHDOG_MARGIN)


def lost_contact(error: BaseException) -> RankLost:
    """In full: when no rank has failed by itself, NCCL's later lines hold the cause."""
    return RankLost(
        "Lost contact with another rank: it has ended, or was silent for longer than distributed.timeout_minutes. "
        "If it was only slow, raise that. A run continues from its newest checkpoint. "
        f"The other rank's message, or this, has the cause:\n{error}"
    )


def is_lost_contact(error: BaseException) -> bool:
    """Whether a backend raised the error because of another rank."""
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Consecutive tensors in lists of at most `BUCKET_BYTES`, or of one tensor that is larger."""
    bucket: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        size = tensor.numel() * tensor.element_size()
        if bucket and filled + size > BUCKET_BYTES:
            yield bucket
            bucket = []
            filled = 0
        bucket.append(tensor)
        filled += size
    if bucket:
        yield bucket
