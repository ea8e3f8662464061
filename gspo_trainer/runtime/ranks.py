"""Ranks, and all that passes between them. The only importer of Accelerate."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState, init_empty_weights
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gspo_trainer.config.schema import DistributedConfig
from gspo_trainer.errors import RankLost, UserError
from gspo_trainer.runtime.gpus import require_working, usable_gpus
from gspo_trainer.runtime.sharding import local_part

T = TypeVar("T")
BUCKET_BYTES = 64 << 20
LONGEST_WAIT_MINUTES = 20 * 24 * 60  # the backends count milliseconds in 32 bits
WATCHDOG_MARGIN = timedelta(minutes=2)  # NCCL's watchdog ends the process, so our own wait must run out first


class Ranks:
    """This process's place among the ranks. With one rank, every method is the identity."""

    def __init__(self, config: DistributedConfig) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        on_gpu = usable_gpus() > 0
        self.timeout = timedelta(minutes=min(config.timeout_minutes, LONGEST_WAIT_MINUTES))
        self.on_one_machine = self.count in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
        self.rank = self._join(on_gpu) if self.count > 1 else 0
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        if on_gpu:
            require_working(self.device)
        self.on_notice: Callable[[str], None] = lambda text: None
        self._notices: list[str] = []
        self._heard: set[str] = set()
        self.sharded = self.count > 1 and config.strategy == "fsdp"
        self._mesh = init_device_mesh(self.device.type, (self.count,)) if self.sharded else None

    def _join(self, on_gpu: bool) -> int:
        """Form the process group, and return this rank's number."""
        options: dict[str, Any] = {"backend": "gloo", "timeout": self.timeout}
        if on_gpu:
            options = {"backend": "nccl", "timeout": self.timeout + WATCHDOG_MARGIN}
        if meeting_point := os.environ.get("GSPO_RENDEZVOUS"):  # from our own launcher
            options |= {"init_method": meeting_point, "rank": int(os.environ["RANK"]), "world_size": self.count}
        # Without `cpu=True`, Accelerate lets each CPU process believe that it is the only one.
        state = PartialState(cpu=not on_gpu, **options)
        if state.num_processes != self.count:
            raise UserError(f"WORLD_SIZE is {self.count}, but Accelerate found {state.num_processes} ranks.")
        return state.process_index

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone prints and writes the logs."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count > 1:
            self._wait_for_all()
        own_notices, self._notices = self._notices, []
        gathered = _gather((value, own_notices), self.count, None)
        for _, notices in gathered:
            self._hear(notices)
        return [value for value, _ in gathered]

    def own_share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's items, when they are dealt out in turn."""
        return items[self.rank :: self.count]

    def join_shares(self, own: Sequence[T]) -> list[T]:
        """The inverse of `own_share`: all ranks' items in the order in which they were dealt, on every rank."""
        shares = self.gather(own)
        total = sum(map(len, shares))
        return [shares[index % self.count][index // self.count] for index in range(total)]

    def tell(self, text: str) -> None:
        """Pass a notice to every rank's `on_notice`, at the next `gather`. However many send it, it is heard once."""
        self._notices.append(text)

    def _hear(self, notices: Sequence[str]) -> None:
        for text in notices:
            if text not in self._heard:
                self._heard.add(text)
                self.on_notice(text)

    def _wait_for_all(self) -> None:
        """Only a wait with a time limit makes NCCL raise an error, which we can explain."""
        arrivals = dist.all_reduce(torch.zeros(1, device=self.device), async_op=True)
        try:
            arrivals.wait(self.timeout)
        except RuntimeError as error:
            raise _lost(error) from None

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.gather(None)

    def shard(self, module: nn.Module) -> None:
        """Under FSDP, spread over the ranks those of the module's weights that are not spread yet."""
        if self.sharded:
            # The root too, or it would keep a stale whole copy after a pass without gradients.
            fully_shard(module, mesh=self._mesh, reshard_after_forward=True)

    @property
    def gradient_divisor(self) -> int:
        """What to multiply a loss by: FSDP averages gradients over the ranks, where we want their sum."""
        return self.count if self.sharded else 1

    def sum_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Under DDP, one sum for each optimizer step; FSDP has summed during the backward passes.

        torch's DDP wrapper syncs inside a last backward pass, which a rank whose responses are all
        flat or clipped never runs.
        """
        if self.count == 1 or self.sharded:
            return
        for bucket in buckets(gradients, BUCKET_BYTES):
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(flat)
            for gradient, summed in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
                gradient.copy_(summed.view_as(gradient))

    def norm(self, tensors: Sequence[Tensor]) -> float:
        """The Euclidean norm of whole tensors, whether or not they are sharded."""
        square = torch.nn.utils.get_total_norm([local_part(tensor) for tensor in tensors]).double().square()
        if self.sharded:
            dist.all_reduce(square)
        return square.sqrt().item()


class ParallelGroup:
    """The consecutive ranks that hold one tensor-parallel copy of a model. All ranks build theirs together."""

    def __init__(self, ranks: Ranks, size: int) -> None:
        self.size = size
        self.place = ranks.rank % size
        self._group = dist.new_subgroups(size, timeout=ranks.timeout, backend="gloo")[0] if size > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        return _gather(value, self.size, self._group)


def _gather(value: T, count: int, group: Any) -> list[T]:
    values: list[Any] = [value] * count
    if count > 1:
        dist.all_gather_object(values, value, group)
    return values


def buckets(tensors: Iterable[Tensor], limit_bytes: int) -> Iterator[list[Tensor]]:
    """Consecutive tensors in lists of at most `limit_bytes`, or of one tensor that is larger."""
    bucket: list[Tensor] = []
    filled = 0
    for tensor in tensors:
        size = tensor.numel() * tensor.element_size()
        if bucket and filled + size > limit_bytes:
            yield bucket
            bucket = []
            filled = 0
        bucket.append(tensor)
        filled += size
    if bucket:
        yield bucket


@contextmanager
def joined(config: DistributedConfig) -> Iterator[Ranks]:
    """Join the other ranks. The process group outlives this, because a sweep under torchrun cannot form it twice."""
    try:
        yield Ranks(config)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise _lost(error) from None
        raise


def _lost(error: RuntimeError) -> RankLost:
    # In full: when no rank has failed by itself, NCCL's later lines hold the cause.
    return RankLost(
        "Lost contact with another rank: it has ended, or was silent for longer than distributed.timeout_minutes. "
        f"Its message, or this, has the cause:\n{error}"
    )


@atexit.register
def _leave() -> None:
    # After a failure the others may be inside a collective, and NCCL would wait for them.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or dist.get_world_size() == 1):
        dist.destroy_process_group()


def weightless() -> AbstractContextManager[None]:
    """Modules built in this context get buffers, but no memory for their weights."""
    return init_empty_weights(include_buffers=False)
