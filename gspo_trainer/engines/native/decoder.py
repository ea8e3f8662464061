"""The decode step. It reads and writes only tensors that stay in place, so a burst of steps needs no host.

On a GPU it is recorded as a CUDA graph, which replays its kernels with no Python between them.
"""

import math
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gspo_trainer.engines.native.cache import PagedCache
from gspo_trainer.engines.native.scheduler import SCRATCH, BlockManager, Decode, Row
from gspo_trainer.engines.sampling import draw
from gspo_trainer.errors import StepFailed
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.types import TopKTopP

FEWEST_ROWS = FEWEST_BLOCKS = 16
SYNC_WARNING = "called a synchronizing CUDA operation"


class Shape(NamedTuple):
    """All that a CUDA graph of a decode step holds fixed."""

    rows: int
    blocks: int  # per row
    steps: int  # the most in a burst
    temperature: float
    truncation: TopKTopP


class Plan:
    """A burst's inputs on the host. After `steps_under_way`, the rows' newest tokens are still to be put in."""

    def __init__(self, work: Decode, shape: Shape, steps_under_way: int = 0) -> None:
        self.rows, self.steps = rows, steps = work
        self.shape = shape
        self.feeds = np.zeros((4, shape.rows), dtype=np.int64)
        self.feeds.T[: len(rows)] = [
            (row.seq.ids[-1], row.cached + steps_under_way, row.slot, row.shift) for row in rows
        ]
        self.table = np.full((shape.rows, shape.blocks), SCRATCH, dtype=np.int32)
        # Past its end, a row reads nothing of another's.
        self.table[: len(rows)] = [row.table + row.table[:1] * (shape.blocks - len(row.table)) for row in rows]
        self.uniforms = np.zeros((shape.steps, shape.rows))
        uniforms = [row.seq.uniforms(steps_under_way + steps)[steps_under_way:] for row in rows]
        self.uniforms.T[: len(rows), :steps] = uniforms


class Burst:
    """The inputs and results of a run of decode steps. Rows that only pad the shape use the scratch block."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        zeros = partial(torch.zeros, device=device)
        self.shape = shape
        self.feeds = zeros(4, shape.rows, dtype=torch.long)  # each row's newest token, its place, slot and shift
        self.table = zeros(shape.rows, shape.blocks, dtype=torch.int32)
        self.tick = zeros(1, dtype=torch.long)
        self.uniforms = zeros(shape.steps, shape.rows, dtype=torch.float64)
        self.tokens = zeros(shape.steps, shape.rows, dtype=torch.long)
        self.logprobs = zeros(shape.steps, shape.rows)
        self.replay: Callable[[], None] | None = None

    def load(self, plan: Plan) -> None:
        """Copy the inputs to the device."""
        self.feeds.copy_(torch.from_numpy(plan.feeds))
        self.table.copy_(torch.from_numpy(plan.table))
        self.uniforms.copy_(torch.from_numpy(plan.uniforms))
        self.tick.zero_()

    def read(self, plan: Plan) -> dict[Row, tuple[list[int], list[float]]]:
        """Wait for each row's tokens and their log-probs. A row goes on past its stop token."""
        tokens, logprobs = (each[: plan.steps, : len(plan.rows)].T.tolist() for each in (self.tokens, self.logprobs))
        return dict(zip(plan.rows, zip(tokens, logprobs, strict=True), strict=True))


class Decoder:
    """A cache, with the CUDA graphs that point into it. Both may outlive a rollout."""

    def __init__(self, policy: Policy, block_size: int, before_growth: Callable[[int], None] = lambda _: None) -> None:
        """`before_growth` hears how many bytes the cache is about to take."""
        self.cache = PagedCache(policy, block_size)
        self._before_growth = before_growth
        self.policy = policy
        self._bursts: dict[Shape, Burst] = {}
        self._graph_pool: Any = None
        self._draw = torch.compile(draw, dynamic=True) if policy.compiled else draw

    def make_room(self, blocks: BlockManager, slots: BlockManager | None) -> None:
        """Let the cache hold all that are handed out. It grows in strides, because each move costs all the graphs."""
        cache, states = self.cache, self.cache.states
        block_count = _capacity_for(blocks, cache.capacity)
        slot_count = _capacity_for(slots, states.capacity) if slots else states.capacity
        if (block_count, slot_count) == (cache.capacity, states.capacity):
            return
        self._bursts.clear()
        self._graph_pool = None
        self._before_growth(block_count * cache.block_bytes + slot_count * states.slot_bytes)
        if block_count > cache.capacity:
            cache.grow(block_count)
        if slot_count > states.capacity:
            states.grow(slot_count)

    def launch(self, plan: Plan) -> Burst:
        """Queue the plan's steps. Read their results before the next launch."""
        burst = self._bursts.get(plan.shape) or Burst(plan.shape, self.policy.device)
        burst.load(plan)
        kernels = self.policy.kernels
        for done in range(plan.steps):
            if Kernel.CUDA_GRAPHS not in kernels:
                self.step(burst)
                continue
            kernels.run(Kernel.CUDA_GRAPHS, partial(self._step_by_graph, burst), lambda: None)
            # Recording fails after its step, as a rule. If not, only keys and values can be written a second time.
            if Kernel.CUDA_GRAPHS not in kernels and int(burst.tick) == done:
                if self.cache.states.slot_bytes:
                    raise StepFailed("A decode step failed midway. Lower rollout.max_rows or rollout.cache_gb.")
                self.step(burst)
        return burst

    def _step_by_graph(self, burst: Burst) -> None:
        if burst.replay:
            burst.replay()
        elif burst.shape in self._bursts:
            self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
            burst.replay = record_graph(partial(self.step, burst), self._graph_pool)
        else:  # a first run may compile and tune kernels, which cannot be recorded
            self.step(burst)
            self._bursts[burst.shape] = burst

    def step(self, burst: Burst) -> None:
        """Draw one token for each row, and make it the row's next input."""
        token, position = burst.feeds[:2]
        logits = self.cache.decode(burst.feeds, burst.table)
        uniforms = burst.uniforms.index_select(0, burst.tick)[0]
        tokens, logprobs = self._draw(logits, uniforms, burst.shape.temperature, burst.shape.truncation)
        burst.tokens.index_copy_(0, burst.tick, tokens[None])
        burst.logprobs.index_copy_(0, burst.tick, logprobs[None])
        token.copy_(tokens)
        position += 1
        burst.tick += 1


def _capacity_for(held: BlockManager, capacity: int) -> int:
    if held.highest < capacity:
        return capacity
    return 1 + max(held.highest, min(rounded(held.highest, FEWEST_BLOCKS), held.limit))


def rounded(size: int, least: int) -> int:
    """Up to the next of 1, 1.5, 2, 3, 4, 6, ... times `least`, so that few shapes occur."""
    power = least * 2 ** max(0, math.ceil(math.log2(size / least)))
    between_powers = power * 3 // 4
    return between_powers if least < size <= between_powers else power


def record_graph(step: Callable[[], object], pool: Any) -> Callable[[], None]:
    """Run a step once more, and return a CUDA graph of it. A pool's graphs share memory, so none keeps a result."""
    stream = _capture_stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # Around the capture too: one that fails does not restore the stream.
        with torch.cuda.stream(stream):
            # A step that waits for the host must fail here: a failed capture can leave CUDA unusable.
            run_without_syncs(step)
            # Thread-local, because NCCL's watchdog calls CUDA meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                step()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def run_without_syncs(work: Callable[[], object]) -> None:
    """Raises if `work` made the host wait for the GPU. torch's own error would hit every thread, a tool's too."""
    own_thread, show = threading.get_ident(), warnings.showwarning
    waits = []

    def note(message: Warning | str, *details: Any) -> None:
        if SYNC_WARNING not in str(message):
            show(message, *details)
        elif threading.get_ident() == own_thread:
            waits.append(str(message))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", SYNC_WARNING)
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if waits:
        raise RuntimeError(waits[0])


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
