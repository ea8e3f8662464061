"""The decode step. It reads and writes only tensors that stay in place, so a burst of steps needs no host."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from gspo_trainer.engines.native.cache import Capacity, Feed, Shape, SharedCache, token_states
from gspo_trainer.engines.native.graphs import GraphRecorder, Step
from gspo_trainer.engines.sampling import draw
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy

IDLE = Feed(token=0, offset=0, slot=0, sample=0, prompt_length=1)  # pads a shape; its results are dropped
MOST_DECODERS = 32  # a run needs a few: for training, evaluation and refills, by the length of the longest prompt


def rounded(size: int, least: int) -> int:
    """Up to the next of 1, 1.5, 2, 3, 4, 6, ... times `least`, so that few shapes occur."""
    power = least * 2 ** max(0, math.ceil(math.log2(size / least)))
    return power * 3 // 4 if least < size <= power * 3 // 4 else power


class Decoder:
    """With a `burst` above 1, shapes are rounded up, and the host sees the tokens only after that many steps."""

    def __init__(
        self,
        policy: Policy,
        cache: SharedCache,
        capacity: Capacity,
        temperature: float,
        burst: int,
        record: Callable[[Step], Step],
    ) -> None:
        self.cache, self.capacity, self.temperature, self.burst = cache, capacity, temperature, burst
        self.replays: dict[Shape, Step | None] = {}
        self._kernels, self._record = policy.kernels, record
        self._draw = torch.compile(draw, dynamic=True) if policy.compiled else draw
        zeros = partial(torch.zeros, device=policy.device)
        self._feeds = zeros(len(Feed._fields), capacity.rows, dtype=torch.long)
        self._seats = zeros(capacity.slots, capacity.group_size, dtype=torch.long)
        self._tick = zeros(1, dtype=torch.long)
        self._uniforms = zeros(burst, capacity.rows, dtype=torch.float64)
        self._tokens, self._logprobs = zeros(burst, capacity.rows, dtype=torch.long), zeros(burst, capacity.rows)

    def run(self, feeds: Sequence[Feed], uniforms: np.ndarray) -> tuple[list[list[int]], list[list[float]]]:
        """Draw a token for each of `uniforms` [rows, steps]. A row goes on past its stop token."""
        rows, steps = uniforms.shape
        shape = self._shape(feeds, steps)

        def burst(advance: Callable[[Shape], None]) -> None:
            self._load(feeds, uniforms)
            for _ in range(steps):
                advance(shape)

        # A burst writes only what its repetition would overwrite, so one that fails can start again.
        self._kernels.run(Kernel.CUDA_GRAPHS, lambda: burst(self._step_by_graph), lambda: burst(self._step))
        return self._tokens[:steps, :rows].T.tolist(), self._logprobs[:steps, :rows].T.tolist()

    def _load(self, feeds: Sequence[Feed], uniforms: np.ndarray) -> None:
        rows, steps = uniforms.shape
        table = np.array([*feeds, *[IDLE] * (self.capacity.rows - rows)]).T
        seats = np.zeros(self._seats.shape, dtype=np.int64)
        seats[[feed.slot for feed in feeds], [feed.sample for feed in feeds]] = range(rows)
        self._feeds.copy_(torch.from_numpy(table))
        self._seats.copy_(torch.from_numpy(seats))
        self._uniforms[:steps, :rows] = torch.from_numpy(uniforms.T)
        self._tick.zero_()

    def _step_by_graph(self, shape: Shape) -> None:
        if replay := self.replays.get(shape):
            replay()
        elif shape in self.replays:
            self.replays[shape] = self._record(partial(self._step, shape))
        else:  # a first run may compile and tune kernels, which cannot be recorded
            self._step(shape)
            self.replays[shape] = None

    def _shape(self, feeds: Sequence[Feed], steps: int) -> Shape:
        most = Feed(*map(max, zip(*feeds, strict=True)))
        exact = Shape(len(feeds), most.slot + 1, most.prompt_length, most.offset + steps)
        if self.burst == 1:
            return exact
        capacity = self.capacity
        return Shape(
            min(rounded(exact.rows, 16), capacity.rows),
            min(rounded(exact.slots, 32), capacity.slots),
            min(rounded(exact.prompt_tokens, 128), capacity.prompt_tokens),
            min(rounded(exact.own_tokens, 128), capacity.response_tokens),
        )

    def _step(self, shape: Shape) -> None:
        feeds = self._feeds[:, : shape.rows]
        logits = self.cache.decode(feeds, self._seats[: shape.slots], shape)
        uniforms = self._uniforms.index_select(0, self._tick)[0, : shape.rows]
        tokens, logprobs = self._draw(logits, uniforms, self.temperature)
        self._tokens[:, : shape.rows].index_copy_(0, self._tick, tokens[None])
        self._logprobs[:, : shape.rows].index_copy_(0, self._tick, logprobs[None])
        token, offset, *_ = feeds
        token.copy_(tokens)
        offset += 1
        self._tick += 1


class Decoders:
    """One block of cache memory, and a decoder for each way that it has been laid out, with its CUDA graphs."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._states = token_states(policy)
        self._token_values = sum(state.numel() for pair in self._states.values() for state in pair)
        self._memory = next(iter(self._states.values()))[0].new_empty(0)
        self.by_layout: dict[tuple[Capacity, float, int], Decoder] = {}

    @property
    def token_bytes(self) -> int:
        return self._token_values * self._memory.element_size()

    def get(self, capacity: Capacity, temperature: float, burst: int) -> Decoder:
        """It is valid until the next call."""
        values = capacity.tokens * self._token_values
        if values > len(self._memory) or len(self.by_layout) > MOST_DECODERS:
            self._start_afresh(values)
        self._memory[:values].zero_()  # what is masked must still be finite
        layout = capacity, temperature, burst
        if layout not in self.by_layout:
            cache = SharedCache(self._policy, self._states, capacity, self._memory)
            self.by_layout[layout] = Decoder(self._policy, cache, *layout, self._recorder)
        return self.by_layout[layout]

    def _start_afresh(self, values: int) -> None:
        self.by_layout.clear()
        self._recorder = GraphRecorder()
        self._memory = self._memory.new_empty(0)  # freed first, so that the two never exist together
        self._memory = self._memory.new_empty(values)
