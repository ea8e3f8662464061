"""CUDA graphs last from one rollout to the next, while the updates leave room for their cache."""

import gc

import pytest
import torch
from faults import copied_bytes
from parity import MANY
from rig import ROOMY, TEMPERATURE, Rig, generate, requests

from gspo_trainer.engines.native import decoder
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.types import SamplingParams

BURSTS = ROOMY._replace(rows=9, burst=4)
BRIEFLY = SamplingParams(5, 1.0, frozenset())


@pytest.fixture
def recordings(monkeypatch):
    steps, record = [], decoder.record_graph
    monkeypatch.setattr(decoder, "record_graph", lambda step, pool: steps.append(1) or record(step, pool))
    return steps


@pytest.mark.parametrize(("precision", "lora_rank"), [("fp32", 0), ("fp16", 0), ("bf16", 4)])
def test_a_recorded_step_survives_an_update_and_samples_from_the_new_weights(
    zoo_folder, recordings, precision, lora_rank
):
    rig = Rig(zoo_folder("qwen2"), precision, lora_rank)
    engine, sampling = NativeEngine(rig.snapshot, BURSTS), SamplingParams(12, TEMPERATURE, frozenset())
    before = generate(engine, MANY[:4], sampling)
    with torch.no_grad():
        for weight in rig.policy.trained_weights().values():
            weight.mul_(1.5)
    recordings.clear()

    after = generate(engine, MANY[:4], sampling)

    assert not recordings and Kernel.CUDA_GRAPHS in rig.kernels
    rig.kernels.enabled.remove(Kernel.CUDA_GRAPHS)
    assert before != after == generate(engine, MANY[:4], sampling)


def test_evaluations_refills_and_longer_prompts_cost_no_graph_a_second_time(zoo_folder, recordings):
    engine = NativeEngine(Rig(zoo_folder("llama")).snapshot, BURSTS)
    rollouts = [
        (requests((300, 3, 3)), BRIEFLY),
        (MANY[:3], BRIEFLY),
        (requests(group_size=1), SamplingParams(5, 0, frozenset())),
        ([], BRIEFLY),
        (MANY[:1], BRIEFLY),
    ]
    recordings.clear()
    first = [generate(engine, *each) for each in rollouts]
    assert len(recordings) == 3
    assert [generate(engine, *each) for each in reversed(rollouts)] == first[::-1]
    assert len(recordings) == 3


def test_a_cache_of_a_quarter_of_the_gpu_is_kept_unless_the_updates_need_its_room(zoo_folder, gpu, monkeypatch):
    rig = Rig(zoo_folder("llama"), "fp16")
    rig.engine.budget = BURSTS
    gc.collect()
    held = gpu.memory.allocated
    generate(rig.engine, MANY, BRIEFLY)
    kept = gpu.memory.allocated - held
    rig.engine.release_kept_memory()
    monkeypatch.setattr(gpu.memory, "total", held + 4 * kept)
    for update_bytes, stays in [(2 * kept, True), (4 * kept, False)]:
        generate(NativeEngine(rig.snapshot, BURSTS, update_bytes), MANY[:3], BRIEFLY)
        assert (copied_bytes(rig) > 0) == stays


def test_graphs_are_recorded_again_when_a_weight_has_moved(zoo_folder, recordings):
    rig = Rig(zoo_folder("llama"))
    engine = NativeEngine(rig.snapshot, BURSTS)
    before = generate(engine, MANY[:2], BRIEFLY)
    recordings.clear()
    old_policy = rig.snapshot.old_policy
    old_policy.head.weight.data = old_policy.head.weight.data.clone()
    assert generate(engine, MANY[:2], BRIEFLY) == before and recordings


def test_without_graphs_nothing_is_held_between_rollouts(zoo_folder):
    rig = Rig(zoo_folder("llama"), "fp16", gpu_kernels=False)
    generate(rig.engine, MANY[:2], BRIEFLY)
    assert (rig.engine.decoder, copied_bytes(rig)) == (None, 0)
