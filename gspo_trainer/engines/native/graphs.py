"""Records a decode step as a CUDA graph, which replays its kernels with no Python between them."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch

Work = Callable[[], None]


class GraphRecorder:
    """Runs a step once more, and returns a CUDA graph of it. The graphs share memory, so they must return nothing."""

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def __call__(self, step: Work) -> Work:
        stream = _capture_stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # Around the capture too: one that fails does not restore the stream.
            with torch.cuda.stream(stream):
                # A step that waits for the host must fail here: a failed capture can leave CUDA unusable.
                run_without_syncs(step)
                # Thread-local, because NCCL's watchdog calls CUDA meanwhile.
                with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
                    step()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return graph.replay


def run_without_syncs(work: Callable[[], object]) -> None:
    """Raises where `work` would make the host wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
