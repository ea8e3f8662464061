"""The tensors of the paged key/value cache, and the two passes that fill them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gspo_trainer.engines.native.reading import PagedAttention, Pages, empty_pages
from gspo_trainer.engines.native.scheduler import Row
from gspo_trainer.model.attention import AttentionOptions, Segment
from gspo_trainer.model.policy import Policy
from gspo_trainer.types import Subgroup


class _Places(NamedTuple):
    """Where tokens lie. It is an index into a layer's keys or values."""

    block: Tensor
    offset: Tensor


class PagedCache:
    """Every layer's keys and values, in numbered blocks. It starts with none."""

    def __init__(self, policy: Policy, block_size: int) -> None:
        self.block_size = block_size
        self.capacity = 0
        self.pages: dict[nn.Module, Pages] = {}
        self.block_bytes = 0
        self._policy = policy
        # One token shows what the layers store.
        policy.hidden_states(**policy.layout([Subgroup([0], [])]).inputs | {"attend": self._add_layer})

    def _add_layer(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        self.pages[layer] = empty_pages(0, self.block_size, key[0, :, 0], value[0, :, 0])
        self.block_bytes += sum(stored.shape[1:].numel() * stored.element_size() for stored in self.pages[layer])
        return value.new_zeros(1, 1, query.shape[1], value.shape[-1])

    def grow(self, capacity: int) -> None:
        """Move to larger tensors a layer at a time, so that the cache never exists twice."""
        for layer, old in self.pages.items():
            self.pages[layer] = empty_pages(capacity, self.block_size, old.keys, old.values)
            for stored, held in zip(self.pages[layer], old, strict=True):
                stored[: self.capacity] = held
        self.capacity = capacity

    def prefill(self, rows: Sequence[Row]) -> Tensor:
        """Store each row's tokens that are not cached, in one packed pass, and return its logits for the next."""
        ids: list[int] = []
        positions: list[int] = []
        segments = []
        context_start = sum(row.draft.length - row.cached for row in rows)  # cached keys follow all the new ones
        for row in rows:
            fresh = row.draft.tokens[row.cached :]
            segments.append(Segment(len(ids), len(fresh), (range(context_start, context_start + row.cached),)))
            ids += fresh
            positions += range(row.cached, row.draft.length)
            context_start += row.cached
        new = self._places(rows, [range(row.cached, row.draft.length) for row in rows])
        context = self._places(rows, [range(row.cached) for row in rows])
        attention = self._policy.attention(segments)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            with_context = []
            for stored, states in zip(self.pages[layer], (key, value), strict=True):
                by_token = states[0].transpose(0, 1)
                stored[new] = by_token.to(stored.dtype)  # first, since a row may open with another's new blocks
                with_context.append(torch.cat([by_token, stored[context].to(states.dtype)]).transpose(0, 1)[None])
            keys, values = with_context
            return attention(layer, query, keys, values, options)

        device = self._policy.device
        input_ids, position_ids = torch.tensor([[ids], [positions]], device=device)
        hidden = self._policy.hidden_states(input_ids=input_ids, position_ids=position_ids, attend=attend)
        ends = torch.tensor([segment.start + segment.length - 1 for segment in segments], device=device)
        return self._policy.logits(hidden[ends])

    def _places(self, rows: Sequence[Row], spans: Sequence[range]) -> _Places:
        blocks = []
        offsets = []
        for row, span in zip(rows, spans, strict=True):
            positions = torch.arange(span.start, span.stop)
            blocks.append(torch.tensor(row.table)[positions // self.block_size])
            offsets.append(positions % self.block_size)
        return _Places(*torch.stack([torch.cat(blocks), torch.cat(offsets)]).to(self._policy.device))

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each first block over the second."""
        if not copies:
            return
        source, target = torch.tensor(copies, device=self._policy.device).T
        for pages in self.pages.values():
            for stored in pages:
                stored[target] = stored[source]

    def decode(self, token: Tensor, position: Tensor, table: Tensor) -> Tensor:
        """Feed one token to each row, and return the logits for the next. `table` [rows, blocks] names their blocks."""
        block = table.gather(1, position[:, None] // self.block_size)[:, 0].long()
        new = _Places(block, position % self.block_size)
        attention = PagedAttention(table, position, self.block_size, self._policy.kernels)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            pages = self.pages[layer]
            for stored, states in zip(pages, (key, value), strict=True):
                stored[new] = states[:, :, 0].to(stored.dtype)
            return attention(query[:, :, 0], pages, options)[:, None]

        hidden = self._policy.hidden_states(input_ids=token[:, None], position_ids=position[:, None], attend=attend)
        return self._policy.logits(hidden)
