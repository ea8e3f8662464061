"""This process's place in the job: the ranks that train, and those that sample. The only importer of Accelerate."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState, init_empty_weights

from gspo_trainer.config.schema import DistributedConfig
from gspo_trainer.distributed.communicator import WATCHDOG_MARGIN, Communicator, is_lost_contact, lost_contact
from gspo_trainer.distributed.data_parallel import DataParallelGroup
from gspo_trainer.distributed.network import meet_across_machines
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.gpus import require_working, usable_gpus

T = TypeVar("T")
HOST = torch.device("cpu")
LONGEST_WAIT_MINUTES = 20 * 24 * 60  # the backends count milliseconds in 32 bits


class Ranks(Communicator):
    """All the ranks of the job. The last `distributed.samplers` of them only sample; with none, all do both."""

    def __init__(self, config: DistributedConfig, samplers_may_shard: bool = False) -> None:
        count = int(os.environ.get("WORLD_SIZE", 1))
        if config.samplers >= count:
            raise UserError(
                f"distributed.samplers={config.samplers} leaves no rank to train, out of {count} in all. "
                f"Set distributed.samplers={count // 2}, or raise distributed.processes."
            )
        on_gpu = usable_gpus() > 0
        timeout = timedelta(minutes=min(config.timeout_minutes, LONGEST_WAIT_MINUTES))
        self.on_one_machine = count in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
        rank = _join(count, on_gpu, self.on_one_machine, timeout) if count > 1 else 0
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else HOST
        if on_gpu:
            require_working(device)
        super().__init__(range(count), rank, device, timeout)
        self.on_notice: Callable[[str], None] = lambda text: None
        self._notices: list[str] = []
        self._heard: set[str] = set()

        training = range(count - config.samplers)
        shard_size = _shard_size(config, len(training))
        self.trainers = DataParallelGroup(training, rank, device, timeout, shard_size, self.tell)
        self.samplers = self.trainers
        if config.samplers:
            shard_size = config.samplers if samplers_may_shard and config.shards else 1
            self.samplers = DataParallelGroup(range(len(training), count), rank, device, timeout, shard_size, self.tell)

    def communicator(
        self, members: Sequence[int], device: torch.device | None = None, purpose: str = ""
    ) -> Communicator:
        """One for these ranks, which talks through the device unless another is given. All ranks call this."""
        return Communicator(members, self.rank, device or self.device, self.timeout, purpose)

    def in_blocks_of(self, size: int) -> Communicator:
        """This rank's block of consecutive ranks, which talks through the host. All ranks call this together."""
        blocks = [self.communicator(range(first, first + size), HOST, "blocks") for first in range(0, self.count, size)]
        return blocks[self.rank // size]

    @property
    def has_own_samplers(self) -> bool:
        """Whether some ranks only sample."""
        return self.samplers is not self.trainers

    @property
    def data_parallel(self) -> DataParallelGroup:
        """The ranks with which this one shares its model."""
        return self.trainers if self.trainers.is_member else self.samplers

    def all_gather(self, value: T) -> list[T]:
        """Notices travel with the values."""
        own_notices, self._notices = self._notices, []
        gathered = super().all_gather((value, own_notices))
        for text in (text for _, notices in gathered for text in notices):
            if text not in self._heard:
                self._heard.add(text)
                self.on_notice(text)
        return [value for value, _ in gathered]

    def require_same(self, digests: Mapping[str, object]) -> None:
        """Refuse inputs that differ between machines, as local copies may. All ranks call this together."""
        (first_host, first), *others = self.all_gather((socket.gethostname(), digests))
        for host, own in others:
            if differing := [name for name in first if own.get(name) != first[name]]:
                raise UserError(f"{differing[0]} differs between {first_host} and {host}. Give both the same files.")

    def tell(self, text: str) -> None:
        """Pass a notice to every rank's `on_notice`, at the next `all_gather`. Equal ones are heard once."""
        self._notices.append(text)


@contextmanager
def joined(config: DistributedConfig, samplers_may_shard: bool = False) -> Iterator[Ranks]:
    """Join the other ranks. The process group outlives this, because a sweep under torchrun cannot form it twice."""
    try:
        yield Ranks(config, samplers_may_shard)
    except RuntimeError as error:
        if is_lost_contact(error):
            raise lost_contact(error) from None
        raise


def weightless() -> AbstractContextManager[None]:
    """Modules built in this context get buffers, but no memory for their weights."""
    return init_empty_weights(include_buffers=False)


def _join(count: int, on_gpu: bool, on_one_machine: bool, timeout: timedelta) -> int:
    """Form the process group, and return this rank's number."""
    options: dict[str, Any] = {"backend": "gloo", "timeout": timeout}
    if on_gpu:
        options = {"backend": "nccl", "timeout": timeout + WATCHDOG_MARGIN}
    if meeting_point := os.environ.get("GSPO_RENDEZVOUS"):  # from our own launcher
        options |= {"init_method": meeting_point, "rank": int(os.environ["RANK"]), "world_size": count}
    elif not (on_one_machine or dist.is_initialized()):
        options |= meet_across_machines(options["timeout"])
    # Without `cpu=True`, Accelerate lets each CPU process believe that it is the only one.
    state = PartialState(cpu=not on_gpu, **options)
    if state.num_processes != count:
        raise UserError(f"WORLD_SIZE is {count}, but Accelerate found {state.num_processes} ranks.")
    return state.process_index


@atexit.register
def _leave() -> None:
    # After a failure the others may be inside a collective, and NCCL would wait for them.
    if dist.is_initialized() and (dist.get_backend() == "gloo" or dist.get_world_size() == 1):
        dist.destroy_process_group()


def _shard_size(config: DistributedConfig, trainers: int) -> int:
    """Over how many ranks one copy of the model is spread."""
    if not config.shards:
        return 1
    size = config.shard_size or trainers
    if size == "machine":
        size = int(os.environ.get("LOCAL_WORLD_SIZE", trainers))
    size = min(size, trainers)
    if trainers % size:
        raise UserError(f"distributed.shard_size is {size} ranks, which must divide the {trainers} that train.")
    return size
