"""The decode step as a GPU runs it, with rounded shapes and in bursts, against the plain engine. On any device."""

import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import MANY, assert_logprobs_match, ids
from rig import ROOMY, Rig, requests, tokens

from gspo_trainer.engines.base import Budget
from gspo_trainer.engines.native import decoder
from gspo_trainer.types import ModelInput, Request

BURSTS = ROOMY._replace(burst=4, block_size=8)


@pytest.mark.parametrize("model_type", [name for name, family in zoo.FAMILIES.items() if family.fast])
def test_bursts_sample_what_the_plain_engine_does(zoo_folder, model_type):
    fast, plain = Rig(zoo_folder(model_type)), Rig(zoo_folder(model_type), fast_paths=False)
    groups = fast.sample(MANY, 16, budget=BURSTS._replace(rows=9))
    assert ids(groups) == ids(plain.sample(MANY, 16))
    assert_logprobs_match(fast.twin(), groups)


@pytest.fixture(scope="module")
def fast_and_plain(zoo_folder):
    return Rig(zoo_folder("gemma2")), Rig(zoo_folder("gemma2"), fast_paths=False)


budgets = st.builds(
    Budget,
    rows=st.integers(1, 40),
    cache_bytes=st.sampled_from([1, 15_000, 40_000, 1 << 30]),
    prefill_tokens=st.integers(1, 100),
    burst=st.integers(1, 20),
    block_size=st.sampled_from([1, 3, 8, 32]),
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=6),
    st.sampled_from([1, 16, 30]),
    st.integers(1, 7),
    budgets,
    st.integers(1, 20),
    st.randoms(),
)
def test_no_budget_block_size_or_order_changes_a_sample(fast_and_plain, tails, opening, size, budget, limit, random):
    asked = [
        Request(ModelInput(tokens(opening, "all") + each.prompt.ids), each.seeds) for each in requests(tails, size)
    ]
    order = random.sample(range(len(asked)), len(asked))
    fast, plain = fast_and_plain
    expected = plain.sample(asked, limit)
    shuffled = fast.sample([asked[index] for index in order], limit, budget=budget)
    assert ids(shuffled) == ids([expected[index] for index in order])


def test_a_common_opening_is_computed_once(zoo_folder):
    rig, passes = Rig(zoo_folder("llama")), []
    embedding = rig.snapshot.old_policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    asked = [Request(ModelInput([*tokens(40), first, 9, 9]), [0, 1]) for first in (5, 6, 7)]
    assert_logprobs_match(rig.twin(), rig.sample(asked, 1, budget=ROOMY._replace(prefill_tokens=50, block_size=8)))
    assert passes == [1, 40 + 3 * 3]  # one token sizes the cache


@given(st.integers(1, 10**6), st.sampled_from([16, 32, 128]))
@settings(derandomize=True, database=None)
def test_a_rounded_size_fits_and_wastes_little(size, least):
    assert size <= decoder.rounded(size, least) <= max(least, 1.5 * size)
