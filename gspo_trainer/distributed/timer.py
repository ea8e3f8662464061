"""What a step costs in time and memory."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.types import Metrics


class Timer:
    """Times one step by the wall clock, phase by phase."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._start = time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str, leaves_work_queued: bool = False) -> Iterator[None]:
        """Add the time inside this context to the phase, with any work that a GPU has yet to finish."""
        start = time.perf_counter()
        yield
        if leaves_work_queued and self._ranks.device.type == "cuda":
            torch.cuda.synchronize(self._ranks.device)
        self.seconds[name] += time.perf_counter() - start

    def add(self, other: "Timer") -> None:
        """Count another timer's phases as this one's."""
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds

    def metrics(self, sampled_tokens: int) -> Metrics:
        """The step's times and speeds so far, and the largest rank's peak memory. All ranks call this together."""
        elapsed = time.perf_counter() - self._start
        of_ranks = self._ranks.all_gather((self.seconds, _peak_memory_gb(self._ranks.device)))
        seconds = dict(of_ranks[self._ranks.samplers.members[0]][0], update=self.seconds["update"])
        # With a lag, the last step's tokens were sampled earlier, and nothing is sampled beside its update.
        seconds_for_tokens = max(elapsed, seconds["sample"] + seconds["score"])
        metrics: Metrics = {f"time/{name}": value for name, value in seconds.items()}
        return metrics | {
            "time/step": elapsed,
            "tokens/sampled": sampled_tokens,
            "speed/tokens_per_second": sampled_tokens / seconds_for_tokens,
            "speed/sampling_tokens_per_second": sampled_tokens / seconds["sample"],
            "memory/peak_gb": max(peak for _, peak in of_ranks),
        }


def _peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    units_per_gb = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gb
