import os
import threading

import pytest
from torchrun import free_port

from gspo_trainer.cli.files import CONFIGS
from gspo_trainer.config.schema import Config, DistributedConfig
from gspo_trainer.distributed import launcher
from gspo_trainer.errors import RankLost


def hang_on_the_last_rank(config):
    if os.environ["RANK"] == "1":
        threading.Event().wait()
    raise RankLost("It timed out.")


def test_a_rank_that_never_answers_is_named_and_killed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(launcher, "SECONDS_FOR_THE_FIRST_CAUSE", 0.1)
    with pytest.raises(RankLost, match=r"No answer came from rank 1, .*\nIt timed out"):
        launcher.launch(hang_on_the_last_rank, Config(distributed=DistributedConfig(processes=2)))


@pytest.mark.parametrize(
    "options",
    [[f"--config_file={CONFIGS}/accelerate/fsdp.yaml"], ["--use_fsdp", "--num_processes=2"]],
    ids=["fsdp.yaml", "flags alone"],
)
def test_the_environment_that_accelerate_prepares_for_fsdp_shards_two_ranks(monkeypatch, options):
    """test_ranks.py has whole launches."""
    # Here, because the ranks of the test above import this file.
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    given = launch_command_parser().parse_args([*options, f"--main_process_port={free_port()}", "train.py"])
    arguments, *_ = _validate_launch_command(given)
    monkeypatch.setattr(os, "environ", prepare_multi_gpu_env(arguments))
    assert arguments.use_fsdp and arguments.num_processes == 2
    assert launcher.with_launcher_settings(Config()).distributed.strategy == "fsdp"
