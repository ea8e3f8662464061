from datetime import timedelta

import pytest
import torch
import torch.distributed.checkpoint as dcp  # noqa: TID251
from safetensors import safe_open

from gspo_trainer.distributed import tensor_files
from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.tensor_files import Shard, write_rows


def contents(folder):
    found = {}
    for path in folder.iterdir():
        with safe_open(path, "pt") as file:
            values = {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118
            found[path.name] = path.stat().st_mode, file.metadata(), values
    return found


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_files_are_those_of_torchs_own_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 64)
    tensors = {"a": torch.rand(3, 4), "b": torch.rand(5), "c": torch.rand(()), "d": torch.rand(2, 2, 2)}
    alone = Communicator([0], 0, torch.device("cpu"), timedelta(minutes=1))
    written = write_rows(tmp_path / "ours", {key: Shard.held_of(each) for key, each in tensors.items()}, alone)
    writer = dcp.HuggingFaceStorageWriter(tmp_path / "torch", {"a": 1, "b": 1, "c": 2, "d": 2}, save_distributed=True)
    dcp.save(tensors, storage_writer=writer, no_dist=True)
    assert contents(tmp_path / "ours") == contents(tmp_path / "torch")
    assert written == sorted((tmp_path / "ours").iterdir())
