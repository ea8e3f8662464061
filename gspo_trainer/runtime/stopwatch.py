"""What a step costs in time and memory."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gspo_trainer.types import Metrics


class Stopwatch:
    """Wall-clock seconds of one step, by phase."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[name] += time.perf_counter() - start

    def metrics(self, sampled_tokens: int) -> Metrics:
        elapsed = time.perf_counter() - self._start
        return {
            **{f"time/{name}": seconds for name, seconds in self.seconds.items()},
            "time/step": elapsed,
            "tokens/sampled": sampled_tokens,
            "speed/tokens_per_second": sampled_tokens / elapsed,
            "speed/sampling_tokens_per_second": sampled_tokens / self.seconds["sample"],
        }


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)
