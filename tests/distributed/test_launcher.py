import os
import threading

import pytest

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
