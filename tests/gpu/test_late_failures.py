"""A kernel that passed its start-up trial and fails later hands over to its fallback, and the run says so once."""

import oracle
import pytest
import tiny
import torch
import zoo
from faults import KERNELS, copied_bytes, needs_paging, refusing
from parity import MANY, UNEVEN, ids
from rig import ROOMY, Rig, closed_form_update, rows

from gspo_trainer.engines.native import cache
from gspo_trainer.model.kernels import Kernel

BURSTS = ROOMY._replace(burst=4)
ADVANTAGES = [[1.0, -0.4, 0.2]] * len(MANY)


def from_the_nth(count, picks):
    """So that some layers, or some steps of a burst, have had the kernel already."""
    seen = []
    return lambda launch: picks(launch) and (seen.append(launch) or len(seen) >= count)


def is_flash(launch, key_dimensions):
    return launch.name == "torch_attn._varlen_attn" and len(launch.shapes[1]) == key_dimensions


def is_wide(name):
    """A product whose result takes four bytes a value, from half-precision factors."""

    def picks(launch):
        if launch.name != name or launch.dtype != torch.bfloat16:
            return False
        left, right = launch.shapes
        return launch.written == 4 * torch.Size(left[:-1]).numel() * right[-1]

    return picks


@pytest.mark.parametrize(
    ("kernel", "picks", "count"),
    [
        (Kernel.FLASH_ATTENTION, lambda launch: is_flash(launch, key_dimensions=3), 4),
        pytest.param(Kernel.PAGED_ATTENTION, lambda launch: is_flash(launch, key_dimensions=4), 2, marks=needs_paging),
        (Kernel.FLASH_ATTENTION, lambda launch: launch.name == "torch_attn._varlen_attn_backward", 2),
        (Kernel.WIDE_HEAD, lambda launch: is_wide("aten.mm")(launch) and len(tiny.TOKENS) in launch.shapes[1], 1),
        (Kernel.WIDE_GRADIENT, lambda launch: launch.name == "aten.addmm", 3),
        (Kernel.GROUPED_PRODUCT, lambda launch: launch.name == "aten._grouped_mm", 3),
        (Kernel.TRITON_ROTATION, lambda launch: launch.name == "triton.turned", 2),
        (Kernel.TRITON_SOFTMAX, lambda launch: launch.name == "triton.softmax_at", 2),
    ],
    ids=["flash forward", "paged", "flash backward", "head", "gradient", "experts", "rotation", "softmax"],
)
def test_a_kernel_that_fails_later_falls_back_with_the_right_gradient(tmp_path, gpu, notices, kernel, picks, count):
    folder = zoo.save(tmp_path, "mixtral", num_experts_per_tok=zoo.EXPERTS)
    rig = Rig(folder, "bf16", activation_checkpointing=True)
    with refusing(gpu, from_the_nth(count, picks)):
        groups = rig.sample(MANY, 6, budget=BURSTS)
        moved, metrics = rig.update(groups, ADVANTAGES, micro_batch_tokens=120)
    (notice,) = notices
    assert kernel.value in notice and "invalid configuration argument" in notice
    assert rig.kernels.enabled == KERNELS - {kernel}
    assert metrics["sampler/gap"] < 10 * 2**-8
    assert oracle.relative_error(moved, closed_form_update(rig.twin(), [rows(groups, ADVANTAGES)])[0]) < 20 * 2**-8


@pytest.mark.parametrize(
    ("model_type", "settings", "kernel", "name"),
    [
        ("qwen2", {"lora_rank": 4}, Kernel.TRITON_GATE, "triton.gated"),
        ("mixtral", {}, Kernel.TRITON_PRODUCT, "triton.grouped_outer"),
    ],
)
def test_a_triton_kernel_may_fail_between_a_layer_and_its_recomputation(
    tmp_path, gpu, notices, model_type, settings, kernel, name
):
    folder = zoo.save(tmp_path, model_type, num_experts_per_tok=zoo.EXPERTS)
    rig = Rig(folder, "fp16", activation_checkpointing=True, **settings)

    def gradient(is_refused):
        loss = rig.policy(UNEVEN, 1.0).sum()
        with refusing(gpu, is_refused):
            parts = torch.autograd.grad(loss, list(rig.policy.trained_weights().values()))
        return torch.cat([part.flatten() for part in parts])

    expected, actual = gradient(lambda launch: False), gradient(lambda launch: launch.name == name)
    (notice,) = notices
    assert kernel.value in notice and kernel not in rig.kernels
    assert (actual - expected).norm() / expected.norm() < 4 * 2**-11


def test_the_fallback_of_paged_attention_outlives_its_own_kernel(zoo_folder, gpu, notices):
    rig = Rig(zoo_folder("gemma2"), "bf16")
    expected = rig.sample(MANY, 6, budget=BURSTS)
    rig.engine.decoder = None
    with refusing(gpu, from_the_nth(2, is_wide("aten.bmm"))):
        assert rig.sample(MANY, 6, budget=BURSTS) == expected
    assert len(notices) == 1 and Kernel.WIDE_SCORES not in rig.kernels


def test_a_sync_that_only_many_rows_trigger_costs_the_graphs_and_no_sample(zoo_folder, monkeypatch, notices):
    rig, bias = Rig(zoo_folder("llama")), cache.visibility_bias
    expected = rig.sample(MANY, 12, budget=BURSTS)

    def waits_if_large(positions, *others):
        if len(positions) > 16:
            positions.sum().item()
        return bias(positions, *others)

    monkeypatch.setattr(cache, "visibility_bias", waits_if_large)
    rig = Rig(zoo_folder("llama"))
    assert Kernel.CUDA_GRAPHS in rig.kernels
    assert [ids(rig.sample(MANY, 12, budget=BURSTS)) for _ in range(2)] == [ids(expected)] * 2
    (notice,) = notices
    assert "the CUDA graph does not run here" in notice and "synchroniz" in notice
    assert copied_bytes(rig) == 0


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError("CUDA out of memory")], ids=["error", "no memory"])
def test_a_replay_that_fails_midway_through_a_burst_changes_no_sample(zoo_folder, gpu, notices, error):
    rig = Rig(zoo_folder("llama"))
    expected = rig.sample(MANY, 12, budget=BURSTS)
    with refusing(gpu, from_the_nth(500, lambda launch: launch.replayed), error):
        assert rig.sample(MANY, 12, budget=BURSTS) == expected
    assert len(notices) == 1 and Kernel.CUDA_GRAPHS not in rig.kernels


def test_a_run_says_it_once_and_goes_on(project, gpu, capsys):
    def is_large_attention(launch):
        return is_flash(launch, key_dimensions=3) and launch.shapes[0][0] > 30

    with refusing(gpu, is_large_attention):
        run = project.train("run", "model.precision=auto", "steps=2")
    assert capsys.readouterr().out.count("Leaving out a GPU kernel from now on") == 1
    assert run.metrics[-1]["step"] == 2
