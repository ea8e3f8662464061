"""`PackedAttention` in one call of torch's flash kernel, with no padding and no mask."""

from collections.abc import Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from gspo_trainer.model.attention import AttentionOptions, PackedAttention, Segment
from gspo_trainer.model.kernels import Kernel, Kernels

# The kernel has always taken fewer key heads than query heads, but torch 2.11 has no argument to allow it.
GROUPED_QUERIES: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
States = Sequence[Tensor]  # query, key and value, as [1, heads, tokens, width]


class FlashAttention:
    """An `Attend` for one packed row. Its forward and its backward pass can each fall back on the plain twin."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, kernels: Kernels) -> None:
        self.kernels = kernels
        self._segments = segments
        length = torch.tensor([segment.length for segment in segments])
        keys = torch.tensor([segment.context_length for segment in segments]) + length
        self._key_index = torch.cat([segment.key_index() for segment in segments]).to(device)
        self._extents = _bounds(length, device), _bounds(keys, device), int(length.max()), int(keys.max())

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        return _Attention.apply(query, key, value, self, layer, options)

    @cached_property
    def plain(self) -> PackedAttention:
        """The twin for the same row, built only if the kernel fails."""
        return PackedAttention(self._segments, self._key_index.device)

    def forward(self, states: States, options: AttentionOptions) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each softmax's sum."""
        if options.softcap:
            raise NotImplementedError("the kernel has no soft cap")
        query, key, value = self._by_segment(states)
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
            *self._by_segment(states),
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

    def _by_segment(self, states: States) -> tuple[Tensor, Tensor, Tensor]:
        """As [tokens, heads, width], with a prompt's keys and values repeated before each of its responses'."""
        query, key, value = (each[0].transpose(0, 1) for each in states)
        return query.contiguous(), key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    def _summed_by_token(self, by_segment: Tensor, tokens: int) -> Tensor:
        return by_segment.new_zeros(tokens, *by_segment.shape[1:]).index_add_(0, self._key_index, by_segment)


def _bounds(sizes: Tensor, device: torch.device) -> Tensor:
    return torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).to(device, torch.int32)


def _window(options: AttentionOptions) -> tuple[int, int]:
    """The kernel lines a segment's last query up with its last key, so the context is wholly in the past."""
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
