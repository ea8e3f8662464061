"""Whole updates against the closed form. SGD makes the change in the weights a plain view of the gradient."""

import copy
import math

import oracle
import peft
import pytest
import tiny
import torch
from rig import TEMPERATURE, Rig, change, closed_form_update, group, made_up, requests, rows, weights

from gspo_trainer.errors import RunError
from gspo_trainer.learn.optimizer import INITIAL_LOSS_SCALE, MAX_SKIPS_IN_A_ROW

MIXED, FLAT = [1.2, -0.3, -0.9], [0.0, 0.0, 0.0]
# In four minibatches: a partly flat one, an all-flat one, and one with a response at its group's mean.
ADVANTAGES = [MIXED, FLAT, MIXED, MIXED, FLAT, FLAT, [1.0, 0.0, -1.0], MIXED]
PROMPTS = requests((9, 2, 14, 9, 1, 20, 5, 2))


@pytest.fixture(scope="module")
def llama(zoo_folder):
    return Rig(zoo_folder("llama"))


def in_minibatches(groups, advantages, size):
    return [rows(groups[at : at + size], advantages[at : at + size]) for at in range(0, len(groups), size)]


@pytest.mark.parametrize(
    ("fast_paths", "settings"),
    [
        (True, {}),
        (False, {}),
        (True, {"skip": False}),
        (True, {"micro_batch_tokens": 1}),
        (True, {"epochs": 2}),
        (True, {"objective": "gspo_token"}),
    ],
    ids=["fast", "plain", "no skipping", "a pass a response", "two epochs", "gspo_token"],
)
def test_four_minibatches_with_flat_and_clipped_responses_follow_the_closed_form(zoo_folder, fast_paths, settings):
    rig = Rig(zoo_folder("llama"), fast_paths=fast_paths)
    groups, epochs = rig.sample(PROMPTS), settings.get("epochs", 1)
    minibatches = in_minibatches(groups, ADVANTAGES, 2) * epochs
    expected, indicators = closed_form_update(rig.twin(), minibatches, lr=0.02)

    moved, metrics = rig.update(groups, ADVANTAGES, optim={"lr": 0.02}, minibatches=4, **settings)

    assert oracle.relative_error(moved, expected) < 2e-4  # the weights themselves round at 1e-8
    every_row = [row for minibatch in minibatches for row in minibatch]
    clipped = [row for row, live in zip(every_row, indicators, strict=True) if row[2] and not live]
    assert metrics["clip/low"] == sum(advantage < 0 for *_, advantage in clipped) / len(every_row) > 0
    assert metrics["clip/high"] == sum(advantage > 0 for *_, advantage in clipped) / len(every_row) > 0
    assert metrics["clip/tokens"] == sum(len(row[1]) for row in clipped) / sum(len(row[1]) for row in every_row)


@pytest.mark.parametrize(("tokens", "sizes"), [(99, [8]), (36, [4, 4]), (1, [1] * 8), (28, [3, 3, 2])])
def test_micro_batches_do_not_change_the_gradient(llama, tokens, sizes):
    responses = [made_up([first, *range(10 + first, 17 + first)]) for first in range(8)]  # with no tokens in common
    groups, advantages = [group([20, 21, 22, 23], responses)], [[1.5, -1, 0.2, -0.3, 2, -0.4, -1.1, -0.9]]
    (minibatch,) = llama.learner(micro_batch_tokens=tokens).passes.planned(groups, advantages)
    assert [len(batch.responses) for batch in minibatch.micro_batches] == sizes
    moved, _ = llama.update(groups, advantages, micro_batch_tokens=tokens)
    assert oracle.relative_error(moved, closed_form_update(llama.twin(), [rows(groups, advantages)])[0]) < 2e-5


def test_grpo_with_kl_follows_the_papers_formula(llama):
    groups, twin = llama.sample(PROMPTS), llama.twin()
    start, kls = copy.deepcopy(twin), []
    for minibatch in in_minibatches(groups, ADVANTAGES, 2):
        for prompt, response, advantage in minibatch:
            logprobs = oracle.logprobs(twin, prompt, response, TEMPERATURE)
            ratios = (logprobs - oracle.logprobs(start, prompt, response, TEMPERATURE).detach()).exp()
            objective = torch.minimum(ratios * advantage, ratios.clamp(0.8, 1.27) * advantage).mean()
            kls.append((1 / ratios + ratios.log() - 1).mean())  # in the first step, the reference is the old policy
            ((0.5 * kls[-1] - objective) / len(minibatch)).backward()
        oracle.sgd_step(twin, 0.05)

    moved, metrics = llama.update(groups, ADVANTAGES, optim={"lr": 0.05}, objective="grpo", kl_coef=0.5, minibatches=4)

    assert oracle.relative_error(moved, change(twin, weights(start))) < 2e-4
    assert metrics["policy/kl"] == pytest.approx(torch.stack(kls).mean().item(), rel=1e-4)
    assert metrics["clip/tokens"] > 0


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_kl_pulls_flat_groups_towards_the_starting_policy(zoo_folder, lora_rank):
    rig = Rig(zoo_folder("llama"), lora_rank=lora_rank)
    reference, learner, groups = rig.twin(), rig.learner({"lr": 0.2}, kl_coef=0.7), rig.sample()
    learner.update(1, groups, [MIXED] * 4)
    twin, start = rig.twin(), weights(rig.model)
    for prompt, response, _ in rows(groups, [FLAT] * 4):
        log_q = oracle.logprobs(reference, prompt, response, TEMPERATURE).detach()
        log_q = log_q - oracle.logprobs(twin, prompt, response, TEMPERATURE)
        (0.7 * (log_q.exp() - log_q - 1).mean() / 12).backward()
    oracle.sgd_step(twin, 0.2)

    learner.update(2, groups, [FLAT] * 4)

    assert oracle.relative_error(change(rig.model, start), change(twin, start)) < 2e-4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_first_ratio_is_exactly_one_and_old_logprobs_then_stay_fixed(zoo_folder, precision):
    rig = Rig(zoo_folder("llama"), precision)
    groups = rig.sample()
    _, first_alone = rig.update(groups, [MIXED, FLAT, FLAT, FLAT], minibatches=4)
    assert first_alone["ratio/min"] == first_alone["ratio/max"] == 1
    _, still = rig.update(groups, [MIXED] * 4, optim={"lr": 0}, minibatches=4)
    assert still["ratio/log_rms"] <= (1e-5 if precision == "fp32" else 0)
    assert still["sampler/gap"] > 0
    _, moving = rig.update(groups, [MIXED] * 4, optim={"lr": 0.05}, minibatches=4)
    assert moving["ratio/log_rms"] > 1e-2


def test_flat_groups_get_no_pass_and_clipped_responses_no_backward_pass(zoo_folder):
    rig, passes = Rig(zoo_folder("llama")), []
    groups, learner = rig.sample(), rig.learner({"lr": 0.01}, epochs=2)
    rig.policy.register_forward_hook(lambda *_: passes.append("forward"))
    rig.policy.head.weight.register_hook(lambda _: passes.append("backward"))

    metrics = learner.update(1, groups, [FLAT] * 4)
    assert passes == [] and metrics["optim/grad_norm"] == 0 and learner.optimizer.counters.updates == 2

    # The first epoch lifts the one response that counts out of the clip range.
    metrics = learner.update(2, groups, [[1.0, 0.0, 0.0], FLAT, FLAT, FLAT])
    assert passes == ["forward", "backward", "forward"] and metrics["clip/high"] == 1 / 24


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_dropout_never_acts(tmp_path, model_type):
    dropout = {"attention_dropout": 0.5, "resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}
    folder, adapter = tiny.save(tmp_path / "model", model_type, **dropout), str(tmp_path / "adapter")
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5, fan_in_fan_out=model_type == "gpt2")
    peft.get_peft_model(oracle.load(folder), lora).save_pretrained(adapter)
    rig = Rig(folder, adapter=adapter, activation_checkpointing=True)
    assert any(getattr(module, "p", 0) == 0.5 for name, module in rig.model.named_modules() if "lora_dropout" in name)

    _, metrics = rig.update(rig.sample(), [MIXED] * 4, optim={"lr": 0}, epochs=2, kl_coef=1.0)

    assert metrics["ratio/min"] == metrics["ratio/max"] == 1 and metrics["policy/kl"] == 0
    assert metrics["sampler/gap_max"] < 2e-5


def test_a_gradient_that_is_not_finite_is_skipped_and_a_run_of_them_stops(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    groups, learner, start = rig.sample(), rig.learner(), weights(rig.model)
    rig.policy.head.weight.register_hook(lambda gradient: gradient * math.inf)
    for _ in range(MAX_SKIPS_IN_A_ROW - 1):
        metrics = learner.update(1, groups, [MIXED] * 4)
        assert metrics["optim/skipped"] == 1 and metrics["optim/grad_norm"] is None
    with pytest.raises(RunError, match="gradient was not finite"):
        learner.update(1, groups, [MIXED] * 4)
    assert oracle.relative_error(weights(rig.model), start) == 0


@pytest.mark.parametrize("size", [1e-5, 1e3], ids=["would underflow", "overflows"])
def test_loss_scaling_keeps_fp16_gradients_right(zoo_folder, size):
    rig = Rig(zoo_folder("llama"), "fp16")
    groups, advantages = rig.sample(), [[size * advantage for advantage in MIXED]] * 4
    expected, _ = closed_form_update(rig.twin(), [rows(groups, advantages)], lr=1 / size)

    moved, metrics = rig.update(groups, advantages, optim={"lr": 1 / size})

    assert oracle.relative_error(moved, expected) < 20 * 2**-11
    assert (metrics["optim/loss_scale"] < INITIAL_LOSS_SCALE) == (size > 1)
    # A repeated minibatch is counted once.
    assert metrics["tokens/trained"] == sum(len(response) for _, response, _ in rows(groups, advantages))
    assert metrics["optim/skipped"] == 0 and metrics["sampler/gap"] > 0


def test_small_updates_move_the_weights_of_a_bf16_checkpoint(tmp_path):
    rig = Rig(tiny.save(tmp_path, dtype=torch.bfloat16), "bf16")
    start, learner = weights(rig.model), rig.learner({"name": "adamw", "lr": 1e-6}, minibatches=2)
    for step in range(1, 6):
        learner.update(step, rig.sample(requests(seed=step)), [MIXED] * 4)
    moved, moments = change(rig.model, start), learner.optimizer.moments["exp_avg_sq"]
    assert torch.cat([moved[name][moments[name] > 0] for name in moved]).ne(0).float().mean() > 0.9
