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
from transformers import AttentionInterface

from gspo_trainer.model.linear import in_compute_type

IMPLEMENTATION = "gspo_shared_prompt"
NEVER = 1 << 30  # the position given to a padding key, so that it lies in every query's future


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


# (layer, query, key, value [batch, heads, tokens, width], options) -> [batch, tokens, heads, width]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def hand_over(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    # Norms, rotary embeddings and some projections leave their results in fp32.
    value = in_compute_type(value)
    with torch.autocast(query.device.type, enabled=False):
        return attend(module, query.to(value.dtype), key.to(value.dtype), value, options), None


AttentionInterface.register(IMPLEMENTATION, hand_over)


def visibility_bias(query_positions: Tensor, key_positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """0 where a query [B, Q] may see a key [B, K] and -inf elsewhere, as [B, 1, Q, K]."""
    queries, keys = query_positions[:, None, :, None], key_positions[:, None, None, :]
    hidden = keys > queries
    if window:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


def attention_weights(scores: Tensor, bias: Tensor, softcap: float | None) -> Tensor:
    exact = scores.float()
    if softcap:
        exact = torch.tanh(exact / softcap) * softcap
    return (exact + bias).softmax(-1).to(scores.dtype)


class Segment(NamedTuple):
    """A run of the packed row that attends to itself, causally, and to all of an earlier run."""

    start: int
    length: int
    context_start: int = 0
    context_length: int = 0


@dataclass
class _Block:
    """Segments of about one size, gathered into a rectangle for one fused attention call."""

    square: bool  # no segment has a context, so the kernel's own causal mask is the right one
    query_index: Tensor  # [segments, Q], into the packed row
    key_index: Tensor  # [segments, K]
    query_positions: Tensor
    key_positions: Tensor


class PackedAttention:
    """An `Attend` for one packed row. Only this step sees padding, and little: like sizes go together."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        by_size = defaultdict(list)
        for segment in segments:
            sizes = _size_class(segment.length), _size_class(segment.context_length + segment.length)
            by_size[sizes, segment.context_length > 0].append(segment)
        self._blocks = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        output_index = torch.empty(sum(segment.length for segment in segments), dtype=torch.long)
        filled = 0
        for members in by_size.values():
            start, length, context_start, context_length = torch.tensor(members).T[:, :, None]
            offsets, keys = torch.arange(int(length.max())), torch.arange(int((context_length + length).max()))
            # Padding repeats a segment's last token, so that no query is left with nothing to see.
            queries = offsets.minimum(length - 1)
            own_keys = start + (keys - context_length).minimum(length - 1)
            tensors = (
                start + queries,
                torch.where(keys < context_length, context_start + keys, own_keys),
                context_length + queries,
                torch.where(keys < context_length + length, keys, NEVER),
            )
            self._blocks.append(_Block(not context_length.any(), *(tensor.to(device) for tensor in tensors)))
            real = offsets < length
            output_index[tensors[0][real]] = filled + real.flatten().nonzero().squeeze(1)
            filled += real.numel()
        self._output_index = output_index.to(device)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        outputs = []
        for number, block in enumerate(self._blocks):
            q, k, v = _gather(query, block.query_index), _gather(key, block.key_index), _gather(value, block.key_index)
            if options.softcap or not q.is_cpu:  # a GPU's fused kernels that take a mask share no key heads
                k, v = (_repeat_heads(tensor, q.shape[1]) for tensor in (k, v))
            fused = partial(F.scaled_dot_product_attention, q, k, v, scale=options.scale, enable_gqa=q.is_cpu)
            window = options.window if options.window and options.window < k.shape[2] else None
            if options.softcap:
                scores = (q * options.scale) @ k.mT
                out = attention_weights(scores, self._bias(number, window, q.dtype), options.softcap) @ v
            elif block.square and not window:
                out = fused(is_causal=True)
            else:
                out = fused(self._bias(number, window, q.dtype))
            outputs.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_index)[None]

    def _bias(self, number: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (number, window) not in self._biases:
            block = self._blocks[number]
            self._biases[number, window] = visibility_bias(block.query_positions, block.key_positions, window, dtype)
        return self._biases[number, window]


def _size_class(length: int) -> int:
    return math.ceil(math.log(max(length, 32), 1.5))


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [segments, heads, index's tokens, width]"""
    return states[0].transpose(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, heads // states.shape[1], -1, -1).flatten(1, 2)
