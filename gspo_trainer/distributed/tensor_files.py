"""Tensors in safetensors files, through `torch.distributed.checkpoint`. A rank writes and reads only its own rows."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.data_parallel import local_part, local_rows

FILE_BYTES = 256 << 20  # of one rank; a file's tensors are on the host together
FILE_NAME = "shard-{:05}-model-{:05}-of-{:05}.safetensors"


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of a tensor, which is too large for one rank to hold or to write."""

    values: Tensor
    first: int
    whole_shape: torch.Size

    @classmethod
    def held_of(cls, tensor: Tensor) -> "Shard":
        """Those that this rank holds. They share the tensor's memory."""
        return cls(local_part(tensor), local_rows(tensor).start or 0, tensor.shape)

    def share(self, index: int, count: int) -> "Shard":
        """One of `count` parts, for as many ranks that hold the same rows."""
        if not self.whole_shape:
            return self if index == 0 else replace(self, values=self.values.new_empty(0))
        start, stop = (len(self.values) * each // count for each in (index, index + 1))
        return replace(self, values=self.values[start:stop], first=self.first + start)

    def copied_to_the_host(self) -> "Shard":
        """A copy that later updates leave alone."""
        return replace(self, values=self.values.to("cpu", copy=True))

    @property
    def chunk(self) -> ChunkStorageMetadata:
        """Where they lie in the whole tensor."""
        offsets = [self.first, *[0] * len(self.whole_shape)][: len(self.whole_shape)]
        return ChunkStorageMetadata(torch.Size(offsets), self.values.shape)


def write_rows(folder: Path, rows: Mapping[str, Shard], writers: Communicator) -> list[Path]:
    """Returns this rank's files. The writers call this together, with rows that cover each tensor once."""
    writer = _Writer(folder, _file_names(rows, writers))
    options = {"process_group": writers.group, "no_dist": writers.count == 1}
    _with_first_cause(dcp.save, storage_writer=writer, planner=_WritePlanner(rows), **options)
    return writer.written


def stored_shapes(folder: Path) -> dict[str, torch.Size]:
    """Of all the tensors in the folder's files."""
    stored: Any = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {key: description.size for key, description in stored.items()}


def read_rows(folder: Path, rows: Mapping[str, Shard]) -> None:
    """Fill the rows in place, however the files split them. A file that records no place holds whole tensors."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    _with_first_cause(dcp.load, storage_reader=reader, planner=_ReadPlanner(rows), no_dist=True)


def _with_first_cause(save_or_load: Any, **options: Any) -> None:
    try:
        save_or_load({}, **options)
    except dcp.CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise cause from None


def _file_names(rows: Mapping[str, Shard], writers: Communicator) -> dict[str, str]:
    """The file that gets this rank's rows of each tensor."""
    numbers = {}
    filled = 0
    for key, own in rows.items():
        numbers[key] = 1 + filled // (FILE_BYTES * writers.count)
        filled += own.whole_shape.numel() * own.values.element_size()
    last = max(numbers.values())
    return {key: FILE_NAME.format(writers.rank + 1, number, last) for key, number in numbers.items()}


class _Writer(dcp.HuggingFaceStorageWriter):
    """Writes the same files as torch's, which holds the GIL while it builds each in memory and so stops training."""

    def __init__(self, folder: Path, file_names: Mapping[str, str]) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._folder = folder
        self._file_names = file_names
        self.written: list[Path] = []

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        for name, items in groupby(plan.items, lambda item: self._file_names[item.index.fqn]):
            self._write_file(self._folder / name, list(items), planner)
        done: Future[list[Any]] = Future()
        done.set_result([])  # there is no index to write: each file says what it holds
        return done

    def _write_file(self, path: Path, items: list[dcp.WriteItem], planner: Any) -> None:
        tensors = {item.index.fqn: planner.resolve_data(item) for item in items}
        places = {item.index.fqn: {"saved_offsets": item.index.offset} for item in items}
        save_file(tensors, path, {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0", "format": "pt"})
        path.chmod(self._folder.stat().st_mode & 0o666)  # the library makes it private, whatever the umask
        with path.open("rb") as file:
            os.fsync(file.fileno())
        self.written.append(path)


class _WritePlanner(dcp.DefaultSavePlanner):
    def __init__(self, rows: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._rows = {key: own for key, own in rows.items() if own.values.numel()}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, own in self._rows.items():
            data = TensorWriteData(own.chunk, TensorProperties(own.values.dtype), own.whole_shape)
            items.append(dcp.WriteItem(MetadataIndex(key, own.chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._rows[write_item.index.fqn].values.cpu().contiguous()


class _ReadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, rows: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._rows = {key: own for key, own in rows.items() if own.values.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata
        items = []
        for key, own in self._rows.items():
            items += create_read_items_for_chunk_list(key, stored.state_dict_metadata[key], [own.chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._rows[index.fqn].values
