"""These run on a real GPU where there is one. Elsewhere `scripts/test` runs them on the simulated device."""

import pytest
import simulated_gpu
import torch
from rig import RANKS

from gspo_trainer.runtime.gpus import pinned_arithmetic


@pytest.fixture(autouse=True)
def as_a_run_computes():
    if not torch.cuda.is_available():
        reason = simulated_gpu.shim.why_unavailable()
        pytest.skip(
            f"needs a GPU, and the simulated one cannot run: {reason}" if reason else "needs scripts/simulate-gpu"
        )
    with pinned_arithmetic():
        yield


@pytest.fixture
def gpu(as_a_run_computes):
    """The simulated device, for a test that counts, or that makes something fail."""
    if not simulated_gpu.gpu:
        pytest.skip("needs the simulated GPU")
    return simulated_gpu.gpu


@pytest.fixture
def notices(monkeypatch):
    told = []
    monkeypatch.setattr(RANKS.trainers, "tell", told.append)
    return told
