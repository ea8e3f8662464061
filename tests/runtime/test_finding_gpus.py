"""A machine whose GPUs torch cannot use must not train on its CPU unasked."""

import os

import pytest
import torch

from gspo_trainer.errors import UserError
from gspo_trainer.runtime.gpus import pinned_arithmetic, require_working

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")


@pytest.fixture
def driver_says(project, monkeypatch):
    """Puts an `nvidia-smi` on the path that prints the given text."""

    def install(text):
        program = project.folder / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{project.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@without_a_gpu
@pytest.mark.parametrize(
    "listing",
    ["GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)", "Failed to initialize NVML: Driver/library version mismatch"],
)
@pytest.mark.parametrize("launcher", [{}, {"WORLD_SIZE": "1"}], ids=["our launcher", "torchrun"])
def test_a_gpu_that_torch_cannot_use_is_an_error(project, capsys, monkeypatch, driver_says, listing, launcher):
    driver_says(listing)
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    assert project.exit_status("run") == 2
    message = capsys.readouterr().err
    assert f"torch {torch.__version__} cannot use it (" in message and 'CUDA_VISIBLE_DEVICES=""' in message
    assert not (project.folder / "run").exists()


@without_a_gpu
def test_gpus_that_only_the_driver_counts_start_no_ranks(project, capsys, monkeypatch, driver_says):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # as with a driver too old for the build
    assert project.exit_status("run", "distributed.processes=auto") == 2
    assert "cannot use it" in capsys.readouterr().err


@without_a_gpu
@pytest.mark.parametrize(("listing", "hidden"), [("GPU 0: NVIDIA H100", True), ("No devices were found", False)])
def test_the_cpu_trains_when_it_is_asked_for_or_is_all_there_is(
    project, capsys, monkeypatch, driver_says, listing, hidden
):
    driver_says(listing)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.train("run", "steps=1", "eval.max_prompts=0")
    assert "fp32 on cpu" in capsys.readouterr().out


@without_a_gpu
def test_a_gpu_that_cannot_run_a_kernel_is_an_error():
    with pytest.raises(UserError, match="cannot use it"):
        require_working(torch.device("cuda", 0))


def test_tf32_that_a_reward_file_turns_on_is_off_during_the_run_and_back_after_it(project):
    source = (
        "import torch\ntorch.set_float32_matmul_precision('high')\n"
        "def score(completion): return float(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)"
    )
    (project.folder / "tf32.py").write_text(source)
    with pinned_arithmetic():  # so that the file's setting ends with this test
        run = project.train("run", "rewards=tf32.py:score", "steps=1", "eval.max_prompts=0")
        assert run.metrics[0]["reward/mean"] == 0 and torch.backends.cuda.matmul.allow_tf32
    torch.set_float32_matmul_precision("highest")
