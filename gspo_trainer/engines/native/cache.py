"""The tensors of the paged key/value cache, the two passes that fill them, and attention over their blocks."""

from collections.abc import Sequence
from functools import cached_property, partial
from inspect import signature
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from gspo_trainer.engines.native.scheduler import Row
from gspo_trainer.engines.native.states import StateSlots
from gspo_trainer.model.attention import AttentionOptions, attention_weights, visibility_bias
from gspo_trainer.model.delta_net import by_kind
from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.linear import wide_product, widened_product
from gspo_trainer.model.policy import ONE_TOKEN, Policy
from gspo_trainer.model.tree import Span

MOST_GATHERED_TOKENS = 1 << 17  # at once, by the fallback
TAKES_BLOCK_TABLE = "block_table" in signature(varlen_attn).parameters
_Places = tuple[Tensor, Tensor]  # of tokens: their blocks and offsets, as an index into a layer's keys or values


class Pages(NamedTuple):
    """One layer's cache, as [blocks, tokens per block, heads, width]."""

    keys: Tensor
    values: Tensor


class _Bags(NamedTuple):
    """What `embedding_bag` reads: only the blocks that a query sees, so one long row costs the others nothing."""

    seen: Tensor  # their places in [rows, heads, blocks], flattened
    queries: Tensor  # the place of each one's query in [rows, heads]
    keys: tuple[Tensor, Tensor]  # their lines, and where each bag starts. A block has a bag, which may be empty
    values: tuple[Tensor, Tensor]  # the same, with a bag for each query


class PagedCache:
    """Every layer's keys and values, in numbered blocks. It starts with none."""

    def __init__(self, policy: Policy, block_size: int) -> None:
        self.block_size = block_size
        self.capacity = 0
        self.pages: dict[nn.Module, Pages] = {}
        self.block_bytes = 0
        self._policy = policy
        self.states = StateSlots(policy)
        inputs = policy.layout(ONE_TOKEN).inputs  # which shows what the layers store
        policy.hidden_states(**inputs | {"attend": partial(by_kind, self._add_layer, inputs["attend"])})

    def _add_layer(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.pages[layer] = _empty_pages(0, self.block_size, key[0, :, 0], value[0, :, 0])
        self.block_bytes += sum(stored.shape[1:].numel() * stored.element_size() for stored in self.pages[layer])
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

    def grow(self, capacity: int) -> None:
        """Move to larger tensors a layer at a time, so that the cache never exists twice."""
        for layer, old in self.pages.items():
            self.pages[layer] = _empty_pages(capacity, self.block_size, old.keys, old.values)
            for stored, held in zip(self.pages[layer], old, strict=True):
                stored[: self.capacity] = held
        self.capacity = capacity

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Store each row's tokens that are not cached, in one packed pass, and return its logits for the next."""
        ids: list[int] = []
        contexts: list[int] = []
        spans = []
        fresh_count = sum(row.seq.length - row.cached for row in rows)  # cached keys follow all the new ones
        for row in rows:
            tokens = row.seq.tokens
            start = fresh_count + len(contexts)
            spans.append(
                Span(len(ids), len(tokens) - row.cached, (range(start, start + row.cached),) * bool(row.cached))
            )
            ids += tokens[row.cached :]
            contexts += tokens[: row.cached]
        new = self._places(rows, [range(row.cached, row.seq.length) for row in rows])
        context = self._places(rows, [range(row.cached) for row in rows])
        inputs = self._policy.packed_inputs(ids + contexts, spans)
        attention = inputs["attend"]

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            with_context = []
            for stored, states in zip(self.pages[layer], (key, value), strict=True):
                by_token = states[0].transpose(0, 1)
                stored[new] = by_token.to(stored.dtype)  # first, since a row may open with another's new blocks
                with_context.append(torch.cat([by_token, stored[context].to(states.dtype)]).transpose(0, 1)[None])
            keys, values = with_context
            return attention(layer, query, keys, values, options)

        recur = self.states.filling(rows, spans)
        hidden = self._policy.hidden_states(**inputs | {"attend": partial(by_kind, attend, recur) if recur else attend})
        ends = torch.tensor([span.start + span.length - 1 for span in spans], device=self._policy.device)
        return self._policy.logits(hidden[ends])

    def _places(self, rows: Sequence[Row], spans: Sequence[range]) -> _Places:
        blocks = []
        offsets = []
        for row, span in zip(rows, spans, strict=True):
            positions = torch.arange(span.start, span.stop)
            blocks.append(torch.tensor(row.table)[positions // self.block_size])
            offsets.append(positions % self.block_size)
        block, offset = torch.stack([torch.cat(blocks), torch.cat(offsets)]).to(self._policy.device)
        return block, offset

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each first block over the second."""
        if not copies:
            return
        source, target = torch.tensor(copies, device=self._policy.device).T
        for pages in self.pages.values():
            for stored in pages:
                stored[target] = stored[source]

    def decode(self, feeds: Tensor, table: Tensor) -> Tensor:
        """Feed one token to each row, and return the logits for the next. `table` [rows, blocks] names their blocks."""
        token, position, slot, shift = feeds
        block = table.gather(1, position[:, None] // self.block_size)[:, 0].long()
        new = block, position % self.block_size
        attention = PagedAttention(table, position, self.block_size, self._policy.kernels)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            pages = self.pages[layer]
            for stored, states in zip(pages, (key, value), strict=True):
                stored[new] = states[:, :, 0].to(stored.dtype)
            return attention(query[:, :, 0], pages, options)[:, None]

        both = partial(by_kind, attend, partial(self.states.step, slot)) if self.states.slot_bytes else attend
        position_ids = (position - shift if self._policy.vision else position)[:, None]
        hidden = self._policy.hidden_states(input_ids=token[:, None], position_ids=position_ids, attend=both)
        return self._policy.logits(hidden)


class PagedAttention:
    """One new token of each row over the row's blocks: a way for GPUs, a way for CPUs, and a fallback.

    Each takes queries, and gives outputs, as [rows, heads, width].
    """

    def __init__(self, table: Tensor, position: Tensor, block_size: int, kernels: Kernels) -> None:
        self._table = table
        self._position = position
        self._key_count = table.shape[1] * block_size
        self._kernels = kernels
        self._biases: dict[int | None, Tensor] = {}
        self._bags: dict[tuple[int | None, ...], _Bags] = {}

    def __call__(self, query: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
        if query.is_cpu:
            return self.by_bags(query, pages, options)
        arguments = query, pages, options
        return self._kernels.run(
            Kernel.PAGED_ATTENTION, partial(self.by_flash, *arguments), partial(self.by_gathering, *arguments)
        )

    def by_flash(self, query: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
        """One call of torch's flash kernel, which reads the blocks where they lie."""
        if not TAKES_BLOCK_TABLE:
            raise NotImplementedError("it needs torch 2.13 or newer")
        if options.softcap:
            raise NotImplementedError("the kernel has no soft cap")
        query_bounds, key_bounds, lengths = self._extents
        # With no window at all, the kernel reads a key head once for all the query heads that share it.
        window = (options.window - 1, 0) if options.window and options.window < self._key_count else (-1, -1)
        out = varlen_attn(
            query,
            *pages,
            query_bounds,
            key_bounds,
            1,
            self._key_count,
            scale=options.scale,
            window_size=window,
            enable_gqa=True,
            seqused_k=lengths,
            block_table=self._table,
        )
        assert isinstance(out, Tensor)
        return out

    def by_bags(self, query: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
        """Both products as weighted sums of a tensor's lines, which `embedding_bag` reads where they lie.

        A line of keys is one coordinate of all the tokens of a block, and a line of values is one token.
        """
        rows, heads, width = query.shape
        bags = self._bags_for(pages, heads, options.window)
        queries = (query.float() * options.scale).reshape(-1, width).index_select(0, bags.queries)
        scores = _weighted_sums(pages.keys.permute(0, 2, 3, 1), bags.keys, queries)
        weights = attention_weights(scores.view(rows, heads, 1, -1), self._bias(options.window), options.softcap)
        weights = weights.view_as(scores).index_select(0, bags.seen)
        out = _weighted_sums(pages.values.transpose(1, 2), bags.values, weights)
        return out.view(rows, heads, -1).to(query.dtype)

    def by_gathering(self, query: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
        """The fallback, which copies each row's blocks into one run."""
        at_once = max(1, MOST_GATHERED_TOKENS // self._key_count)
        parts = query.split(at_once), self._table.split(at_once), self._bias(options.window).split(at_once)
        return torch.cat([self._gathered(*part, pages, options) for part in zip(*parts, strict=True)])

    def _gathered(self, query: Tensor, table: Tensor, bias: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
        keys, values = (stored[table].flatten(1, 2).transpose(1, 2).to(query.dtype) for stored in pages)
        factors = query.unflatten(1, (keys.shape[1], -1)), keys.mT
        # In fp32, as fused kernels keep them: a score in the thousands would lose its decimals.
        scores = self._kernels.run(
            Kernel.WIDE_SCORES, partial(wide_product, *factors), partial(widened_product, *factors)
        )
        weights = attention_weights(scores * options.scale, bias, options.softcap)
        return (weights.to(query.dtype) @ values).flatten(1, 2)

    @cached_property
    def _extents(self) -> tuple[Tensor, Tensor, Tensor]:
        lengths = (self._position + 1).int()
        query_bounds = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        return query_bounds, F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), lengths

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            keys = torch.arange(self._key_count, device=self._table.device)
            self._biases[window] = visibility_bias(self._position[:, None], keys[None], window, torch.float32)
        return self._biases[window]

    def _bags_for(self, pages: Pages, heads: int, window: int | None) -> _Bags:
        _, block_size, key_heads, width = pages.keys.shape
        layer_kind = heads, key_heads, width, window
        if layer_kind not in self._bags:
            count_to = partial(torch.arange, dtype=torch.int32)
            is_seen = self._bias(window).view(len(self._table), 1, -1, block_size).eq(0).any(-1).expand(-1, heads, -1)
            seen = is_seen.flatten().nonzero().squeeze(1)
            key_head = count_to(heads) // (heads // key_heads)
            stored = (self._table[:, None] * key_heads + key_head[:, None]).flatten()[seen, None]
            seen_before = (is_seen.flatten().cumsum(0) - is_seen.flatten().int()).int()
            blocks = self._table.shape[1]
            self._bags[layer_kind] = _Bags(
                seen,
                seen // blocks,
                ((stored * width + count_to(width)).flatten(), seen_before * width),
                ((stored * block_size + count_to(block_size)).flatten(), seen_before[::blocks] * block_size),
            )
        return self._bags[layer_kind]


def _weighted_sums(stored: Tensor, bags: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
    lines, starts = bags
    by_line = stored.view(-1, stored.shape[-1])
    return F.embedding_bag(lines, by_line, starts, mode="sum", per_sample_weights=weights.flatten())


def _empty_pages(blocks: int, block_size: int, key: Tensor, value: Tensor) -> Pages:
    """Blocks for states like these [..., heads, width], in the memory order that the device's reader wants.

    They hold zeros, because what is masked must still be finite.
    """
    heads, key_width = key.shape[-2:]
    value_width = value.shape[-1]
    if not key.is_cpu:
        return Pages(*(key.new_zeros(blocks, block_size, heads, width) for width in (key_width, value_width)))
    # In fp32, or `embedding_bag` would round the scores.
    keys = torch.zeros(blocks, heads, key_width, block_size).permute(0, 3, 1, 2)
    values = torch.zeros(blocks, heads, block_size, value_width).transpose(1, 2)
    return Pages(keys, values)
