"""The cache gets what is left of the GPU, and the room of AdamW's moments where that gains."""

import gc

import pytest
import torch
from faults import copied_bytes, with_free_memory
from parity import MANY
from projects import assert_identical
from rig import DEVICE, RANKS, Rig
from transformers import AutoConfig, AutoModelForCausalLM

from gspo_trainer.config.schema import Config, LoraConfig
from gspo_trainer.engines.base import Parking, generate
from gspo_trainer.engines.native.engine import NativeEngine, PagedEngine
from gspo_trainer.engines.snapshot import LoadedModel, Snapshot
from gspo_trainer.errors import StepFailed
from gspo_trainer.jobs.build import build_learner, sizes_for
from gspo_trainer.learn import memory
from gspo_trainer.model import rounding
from gspo_trainer.model.loading import place
from gspo_trainer.model.lora import add_adapter
from gspo_trainer.model.policy import FastPaths, Policy
from gspo_trainer.probes.kernels import kernels_to_try
from gspo_trainer.storage.checkpoints import Checkpoints
from gspo_trainer.types import ModelInput, Request, SamplingParams, TopKTopP

GB = 2**30
ADAMW = {"name": "adamw", "lr": 1e-3}
ADVANTAGES = [[1.0, -0.4, 0.2]] * len(MANY)
LONG = {"rollout.max_new_tokens": 4096}


@pytest.fixture
def shapes_only(gpu, monkeypatch):
    """A function that builds Qwen3-8B with no values. A `shrunk` one is quicker, and its GPU is as much smaller."""
    gc.collect()
    monkeypatch.setattr(gpu, "has_values", False)
    monkeypatch.setattr(gpu.memory, "total", gpu.memory.total)
    monkeypatch.setattr(memory, "host_bytes_per_rank", lambda: 100 * GB)

    def build(gpu_gb, lora_rank=0, shrunk=1):
        shape = {"hidden_size": 4096, "intermediate_size": 12_288, "num_key_value_heads": 8}
        config = AutoConfig.for_model("qwen3", num_hidden_layers=36 // shrunk, vocab_size=151_936 // shrunk, **shape)
        with DEVICE:
            model = AutoModelForCausalLM.from_config(config)
        if lora_rank:
            add_adapter(model, LoraConfig(rank=lora_rank), None, 0)
        policy = Policy(model, torch.float16, DEVICE)
        snapshot = Snapshot(policy)
        place(policy, RANKS.trainers)
        snapshot.use(FastPaths(True, True, True, False, fused_layers=True, joined_projections=True))
        policy.kernels.enabled = set(kernels_to_try(policy))
        gc.collect()
        gpu.memory.total = gpu_gb * GB // shrunk
        monkeypatch.setattr(memory, "LONG_PROMPT_TOKENS", memory.LONG_PROMPT_TOKENS // shrunk)
        return LoadedModel(policy, snapshot, "fp16", None)

    yield build
    rounding._dither.cache_clear()  # which may have no values now


def sizes(loaded, changes=None):
    return sizes_for(Config().changed(changes or {}), loaded.policy, RANKS)


def sample_with_a_full_cache(loaded, changes):
    """Returns the learner, and how many bytes the cache took. The device raises if they do not fit."""
    engine = NativeEngine(loaded.snapshot, sizes(loaded, changes).budget)
    learner = build_learner(Config().changed(changes), loaded, RANKS, engine, None)
    engine.load(0)
    blocks = PagedEngine(engine.decoder, engine.budget).scheduler.blocks
    for highest in (blocks.limit - 1, blocks.limit):
        blocks.highest = highest
        engine.decoder.make_room(blocks, None)
    asked = [Request(ModelInput([1] * 2000), list(range(256)))]
    generate(engine, asked, SamplingParams(2, 0.7, frozenset(), TopKTopP(None, 0.9)))
    return learner, engine.decoder.cache.capacity * engine.decoder.cache.block_bytes


def test_lora_leaves_the_cache_twice_a_quarter_unless_the_gpu_is_shared(shapes_only, gpu, monkeypatch):
    loaded = shapes_only(80, lora_rank=16)
    quarter = gpu.memory.total // 4
    for changes in ({"rollout.lag": 1}, {"rollout.engine": "vllm"}):
        assert sizes(loaded, changes).budget.cache_bytes <= quarter
    reward_model = torch.empty(15 * GB, dtype=torch.uint8, device=DEVICE)
    assert sizes(loaded).budget.cache_bytes == quarter
    del reward_model
    with monkeypatch.context() as patched:
        patched.setattr(loaded.policy.kernels, "enabled", set())
        assert sizes(loaded).budget.cache_bytes == quarter
    assert sizes(loaded, LONG).parking is None
    assert 2 * quarter < sizes(loaded).budget.cache_bytes < 0.9 * gpu.memory.total - gpu.memory.allocated


def test_the_moments_make_room_only_for_long_responses_and_if_the_host_can_hold_them(shapes_only, monkeypatch):
    loaded = shapes_only(141, shrunk=9)
    beside_moments = sizes(loaded).budget.cache_bytes
    assert sizes(loaded).parking is None
    for changes in ({"rollout.lag": 1}, {"rollout.engine": "vllm"}, {"optim.name": "sgd"}, {"rollout.cache_gb": 1}):
        assert sizes(loaded, LONG | changes).parking is None
    with monkeypatch.context() as patched:
        patched.setattr(memory, "host_bytes_per_rank", lambda: 5 * memory.trained_bytes(loaded.policy))
        assert sizes(loaded, LONG).parking is None
    learner, cache = sample_with_a_full_cache(loaded, LONG)
    assert cache > 3 * beside_moments
    assert not any(moment.is_cuda for moment in learner.optimizer.moments["exp_avg"].values())


def test_vllms_cache_fits_beside_its_part_of_the_weights_and_the_reference(shapes_only, gpu):
    loaded = shapes_only(141, shrunk=9)
    trained, vllm = memory.trained_bytes(loaded.policy), {"rollout.engine": "vllm"}
    room = 0.9 * gpu.memory.total - 3 * trained
    assert sizes(loaded, vllm).budget.cache_bytes == pytest.approx(room - trained / 2)
    assert sizes(loaded, vllm | {"vllm.tensor_parallel": 2}).budget.cache_bytes == pytest.approx(room - trained / 4)
    assert sizes(loaded, vllm | {"gspo.kl_coef": 0.1}).budget.cache_bytes == gpu.memory.total // 20


def test_only_a_rollout_that_outgrows_its_room_parks_the_moments_and_it_keeps_no_cache(zoo_folder, gpu):
    rig = Rig(zoo_folder("llama"), "fp16")
    learner = rig.learner(ADAMW)
    moments = learner.optimizer.moments["exp_avg"]
    groups = rig.sample(MANY[:1], 3)
    learner.update(1, groups, ADVANTAGES[:1])
    cache = rig.engine.decoder.cache
    rig.engine.allow_parking(Parking(cache.capacity * cache.block_bytes, GB), learner.optimizer.park_moments)
    rig.sample(MANY[:1], 3)
    assert copied_bytes(rig) and all(moment.is_cuda for moment in moments.values())

    groups = rig.sample(MANY, 3)
    assert not copied_bytes(rig) and all(moment.is_cpu for moment in moments.values())
    with with_free_memory(gpu, 20_000), pytest.raises(StepFailed, match="Out of memory while updating"):
        learner.update(2, groups, ADVANTAGES)
    learner.update(2, groups, ADVANTAGES)
    gc.collect()
    held = gpu.memory.allocated
    learner.optimizer.park_moments()
    assert held - gpu.memory.allocated >= 2 * memory.trained_bytes(rig.policy)


def test_parking_changes_no_run_and_no_checkpoint(project, gpu, capsys, monkeypatch):
    """With evaluations, a signal that saves while the moments are parked, and a resume."""
    settings = "optim.name=adamw", "optim.lr=1e-3", "rollout.max_new_tokens=4", "rollout.prompts=4"
    settings += "rewards=rewards.py:signalling", "gspo.minibatches=2", "steps=3", "model.precision=fp16"
    expected = project.train("whole", *settings)
    saved_from, save = [], Checkpoints.save

    def noted(checkpoints, progress):
        saved_from.append((progress.step, next(iter(checkpoints.optimizer.moments["exp_avg"].values())).device.type))
        save(checkpoints, progress)

    monkeypatch.setattr(Checkpoints, "save", noted)
    monkeypatch.setattr(memory, "parking_for", lambda *_: Parking(0, GB))
    with monkeypatch.context() as patched:
        patched.setenv("SIGNAL_AT", "3 SIGTERM 0")
        project.exit_status("parked", *settings)
    assert saved_from[-1] == (2, "cpu")
    assert_identical(project.train("parked", *settings), expected)
    assert "with AdamW's moments on the host" in capsys.readouterr().out
