"""The decode step. It reads and writes only tensors that stay in place, so a burst of steps needs no host."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from gspo_trainer.engines.native.cache import Capacity, Feed, Shape, SharedCache
from gspo_trainer.engines.native.graphs import Work
from gspo_trainer.engines.sampling import draw
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy

IDLE = Feed(token=0, offset=0, slot=0, sample=0, prompt_length=1)  # pads a shape; its results are dropped


def rounded(size: int, least: int) -> int:
    """Up to the next of 1, 1.5, 2, 3, 4, 6, ... times `least`, so that few shapes occur."""
    power = least * 2 ** max(0, math.ceil(math.log2(size / least)))
    between_powers = power * 3 // 4
    return between_powers if least < size <= between_powers else power


class Decoder:
    """Decodes over one layout of the cache.

    With a `burst` above 1, shapes are rounded up, and the host sees the tokens only after that many steps.
    """

    def __init__(
        self,
        policy: Policy,
        cache: SharedCache,
        capacity: Capacity,
        temperature: float,
        burst: int,
        record: Callable[[Work], Work],
    ) -> None:
        self.cache = cache
        self.capacity = capacity
        self.temperature = temperature
        self.burst = burst
        self.replays: dict[Shape, Work | None] = {}
        self._kernels = policy.kernels
        self._record = record
        self._draw = torch.compile(draw, dynamic=True) if policy.compiled else draw
        zeros = partial(torch.zeros, device=policy.device)
        self._feeds = zeros(len(Feed._fields), capacity.rows, dtype=torch.long)
        self._seats = zeros(capacity.slots, capacity.group_size, dtype=torch.long)
        self._tick = zeros(1, dtype=torch.long)
        self._uniforms = zeros(burst, capacity.rows, dtype=torch.float64)
        self._tokens = zeros(burst, capacity.rows, dtype=torch.long)
        self._logprobs = zeros(burst, capacity.rows)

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
