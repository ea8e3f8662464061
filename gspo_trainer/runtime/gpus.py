"""Finds the GPUs that a run can use, and pins the settings of torch that decide how they compute."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gspo_trainer.errors import UserError, summary

WAYS_ON = (
    "Update NVIDIA's driver, or install a build of torch that fits it and this GPU. "
    'To train on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
)


def usable_gpus() -> int:
    """How many GPUs a run will use. A machine whose GPUs torch cannot use is refused."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1"):
        return 0
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if torch.cuda.device_count() or _driver_lists_a_gpu():
        with _refusing_on_failure():
            torch.cuda.init()  # to hear why not
    return 0


def require_working(device: torch.device) -> None:
    """torch counts a GPU as available even if it was built with no kernels for it."""
    with _refusing_on_failure():
        torch.ones(1, device=device).add_(1).item()


@contextmanager
def pinned_arithmetic() -> Iterator[None]:
    """fp32 means fp32, and products sum in fp32, whatever a container image or an imported file has set."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    switches = [
        # Reading `allow_tf32` raises once the newer `fp32_precision` has been set.
        (matmul, "allow_tf32", matmul.fp32_precision == "tf32"),
        (cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32"),  # type: ignore[attr-defined]
        (matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation),
        (matmul, "allow_fp16_reduced_precision_reduction", matmul.allow_fp16_reduced_precision_reduction),
        (matmul, "allow_bf16_reduced_precision_reduction", matmul.allow_bf16_reduced_precision_reduction),
    ]
    with ExitStack() as undo:
        for holder, name, before in switches:
            undo.callback(setattr, holder, name, before)
            setattr(holder, name, False)
        # cuDNN, which torch prefers on Hopper, builds a plan for each new shape, and ours keep changing.
        undo.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        yield


def current_gpu() -> int:
    """This thread's, or -1 if none is in use, which `torch.cuda.set_device` ignores. A new thread starts on GPU 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else -1


def own_gpu_first() -> dict[str, str]:
    """Variables for a child process in which "cuda" is this rank's GPU. That one trades numbers with GPU 0."""
    if (own := current_gpu()) <= 0:
        return {}
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(torch.cuda.device_count())))
    names[0], names[own] = names[own], names[0]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "LOCAL_RANK": "0"}


def free_bytes(device: torch.device) -> int:
    """What torch could still allocate on this GPU."""
    unclaimed, _ = torch.cuda.mem_get_info(device)
    return unclaimed + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def _refusing_on_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        if "out of memory" in str(error):
            raise UserError(f"The GPU has no free memory. Is another job using it? ({summary(error)})") from None
        raise UserError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it ({summary(error)}). {WAYS_ON}"
        ) from None


def _driver_lists_a_gpu() -> bool:
    """A CPU build of torch cannot tell. A driver that was updated but not reloaded reports a mismatch."""
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return listing.startswith("GPU ") or "version mismatch" in listing
