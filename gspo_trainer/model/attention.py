"""Attention over a packed row in which responses share their prompt's keys and values.

Transformers lets a model call a registered attention function. Ours hands over to the `attend`
argument of the forward call, so the model's own modules do everything else.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.linear import in_compute_type

IMPLEMENTATION = "gspo_shared_prompt"
NEVER = 1 << 30  # the position given to a padding key, so that it lies in every query's future
# The kernel has always taken fewer key heads than query heads, but torch 2.11 has no argument to allow it.
GROUPED_QUERIES: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
States = Sequence[Tensor]  # query, key and value, as [1, heads, tokens, width]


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


class Span(NamedTuple):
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


class PackedAttention:
    """An `Attend` for one packed row. Only this step sees padding, and little: like sizes go together."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        by_size = defaultdict(list)
        for span in spans:
            sizes = span.length, span.context_length + span.length  # of its queries and of its keys
            size_class = tuple(math.ceil(math.log(max(size, 32), 1.5)) for size in sizes)
            by_size[size_class, span.context_length > 0].append(span)
        self._blocks: list[_Block] = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        # For each token of the packed row, where its output lies among those of all blocks.
        output_index = torch.empty(sum(span.length for span in spans), dtype=torch.long)
        filled = 0
        for members in by_size.values():
            block, is_real = _block(members)
            output_index[block.query_index[is_real]] = filled + is_real.flatten().nonzero().squeeze(1)
            filled += is_real.numel()
            self._blocks.append(_Block(block.square, *(tensor.to(device) for tensor in block[1:])))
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
            repeats = q.shape[1] // k.shape[1]
            k, v = (each[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (k, v))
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


class FlashAttention:
    """`PackedAttention` in one flash kernel call, with no padding and no mask. Either pass can fall back on that."""

    def __init__(self, spans: Sequence[Span], device: torch.device, kernels: Kernels) -> None:
        self.kernels = kernels
        self._spans = spans
        length = torch.tensor([span.length for span in spans])
        keys = torch.tensor([span.context_length for span in spans]) + length
        self._key_index = torch.cat([span.key_index() for span in spans]).to(device)
        self._extents = _bounds(length, device), _bounds(keys, device), int(length.max()), int(keys.max())

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        return _Attention.apply(query, key, value, self, layer, options)

    @cached_property
    def plain(self) -> PackedAttention:
        """The fallback for the same row, built only if the kernel fails."""
        return PackedAttention(self._spans, self._key_index.device)

    def forward(self, states: States, options: AttentionOptions) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each softmax's sum."""
        if options.softcap:
            raise NotImplementedError("the kernel has no soft cap")
        query, key, value = self._by_span(states)
        out, log_sums = varlen_attn(
            query,
            key,
            value,
            *self._extents,
            return_aux=AuxRequest(lse=True),
            scale=options.scale,
            window_size=_window(options),
            **GROUPED_QUERIES,
        )
        return out[None], log_sums

    def backward(
        self, grad: Tensor, states: States, out: Tensor, log_sums: Tensor, options: AttentionOptions
    ) -> States:
        """The call that `varlen_attn`'s own backward pass makes, here so that a failure can be caught."""
        no_dropout = grad.new_zeros(2, dtype=torch.uint64)
        is_causal = not options.window
        grad_query, grad_key, grad_value = torch.ops.torch_attn._varlen_attn_backward(
            grad[0].contiguous(),
            *self._by_span(states),
            out[0],
            log_sums,
            *self._extents,
            is_causal,
            no_dropout,
            options.scale,
            list(_window(options)),
        )
        tokens = grad.shape[1]
        by_token = grad_query, self._summed_by_token(grad_key, tokens), self._summed_by_token(grad_value, tokens)
        return [each.transpose(0, 1)[None] for each in by_token]

    def _by_span(self, states: States) -> tuple[Tensor, Tensor, Tensor]:
        """As [tokens, heads, width], with a prompt's keys and values repeated before each of its responses'."""
        query, key, value = (each[0].transpose(0, 1) for each in states)
        return query.contiguous(), key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    def _summed_by_token(self, by_span: Tensor, tokens: int) -> Tensor:
        return by_span.new_zeros(tokens, *by_span.shape[1:]).index_add_(0, self._key_index, by_span)


class _Block(NamedTuple):
    """Spans of about one size, gathered into a rectangle for one fused attention call."""

    square: bool  # no span has a context, so the kernel's own causal mask is the right one
    query_index: Tensor  # [spans, Q], into the packed row
    key_index: Tensor  # [spans, K]
    query_positions: Tensor
    key_positions: Tensor


def _block(spans: list[Span]) -> tuple[_Block, Tensor]:
    """The block, and which of its queries are not padding."""
    sizes = [(span.start, span.length, span.context_length) for span in spans]
    start, length, context_length = torch.tensor(sizes).T[:, :, None]
    offsets = torch.arange(int(length.max()))
    keys = torch.arange(int((context_length + length).max()))
    # Padding repeats a span's last token, so that no query is left with nothing to see.
    queries = offsets.minimum(length - 1)
    block = _Block(
        square=not context_length.any(),
        query_index=start + queries,
        key_index=pad_sequence([span.key_index() for span in spans], batch_first=True),
        query_positions=context_length + queries,
        key_positions=torch.where(keys < context_length + length, keys, NEVER),
    )
    return block, offsets < length


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """[1, heads, tokens, width] -> [spans, heads, index's tokens, width]"""
    return states[0].transpose(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


def _bounds(sizes: Tensor, device: torch.device) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(device, torch.int32)


def _window(options: AttentionOptions) -> tuple[int, int]:
    """The kernel lines a span's last query up with its last key, so the context is wholly in the past."""
    keys_before = options.window - 1 if options.window else -1
    return keys_before, 0


class _Attention(torch.autograd.Function):
    """Either path saves tensors of the same shapes, so a checkpointed layer may be recomputed by the other."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        flash: FlashAttention,
        layer: nn.Module,
        options: AttentionOptions,
    ) -> Tensor:
        def plain() -> tuple[Tensor, Tensor]:
            unused_log_sums = query.new_empty(query.shape[1:3], dtype=torch.float32)
            return flash.plain(layer, query, key, value, options), unused_log_sums

        states = query, key, value
        out, log_sums = flash.kernels.run(Kernel.FLASH_ATTENTION, lambda: flash.forward(states, options), plain)
        ctx.save_for_backward(*states, out, log_sums)
        ctx.call = flash, layer, options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *states, out, log_sums = ctx.saved_tensors
        flash, layer, options = ctx.call

        @torch.enable_grad()
        def plain() -> States:
            leaves = [each.detach().requires_grad_() for each in states]
            return torch.autograd.grad(flash.plain(layer, *leaves, options), leaves, grad)

        def fast() -> States:
            return flash.backward(grad, states, out, log_sums, options)

        return *flash.kernels.run(Kernel.FLASH_ATTENTION, fast, plain), None, None, None
