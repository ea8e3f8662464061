"""A CPU's attention over the cache's blocks, against the fallback that gathers them."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.engines.native.cache import PagedAttention, _empty_pages
from gspo_trainer.model.attention import AttentionOptions
from gspo_trainer.model.kernels import Kernels


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.sampled_from([1, 3, 8]),
    st.none() | st.integers(1, 20),
    st.sampled_from([None, 2.0]),
)
def test_it_equals_the_fallback_and_reads_no_block_that_a_row_does_not_see(positions, block_size, window, softcap):
    torch.manual_seed(0)
    position, blocks = torch.tensor(positions), max(positions) // block_size + 1
    table = torch.randperm(len(positions) * blocks, dtype=torch.int32).view(-1, blocks)
    pages = _empty_pages(table.numel(), block_size, torch.zeros(2, 6), torch.zeros(2, 5))
    for stored in pages:
        stored.normal_()
    query, options = torch.randn(len(positions), 4, 6), AttentionOptions(0.5, window, softcap)
    attention = PagedAttention(table, position, block_size, Kernels())
    expected = attention.by_gathering(query, pages, options)

    first = torch.arange(blocks) * block_size
    unseen = (first > position[:, None]) | (first + block_size - 1 <= position[:, None] - (window or math.inf))
    for stored in pages:
        stored[table[unseen]] = math.nan
    torch.testing.assert_close(attention.by_bags(query, pages, options), expected)
