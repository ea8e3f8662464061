"""The decode step as a GPU runs it, with rounded shapes and in bursts, against the plain engine. On any device."""

import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import MANY, assert_logprobs_match, ids
from rig import ROOMY, Rig, generate, requests, tokens

from gspo_trainer.engines.base import Budget, SequenceState
from gspo_trainer.engines.native import decoder
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.native.scheduler import Scheduler
from gspo_trainer.types import ModelInput, Request, SamplingParams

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


@pytest.fixture
def launches(monkeypatch):
    """Each burst's shape and steps, and whether its rows had tokens that the host was yet to accept."""
    seen, launch = [], decoder.Decoder.launch

    def noted(self, plan):
        seen.append((plan.shape, plan.steps, plan.feeds[1, 0] >= plan.rows[0].seq.length))
        return launch(self, plan)

    monkeypatch.setattr(decoder.Decoder, "launch", noted)
    return seen


@pytest.mark.gpu
def test_launching_ahead_changes_no_sample_and_adds_no_burst(zoo_folder, launches, monkeypatch):
    rig, budget = Rig(zoo_folder("llama")), ROOMY._replace(burst=3)
    launches.clear()
    ahead = rig.sample(MANY, 20, budget=budget)
    bursts = list(launches)
    launches.clear()
    monkeypatch.setattr(Scheduler, "decode_after", lambda *_: None)
    in_turn = rig.sample(MANY, 20, budget=budget)
    assert ids(ahead) == ids(in_turn) and len(set(map(len, ids(ahead)))) > 4
    assert_logprobs_match(rig.twin(), ahead)
    assert [burst[:2] for burst in bursts] == [burst[:2] for burst in launches]
    assert any(burst[2] for burst in bursts) and not any(burst[2] for burst in launches)


@pytest.mark.parametrize(("ends_turn", "ahead"), [(None, [False, True, True, True]), (lambda _: False, [False] * 4)])
def test_every_burst_but_the_first_goes_ahead_unless_there_are_stop_strings(fast_and_plain, launches, ends_turn, ahead):
    engine = NativeEngine(fast_and_plain[0].snapshot, BURSTS)
    generate(engine, requests(), SamplingParams(15, 1.0, frozenset(), ends_turn=ends_turn))
    assert [burst[2] for burst in launches] == ahead


def test_rows_may_leave_and_come_while_a_burst_is_under_way(fast_and_plain, launches):
    (fast, plain), asked = fast_and_plain, requests((9, 14), group_size=2)
    sampling = SamplingParams(20, 1.0, frozenset())
    engine = NativeEngine(fast.snapshot, BURSTS)
    engine.load(0)
    leaving, staying = engine.submit(asked[0], sampling)
    assert [engine.poll(), engine.poll(), launches[-1][2]] == [{}, {}, True]
    engine.release(leaving)
    late, ended = engine.submit(asked[1], sampling), {}
    launches.clear()
    while (finished := engine.poll()) is not None:
        ended |= finished
    engine.unload()
    expected = [response.ids for group in generate(plain.engine, asked, sampling) for response in group]
    assert [ended[number].ids for number in (staying, *late)] == expected[1:]
    assert leaving not in ended and not any(burst[2] for burst in launches)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 30), st.integers(1, 16), st.booleans())
@settings(derandomize=True, database=None)
def test_tokens_accepted_by_slices_end_where_one_at_a_time_would(drawn, limit, burst, has_stop_string):
    ends_turn = (lambda turn: sum(turn[-2:]) == 15) if has_stop_string else None
    seq = SequenceState(0, ModelInput([1]), 0, SamplingParams(limit, 1.0, frozenset({0}), ends_turn=ends_turn))
    numbers = seq.uniforms(31)
    for start in range(0, len(drawn), burst):
        if not seq.turn_over:
            seq.accept(drawn[start : start + burst], [-token for token in drawn[start : start + burst]])
    taken, ending = [], None
    while not ending and len(taken) < len(drawn):
        taken.append(drawn[len(taken)])
        stops = taken[-1] == 0 or (ends_turn and ends_turn(taken))
        ending = "stop" if stops else "length" if len(taken) == limit else None
    assert (seq.ids, seq.logprobs, seq.ending) == (taken, [-token for token in taken], ending)
    assert (seq.sampled, seq.turn_start, seq.uniforms(1)) == ([True] * len(taken), 0, [numbers[len(taken)]])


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
