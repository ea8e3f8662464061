"""The decode step as a GPU runs it, with rounded shapes and in bursts, against the plain engine. On any device."""

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import DEVICE, ROOMY, TEMPERATURE, Rig, requests, tokens
from test_native_engine import MANY, assert_logprobs_match, ids
from torch.fx.experimental.proxy_tensor import make_fx

from gspo_trainer.policy import cpu
from gspo_trainer.policy.cuda import Kernels
from gspo_trainer.rollout import decoder
from gspo_trainer.rollout.cache import SHORTEST_SHARED_OPENING
from gspo_trainer.rollout.native import NativeEngine
from gspo_trainer.rollout.shared import Budget
from gspo_trainer.types import Request, Sampling

BURSTS = ROOMY._replace(burst=4)


@pytest.mark.parametrize("model_type", [name for name, family in zoo.FAMILIES.items() if family.fast])
def test_bursts_sample_what_the_plain_engine_does(zoo_folder, model_type):
    fast, plain = Rig(zoo_folder(model_type)), Rig(zoo_folder(model_type), fast_paths=False)
    groups = fast.sample(MANY, 16, budget=BURSTS._replace(rows=9))
    assert ids(groups) == ids(plain.sample(MANY, 16))
    assert_logprobs_match(fast.twin(), groups)


@pytest.fixture(scope="module")
def fast_and_plain(zoo_folder):
    return Rig(zoo_folder("gemma2")), Rig(zoo_folder("gemma2"), fast_paths=False)


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=6),
    st.sampled_from([1, SHORTEST_SHARED_OPENING, 30]),
    st.integers(1, 7),
    st.builds(Budget, st.integers(1, 40), st.just(1 << 30), st.integers(1, 100), st.integers(1, 20)),
    st.integers(1, 20),
)
def test_any_schedule_and_any_shared_opening_samples_the_same(fast_and_plain, tails, opening, size, budget, limit):
    asked = [Request(tokens(opening, "all") + each.prompt_ids, each.seeds) for each in requests(tails, size)]
    fast, plain = fast_and_plain
    assert ids(fast.sample(asked, limit, budget=budget)) == ids(plain.sample(asked, limit))


def test_a_common_opening_is_computed_once(zoo_folder):
    rig, passes = Rig(zoo_folder("llama")), []
    embedding = rig.snapshot.policies[1].model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    asked = [Request([*tokens(40), first, 9, 9], [0, 1]) for first in (5, 6, 7)]
    assert_logprobs_match(rig.twin(), rig.sample(asked, 1, budget=ROOMY._replace(prefill_tokens=50)))
    assert passes == [1, 40 + 3 * 3]  # one token sizes the cache


@given(st.integers(1, 10**6), st.sampled_from([16, 32, 128]))
@settings(derandomize=True, database=None)
def test_a_rounded_size_fits_and_wastes_little(size, least):
    assert size <= decoder.rounded(size, least) <= max(least, 1.5 * size)


def replaying_engine(rig, monkeypatch):
    """Without a GPU, a trace stands in for the graph: it too repeats operations on fixed tensors, and no Python.

    Tracing fails where a step reads a tensor's value on the host.
    """
    if DEVICE.type == "cpu":
        monkeypatch.setattr(cpu, "_has_onednn", lambda: False)  # prepacked weights are made anew for each rollout
        monkeypatch.setattr(decoder, "GraphRecorder", lambda: lambda step: make_fx(lambda: step())())
        half = rig.precision != "fp32"
        rig.snapshot.use(rig.policy.shortcuts, Kernels(wide_scores=half, split_head=half, cuda_graphs=True))
    assert rig.policy.kernels.cuda_graphs
    return NativeEngine(rig.snapshot, BURSTS._replace(rows=9))


@pytest.mark.parametrize(("precision", "lora_rank"), [("fp32", 0), ("fp16", 0), ("bf16", 4)])
def test_a_recorded_step_survives_an_update_and_samples_from_the_new_weights(
    zoo_folder, monkeypatch, precision, lora_rank
):
    rig = Rig(zoo_folder("qwen2"), precision, lora_rank)
    engine, sampling = replaying_engine(rig, monkeypatch), Sampling(12, TEMPERATURE, rig.source.stop_ids)
    before = engine.generate(MANY, sampling)
    replays = {shape: replay for shape, replay in engine.kept[0].replays.items() if replay}
    with torch.no_grad():
        for weight in rig.policy.trained_weights().values():
            weight.mul_(1.5)

    after = engine.generate(MANY, sampling)

    assert replays and replays.items() <= engine.kept[0].replays.items()
    rig.snapshot.use(rig.policy.shortcuts, Kernels(**vars(rig.policy.kernels) | {"cuda_graphs": False}))
    assert before != after == NativeEngine(rig.snapshot, engine.budget).generate(MANY, sampling)


def test_graphs_are_dropped_when_the_temperature_changes_or_the_weights_move(zoo_folder, monkeypatch):
    rig = Rig(zoo_folder("llama"))
    engine, used = replaying_engine(rig, monkeypatch), []
    for temperature, elsewhere in [(1.0, False), (1.0, False), (0.5, False), (0.5, True)]:
        if elsewhere:
            NativeEngine(rig.snapshot, ROOMY).generate([], Sampling(1, 1.0, frozenset()))  # frees the snapshot
            rig.policy.head.weight.data, _old = rig.policy.head.weight.data * 2, rig.policy.head.weight.data
        engine.generate(MANY[:2], Sampling(4, temperature, frozenset()))
        used.append(engine.kept[0])
    assert [used.index(each) for each in used] == [0, 0, 2, 3]


def test_without_graphs_nothing_is_held_between_rollouts(zoo_folder):
    rig = Rig(zoo_folder("llama"), "fp16", gpu_kernels=False)
    engine = NativeEngine(rig.snapshot, BURSTS)
    engine.generate(MANY, Sampling(4, 1.0, frozenset()))
    assert (engine.kept, rig.snapshot.copied_bytes()) == ([], 0)
