"""Attention over a packed row in which responses share their prompt's keys and values.

Transformers lets a model call a registered attention function. Ours hands over to the `attend`
argument of the forward call, so the model's own modules do everything else.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from gspo_trainer.model.linear import in_compute_type

IMPLEMENTATION = "gspo_shared_prompt"
NEVER = 1 << 30  # the position given to a padding key, so that it lies in every query's future


class AttentionOptions(NamedTuple):
    """What a layer asks of attention, beyond its states."""

    scale: float
    window: int | None
    softcap: float | None


# (layer, query, key, value [batch, heads, tokens, width], options) -> [batch, tokens, heads, width]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def hand_over(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It passes the work to the forward call's `attend`."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    # Norms, rotary embeddings and some projections leave their results in fp32.
    value = in_compute_type(value)
    with torch.autocast(query.device.type, enabled=False):
        return attend(module, query.to(value.dtype), key.to(value.dtype), value, options), None


AttentionInterface.register(IMPLEMENTATION, hand_over)


def visibility_bias(query_positions: Tensor, key_positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 where a query [B, Q] may see a key [B, K] and -inf elsewhere, as [B, 1, Q, K]."""
    queries = query_positions[:, None, :, None]
    keys = key_positions[:, None, None, :]
    hidden = keys > queries
    if window:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


def attention_weights(scores: Tensor, bias: Tensor, softcap: float | None) -> Tensor:
    """The softmax of scaled scores, taken in fp32 after any soft cap."""
    exact = scores.float()
    if softcap:
        exact = torch.tanh(exact / softcap) * softcap
    return (exact + bias).softmax(-1).to(scores.dtype)


class Segment(NamedTuple):
    """A run of the packed row that attends to itself, causally, and to all of its context."""

    start: int
    length: int
    context: tuple[range, ...] = ()  # the runs that hold the tokens before it, in order

    @property
    def context_length(self) -> int:
        """The position of its first token."""
        return sum(map(len, self.context))

    @property
    def sequence(self) -> tuple[range, ...]:
        """The runs that hold its context and then its own tokens."""
        return *self.context, range(self.start, self.start + self.length)

    def key_index(self) -> Tensor:
        """Where those tokens lie in the packed row."""
        return torch.cat([torch.arange(run.start, run.stop) for run in self.sequence])


@dataclass
class _Block:
    """Segments of about one size, gathered into a rectangle for one fused attention call."""

    square: bool  # no segment has a context, so the kernel's own causal mask is the right one
    query_index: Tensor  # [segments, Q], into the packed row
    key_index: Tensor  # [segments, K]
    query_positions: Tensor
    key_positions: Tensor

    def to(self, device: torch.device) -> "_Block":
        tensors = self.query_index, self.key_index, self.query_positions, self.key_positions
        return _Block(self.square, *(tensor.to(device) for tensor in tensors))


class PackedAttention:
    """An `Attend` for one packed row. Only this step sees padding, and little: like sizes go together."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._blocks = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        # For each token of the packed row, where its output lies among those of all blocks.
        output_index = torch.empty(sum(segment.length for segment in segments), dtype=torch.long)
        filled = 0
        for members in _by_size(segments):
            block, is_real = _block(members)
            output_index[block.query_index[is_real]] = filled + is_real.flatten().nonzero().squeeze(1)
            filled += is_real.numel()
            self._blocks.append(block.to(device))
        self._output_index = output_index.to(device)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        outputs = []
        for number, block in enumerate(self._blocks):
            q = _gather(query, block.query_index)
            k = _gather(key, block.key_index)
            v = _gather(value, block.key_index)
            outputs.append(self._attend(number, q, k, v, options).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_index)[None]

    def _attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap or not q.is_cpu:  # a GPU's fused kernels that take a mask share no key heads
            k = _repeat_heads(k, q.shape[1])
            v = _repeat_heads(v, q.shape[1])
        window = options.window if options.window and options.window < k.shape[2] else None
        if options.softcap:
            scores = (q * options.scale) @ k.mT
            return attention_weights(scores, self._bias(number, window, q.dtype), options.softcap) @ v
        fused = partial(F.scaled_dot_product_attention, q, k, v, scale=options.scale, enable_gqa=q.is_cpu)
        if self._blocks[number].square and not window:
            return fused(is_causal=True)
        return fused(self._bias(number, window, q.dtype))

    def _bias(self, number: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (number, window) not in self._biases:
            block = self._blocks[number]
            self._biases[number, window] = visibility_bias(block.query_positions, block.key_positions, window, dtype)
        return self._biases[number, window]


def _by_size(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Segments with about as many queries and keys go together, apart from those with no context."""
    by_size = defaultdict(list)
    for segment in segments:
        keys = segment.context_length + segment.length
        by_size[_size_class(segment.length), _size_class(keys), segment.context_length > 0].append(segment)
    return list(by_size.values())


def _block(segments: list[Segment]) -> tuple[_Block, Tensor]:
    """The block, and which of its queries are not padding."""
    sizes = [(segment.start, segment.length, segment.context_length) for segment in segments]
    start, length, context_length = torch.tensor(sizes).T[:, :, None]
    offsets = torch.arange(int(length.max()))
    keys = torch.arange(int((context_length + length).max()))
    # Padding repeats a segment's last token, so that no query is left with nothing to see.
    queries = offsets.minimum(length - 1)
    block = _Block(
        square=not context_length.any(),
        query_index=start + queries,
        key_index=pad_sequence([segment.key_index() for segment in segments], batch_first=True),
        query_positions=context_length + queries,
        key_positions=torch.where(keys < context_length + length, keys, NEVER),
    )
    return block, offsets < length


def _size_class(length: int) -> int:
    return math.ceil(math.log(max(length, 32), 1.5))


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [segments, heads, index's tokens, width]"""
    return states[0].transpose(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, heads // states.shape[1], -1, -1).flatten(1, 2)
