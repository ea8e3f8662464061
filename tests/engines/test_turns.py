"""Work as it comes: submit, extend, poll and release, on the paged and the plain path."""

import random

import pytest
from rig import ROOMY, TEMPERATURE, Rig, generate, requests, tokens
from turns import SAMPLING, assert_turns_match, converse

from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.types import ModelInput, Request, SamplingParams

ASKED = requests((9, 2, 14), group_size=2)
SMALL_BLOCKS = ROOMY._replace(block_size=4)


@pytest.fixture(scope="module")
def rigs(zoo_folder):
    return {"paged": Rig(zoo_folder("gemma2")), "plain": Rig(zoo_folder("gemma2"), fast_paths=False)}


@pytest.fixture(params=["paged", "plain"])
def engine(request, rigs):
    return NativeEngine(rigs[request.param].snapshot, SMALL_BLOCKS)


@pytest.fixture(scope="module")
def plain_conversations(rigs):
    return converse(rigs["plain"].engine, ASKED)


def ids(conversations):
    return [response.ids for _, response in conversations]


def finish(engine):
    finished = {}
    while (turns := engine.poll()) is not None:
        finished |= turns
    return finished


def test_the_plain_path_attends_to_supplied_tokens(rigs, plain_conversations):
    assert_turns_match(rigs["plain"].twin(), plain_conversations)


@pytest.mark.parametrize(
    "limits",
    [{}, {"burst": 5}, {"cache_bytes": 25_000, "burst": 3}, {"cache_bytes": 1, "rows": 2}],
    ids=["roomy", "bursts", "evicting", "no room"],
)
def test_neither_the_budget_nor_the_timing_of_replies_changes_a_conversation(rigs, plain_conversations, limits):
    engine, timing = NativeEngine(rigs["paged"].snapshot, SMALL_BLOCKS._replace(**limits)), random.Random(0)
    conversations = converse(engine, ASKED, delays=lambda: timing.randrange(6))
    assert ids(conversations) == ids(plain_conversations)
    assert_turns_match(rigs["paged"].twin(), conversations)


@pytest.mark.gpu
@pytest.mark.parametrize("limits", [{}, {"burst": 5}, {"cache_bytes": 25_000, "burst": 3}, {"cache_bytes": 1}], ids=str)
def test_a_burst_past_the_end_of_a_turn_leaves_no_trace_in_a_delta_net(zoo_folder, limits):
    rig, timing = Rig(zoo_folder("qwen3_5_text")), random.Random(0)
    engine = NativeEngine(rig.snapshot, SMALL_BLOCKS._replace(**limits))
    assert_turns_match(rig.twin(), converse(engine, ASKED, delays=lambda: timing.randrange(6)))


def test_a_later_turn_computes_only_its_new_tokens(rigs):
    rig, fed = rigs["paged"], []
    embedding = rig.snapshot.old_policy.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel())):
        conversations = converse(NativeEngine(rig.snapshot, SMALL_BLOCKS), ASKED, delays=lambda: 2)
    prompt_tokens = sum(len(request.prompt.ids) for request in ASKED)
    assert sum(fed) == 1 + prompt_tokens + sum(len(each) - 1 for each in ids(conversations))  # one sizes the cache


def test_work_that_joins_or_is_dropped_midway_changes_no_other_sample(engine):
    settings = [
        SamplingParams(12, TEMPERATURE, frozenset()),
        SamplingParams(5, 0, frozenset()),
        SamplingParams(8, 1.5, frozenset()),
    ]
    alone = [generate(engine, [request], each)[0][1].ids for request, each in zip(ASKED, settings, strict=True)]
    engine.load(0)
    kept = []
    for request, each in zip(ASKED, settings, strict=True):
        dropped, other = engine.submit(request, each)
        kept.append(other)
        assert engine.poll() == engine.poll() == {}
        engine.release(dropped)
    finished = finish(engine)
    assert finished.keys() == set(kept)
    assert [finished[number].ids for number in kept] == alone


def test_a_sequence_is_extended_only_between_turns_and_within_its_limit(engine):
    engine.load(7)
    (number,) = engine.submit(Request(ModelInput(tokens(5)), [0]), SAMPLING)
    with pytest.raises(ValueError, match="middle of a turn"):
        engine.extend(number, [5])
    first = finish(engine)[number]
    room = SAMPLING.max_new_tokens - len(first.ids)
    with pytest.raises(ValueError, match="one must be left"):
        engine.extend(number, [5] * room)
    engine.extend(number, [5] * (room - 1))
    whole = finish(engine)[number]
    assert whole.sampled == [*first.sampled, *[False] * (room - 1), True]
    assert (whole.ids[: len(first.ids)], whole.weights_step) == (first.ids, 7)
