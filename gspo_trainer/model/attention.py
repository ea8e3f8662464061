"""Attention over the row of a prefix tree, in which each span sees its own context.

Transformers lets a model call a registered attention function. Ours hands over to the `attend`
argument of the forward call, so the model's own modules do everything else.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from inspect import signature
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers import AttentionInterface

from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.linear import in_compute_type
from gspo_trainer.model.tree import Span, Subtree, path_length

IMPLEMENTATION = "gspo_shared_prompt"
# In scores of one query for one key: what it costs to gather a key, and to make a call on a CPU and on a GPU.
KEY_COST, CPU_CALL_COST, GPU_CALL_COST = 24, 1 << 12, 1 << 19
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


def visibility_bias(
    query_positions: Tensor, key_positions: Tensor, window: int | None, dtype: torch.dtype, ahead: Tensor | None = None
) -> Tensor:
    """0 where a query [B, Q] may see a key [B, K] and -inf elsewhere, as [B, 1, Q, K]. It may see so far `ahead`."""
    queries = query_positions[:, None, :, None]
    keys = key_positions[:, None, None, :]
    hidden = keys > (queries if ahead is None else queries + ahead[:, None, :, None])
    if window:
        hidden |= keys <= queries - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


def attention_weights(scores: Tensor, bias: Tensor, softcap: float | None) -> Tensor:
    """The softmax of scaled scores, taken in fp32 after any soft cap."""
    exact = scores.float()
    if softcap:
        exact = torch.tanh(exact / softcap) * softcap
    return (exact + bias).softmax(-1).to(scores.dtype)


class PackedAttention:
    """An `Attend` for one row. Short spans side by side make one call, on one copy of the keys that they share."""

    def __init__(self, spans: Sequence[Span], device: torch.device, ahead: Sequence[int] = ()) -> None:
        """`ahead` may say, for each query, how many later tokens of its span it sees."""
        call_cost = CPU_CALL_COST if device.type == "cpu" else GPU_CALL_COST
        self._bundles = [_Bundle()]
        for span in spans:
            if not self._bundles[-1].gains_from(span, call_cost):
                self._bundles.append(_Bundle())
            self._bundles[-1].add(span)
        runs = [run for bundle in self._bundles for run in bundle.key_runs()]
        self._key_index = _indices(runs).to(device)
        # Copied now, since a GPU would wait for a copy inside a layer.
        self._positions = [[each.to(device) for each in bundle.positions()] for bundle in self._bundles]
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        sizes = [bundle.queries for bundle in self._bundles]
        self._ahead = torch.tensor(ahead, device=device)[:, None].split(sizes) if any(ahead) else ()

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        queries = query.split([bundle.queries for bundle in self._bundles], dim=2)
        key_counts = [bundle.keys.size for bundle in self._bundles]
        keys, values = (_gather(each, self._key_index).split(key_counts, dim=2) for each in (key, value))
        outputs = [
            self._attend(number, *states, options)
            for number, states in enumerate(zip(queries, keys, values, strict=True))
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)

    def _attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.softcap or not q.is_cpu:  # a GPU's fused kernels that take a mask share no key heads
            repeats = q.shape[1] // k.shape[1]
            k, v = (each[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (k, v))
        window = options.window if options.window and options.window < k.shape[2] else None
        if options.softcap:
            scores = (q * options.scale) @ k.mT
            return attention_weights(scores, self._bias(number, window, q.dtype), options.softcap) @ v
        fused = partial(F.scaled_dot_product_attention, scale=options.scale, enable_gqa=q.is_cpu)
        if not (window or self._ahead) and _is_square(self._bundles[number].spans):
            context = k.shape[2] - q.shape[2]
            return fused(F.pad(q, (0, 0, context, 0)) if context else q, k, v, is_causal=True)[:, :, context:]
        return fused(q, k, v, self._bias(number, window, q.dtype))

    def _bias(self, number: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (number, window) not in self._biases:
            (spans, queries), keys = self._positions[number]
            keys = keys.index_select(0, spans) if len(keys) > 1 else keys
            bias = visibility_bias(queries[:, None], keys, window, dtype, self._ahead[number] if self._ahead else None)
            self._biases[number, window] = bias.permute(1, 2, 0, 3)
        return self._biases[number, window]


class FlashAttention:
    """`PackedAttention` in one flash kernel call, with no padding and no mask. Either pass can fall back on that."""

    def __init__(self, spans: Sequence[Span], device: torch.device, kernels: Kernels) -> None:
        self.kernels = kernels
        self._spans = spans
        length = torch.tensor([span.length for span in spans])
        keys = torch.tensor([span.context_length for span in spans]) + length
        self._key_index = _indices([run for span in spans for run in span.path]).to(device)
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
        tokens = states[1].shape[2]
        by_token = grad_query, self._summed_by_token(grad_key, tokens), self._summed_by_token(grad_value, tokens)
        return [each.transpose(0, 1)[None] for each in by_token]

    def _by_span(self, states: States) -> tuple[Tensor, Tensor, Tensor]:
        """As [tokens, heads, width], with each span's context repeated before its own keys and values."""
        query, key, value = (each[0].transpose(0, 1) for each in states)
        return query.contiguous(), key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    def _summed_by_token(self, by_span: Tensor, tokens: int) -> Tensor:
        return by_span.new_zeros(tokens, *by_span.shape[1:]).index_add_(0, self._key_index, by_span)


class _Bundle:
    """Consecutive spans, whose queries go into one call with all the keys that any of them sees."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.queries = 0
        self.keys = Subtree()

    def gains_from(self, span: Span, call_cost: int) -> bool:
        """Whether the scores that a mask would throw away cost less than a call of the span's own."""
        its_keys = path_length(span.path)
        all_keys = self.keys.size + its_keys - self.keys.shared_with(span.path)
        own_cost = (self.queries + KEY_COST) * self.keys.size / (2 if _is_square(self.spans) else 1)
        its_cost = (span.length + KEY_COST) * its_keys / (2 if _is_square([span]) else 1)
        return not self.spans or (self.queries + span.length + KEY_COST) * all_keys <= own_cost + its_cost + call_cost

    def add(self, span: Span) -> None:
        self.spans.append(span)
        self.queries += span.length
        self.keys.add(span.path)

    def key_runs(self) -> list[range]:
        """By position, so that a lone span's keys are in its own order."""
        starts = sorted(self.keys.runs, key=self.keys.positions.__getitem__)
        return [range(start, start + self.keys.runs[start]) for start in starts]

    def positions(self) -> tuple[Tensor, Tensor]:
        """Each query's span and position, as [2, queries], and where each span has each key, as [spans, keys].

        A key that is not on a span's path lies in the future of all its queries.
        """
        runs = self.key_runs()
        first_column = dict(zip((run.start for run in runs), accumulate(map(len, runs), initial=0), strict=False))
        keys = torch.full((len(self.spans), self.keys.size), self.keys.size, dtype=torch.int32)
        queries = []
        for number, span in enumerate(self.spans):
            columns = [range(first_column[run.start], first_column[run.start] + len(run)) for run in span.path]
            on_path = torch.arange(path_length(columns), dtype=torch.int32)
            keys[number, _indices(columns)] = on_path
            own = on_path[span.context_length :]
            queries.append(torch.stack([torch.full_like(own, number), own]))
        return torch.cat(queries, dim=1), keys


def _is_square(spans: Sequence[Span]) -> bool:
    """Whether to give the context idle queries. The kernel skips half of a square, and needs no mask for it."""
    return len(spans) == 1 and spans[0].context_length <= spans[0].length // 2


def _indices(runs: Sequence[range]) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs])


def _gather(states: Tensor, index: Tensor) -> Tensor:
    """Some tokens of [1, heads, tokens, width]."""
    return states.transpose(1, 2).index_select(1, index).transpose(1, 2)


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
