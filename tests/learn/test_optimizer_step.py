"""The optimizer against torch's own, with torch's own clipping and schedules."""

import math

import pytest
import torch
from rig import DEVICE, RANKS
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LinearLR

from gspo_trainer.config.schema import OptimConfig
from gspo_trainer.learn.optimizer import INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL, Optimizer
from gspo_trainer.learn.step_size import schedule_factor


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(6, 3, device=DEVICE)


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("max_grad_norm", [0, 1.0])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_equal_torchs_own(name, max_grad_norm, scale_loss):
    ours, theirs = layer(), layer()
    # Adam shows a wrongly scaled gradient only through a large epsilon.
    config = OptimConfig(name, lr=0.1, beta1=0.8, beta2=0.9, eps=0.1, weight_decay=0.1, max_grad_norm=max_grad_norm)
    optimizer = Optimizer(config, dict(ours.named_parameters()), RANKS.trainers, scale_loss)
    twin = {
        "adamw": torch.optim.AdamW(theirs.parameters(), 0.05, (0.8, 0.9), 0.1, 0.1),
        "sgd": torch.optim.SGD(theirs.parameters(), 0.05, weight_decay=0.1),
    }[name]
    for size in [3, 0.01, 0, 1, 0, 0.05]:
        inputs = torch.randn(4, 6, device=DEVICE)

        def accumulate(scale, size=size, inputs=inputs):
            if size:  # an all-flat minibatch runs no pass at all
                (ours(inputs).square().mean() * size * scale).backward()

        (theirs(inputs).square().mean() * size).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or math.inf)
        twin.step()
        twin.zero_grad()
        assert optimizer.step(accumulate, 0.5)[0] == pytest.approx(norm.item(), rel=1e-5)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_the_loss_scale_halves_until_the_gradient_fits_and_later_grows():
    model = layer()
    optimizer = Optimizer(
        OptimConfig(name="sgd", lr=0), dict(model.named_parameters()), RANKS.trainers, scale_loss=True
    )

    def gradient_of(size):
        return lambda scale: (model.bias.half()[0].float() * size * scale).backward()

    assert optimizer.step(gradient_of(20), 1)[0] == 20
    assert optimizer.counters.loss_scale == INITIAL_LOSS_SCALE / 8  # 20 x 2^11 is the first below 65,504
    for _ in range(LOSS_SCALE_GROWTH_INTERVAL):
        optimizer.step(gradient_of(1), 1)
    assert optimizer.counters.loss_scale == INITIAL_LOSS_SCALE / 4


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_equal_torchs_own_after_a_linear_warm_up(schedule, warmup):
    optimizer = torch.optim.SGD(layer().parameters(), 0.2)
    scheduler = {
        "constant": lambda: ConstantLR(optimizer, 1.0),
        "linear": lambda: LinearLR(optimizer, 1.0, 0.0, 12 - warmup),
        "cosine": lambda: CosineAnnealingLR(optimizer, 12 - warmup),
    }[schedule]()
    expected = [0.05, 0.1, 0.15, 0.2][:warmup]
    while len(expected) < 12:
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    config = OptimConfig(lr=0.2, schedule=schedule, warmup_steps=warmup)
    assert [config.lr * schedule_factor(config, step, 12) for step in range(1, 13)] == pytest.approx(expected)
