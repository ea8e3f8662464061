"""The dither leaves a half-precision checkpoint as it is, and lets the smallest update through on average."""

import pytest
import torch
from rig import DEVICE, Rig, subgroups

from gspo_trainer.model.rounding import dithered

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def checkpoint(*shape):
    torch.manual_seed(0)
    return (0.1 * torch.randn(shape)).bfloat16().half().float().to(DEVICE)


@both_types
def test_weights_on_the_grid_stay_as_they_are(dtype):
    weight = checkpoint(50, 70)
    weight[0, :4] = torch.tensor([0.0, -0.0, torch.inf, 1.0]).to(DEVICE)
    assert torch.equal(dithered(weight, dtype), weight.to(dtype))
    assert dithered(torch.full_like(weight, torch.nan), dtype).isnan().all()


@both_types
def test_an_update_far_below_the_rounding_is_right_on_average_and_never_off_by_a_whole_unit(dtype):
    weight = checkpoint(1000, 1000).abs() + 0.0625
    weight, step = weight.bfloat16().float(), torch.finfo(dtype).eps / 1024
    for update in (step, -step):
        moved = dithered(weight + update, dtype).float() - weight
        assert torch.equal((weight + update).to(dtype).float(), weight)
        assert moved.mean().item() == pytest.approx(update, rel=0.05)
        assert (moved.abs() <= weight * torch.finfo(dtype).eps).all()


@both_types
def test_a_shard_rounds_as_the_whole_does(dtype):
    weight = checkpoint(9, 6, 20) * 1.001
    assert torch.equal(dithered(weight[4:], dtype, first_row=4), dithered(weight, dtype)[4:])


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2", "mixtral"])
def test_the_snapshot_rounds_as_the_trainer_does(zoo_folder, model_type):
    rig, batch = Rig(zoo_folder(model_type), "bf16"), subgroups((5, (4, 7)))
    with rig.snapshot.taken() as old_policy:
        assert torch.equal(old_policy(batch, 1.0), rig.policy(batch, 1.0))
