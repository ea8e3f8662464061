"""In a tool or a reward, "cuda" is the GPU of the rank, though each new thread and process starts on GPU 0."""

import asyncio
import threading
from contextlib import closing

import pytest
import torch

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.environments.threads import BackgroundLoop, UserThread
from gspo_trainer.rewards.workers import WorkerPool

REWARD = """
import os

def place(completion):
    return {"score": int(os.environ["LOCAL_RANK"]), "outcome": os.environ["CUDA_VISIBLE_DEVICES"]}
"""


@pytest.fixture
def on_the_third_of_four(gpu, monkeypatch):
    """The simulated device has one current GPU for the whole process. CUDA has one for each thread."""
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setenv("LOCAL_RANK", "2")
    torch.cuda.set_device(2)


def answers_to(question):
    """From a plain tool, an async one, and a thread that an async one hands work to."""

    async def on_the_loop():
        return question()

    with closing(BackgroundLoop()) as loop:
        thread = UserThread(loop)
        tools = question, on_the_loop, lambda: asyncio.to_thread(question)
        answers = [thread.call(tool, None).result().required("The tool") for tool in tools]
        thread.stop()
    return answers


def test_a_tool_can_compute_on_the_gpu():
    assert answers_to(lambda: torch.ones(3, device="cuda").sum().item()) == [3, 3, 3]


def test_the_threads_of_tools_are_on_the_ranks_gpu(on_the_third_of_four):
    assert answers_to(torch.cuda.current_device) == [2, 2, 2]


@pytest.mark.parametrize(("visible", "expected"), [(None, "2,1,0,3"), ("4,5,GPU-c,7", "GPU-c,5,4,7")])
def test_a_reward_worker_has_the_ranks_gpu_first(on_the_third_of_four, monkeypatch, tmp_path, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("PYTHONPATH")  # a worker that starts the simulated device takes seconds
    (tmp_path / "reward.py").write_text(REWARD)
    with closing(WorkerPool(reward_entries(f"{tmp_path}/reward.py:place"), 1, ScoringConfig())) as pool:
        assert pool.run("place", {0: {"completion": ""}}, is_async=False) == {0: {"score": 0, "outcome": expected}}
