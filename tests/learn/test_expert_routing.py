"""The router loss and expert churn, against the router logits that the model itself reports."""

import copy

import oracle
import pytest
import torch
import zoo
from rig import DEVICE, TEMPERATURE, Rig, change, closed_form_update, rows, weights

from gspo_trainer.errors import UserError

ADVANTAGES = [[1.0, -0.4, -0.6], [0.0, 0.0, 0.0], [-1.2, 0.3, 0.9], [0.5, 0.5, -1.0]]


def router_logits(model, prompt, response):
    """For each layer, [response tokens, experts]."""
    output = model(input_ids=torch.tensor([prompt + response], device=DEVICE), output_router_logits=True)
    return [logits[len(prompt) - 1 : -1] for logits in output.router_logits]


def balance(logits):
    shares = logits.topk(2).indices.flatten().bincount(minlength=zoo.EXPERTS) / (2 * len(logits))
    return zoo.EXPERTS * shares @ logits.softmax(-1).mean(0)


@pytest.mark.parametrize(
    ("model_type", "settings", "tokens"),
    [
        ("mixtral", {}, 2048),
        ("mixtral", {"fast_paths": False}, 2048),
        ("qwen3_moe", {"activation_checkpointing": True}, 25),
        ("qwen3_moe", {"activation_checkpointing": True, "lora_rank": 4}, 1),
    ],
)
def test_the_router_loss_is_a_mean_over_all_responses(zoo_folder, model_type, settings, tokens):
    rig = Rig(zoo_folder(model_type), **settings)
    groups, twin = rig.sample(), rig.twin()
    minibatch = rows(groups, ADVANTAGES)
    losses = [balance(logits) for prompt, response, _ in minibatch for logits in router_logits(twin, prompt, response)]
    loss = torch.stack(losses).mean()
    (0.5 * loss).backward()
    start = weights(twin)
    oracle.closed_form_backward(twin, twin, minibatch, TEMPERATURE)
    oracle.sgd_step(twin, 1.0)

    moved, metrics = rig.update(groups, ADVANTAGES, micro_batch_tokens=tokens, router_coef=0.5)

    assert oracle.relative_error(moved, change(twin, start)) < 2e-5
    assert metrics["moe/router_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(0.5 * loss.item(), rel=1e-5)


@pytest.mark.parametrize("model_type", [name for name, family in zoo.FAMILIES.items() if family.experts])
def test_the_router_loss_evens_the_load_on_flat_groups(zoo_folder, model_type):
    rig = Rig(zoo_folder(model_type))
    groups, learner = rig.sample(), rig.learner({"lr": 0.1}, router_coef=1.0)
    losses = [learner.update(step, groups, [[0.0] * 3] * 4)["moe/router_loss"] for step in range(1, 6)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("tokens", [2048, 1])
def test_churn_is_the_share_of_choices_that_changed_by_the_last_update(zoo_folder, tokens):
    rig = Rig(zoo_folder("mixtral"))
    groups, twin = rig.sample(), rig.twin()
    old = copy.deepcopy(twin)
    closed_form_update(twin, [rows(groups[:2], ADVANTAGES[:2])], lr=0.1)
    changed = [
        len(set(now) - set(before)) / 2
        for prompt, response, _ in rows(groups[2:], ADVANTAGES[2:])
        for layers in zip(router_logits(twin, prompt, response), router_logits(old, prompt, response), strict=True)
        for now, before in zip(*(logits.topk(2).indices.tolist() for logits in layers), strict=True)
    ]

    _, metrics = rig.update(groups, ADVANTAGES, optim={"lr": 0.1}, micro_batch_tokens=tokens, minibatches=2)

    assert metrics["moe/expert_churn"] == sum(changed) / len(changed) > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_weights_that_stand_still_have_no_churn(zoo_folder, precision):
    rig = Rig(zoo_folder("deepseek_v3"), precision)
    groups = rig.sample()
    assert rig.update(groups, ADVANTAGES, optim={"lr": 0}, minibatches=2)[1]["moe/expert_churn"] == 0
    assert rig.update(groups, ADVANTAGES, minibatches=1)[1]["moe/expert_churn"] is None


def test_a_router_loss_on_a_dense_model_is_refused(zoo_folder):
    with pytest.raises(UserError, match=r"gspo\.router_coef needs a mixture-of-experts model"):
        Rig(zoo_folder("llama")).learner(router_coef=0.01)
