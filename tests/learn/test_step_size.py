"""`update/kl` against its definition, and the rate that `optim.lr=auto` finds."""

import copy
import math
import random
from statistics import fmean, median

import oracle
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from projects import assert_identical
from rig import TEMPERATURE, Rig, change, group, made_up, requests, tokens, weights

from gspo_trainer.learn import step_size
from gspo_trainer.learn.step_size import MOST_RISE, AutoRate, adjusted, search

ADVANTAGES = [[1.0, -0.5, -0.5], [0.0, 0.0, 0.0], [-1.0, 0.0, 1.0], [0.5, 0.5, -1.0]]
AUTO = "optim.name=adamw", "optim.lr=auto", "rewards=rewards.py:vowels", "eval.max_prompts=0"


def kl_by_definition(old, new, groups):
    values = []
    for each in groups:
        (response,) = each.responses
        before, after = (
            oracle.distributions(model, each.prompt.ids, response.ids, TEMPERATURE) for model in (old, new)
        )
        values += (before.exp() * (before - after)).sum(-1)[torch.tensor(response.sampled)].tolist()
    return fmean(values)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fast_paths", "likeliest", "least"), [(True, 256, 0.999), (False, 256, 0.999), (True, 32, 0.8)]
)
def test_the_logged_kl_is_that_of_whole_distributions(tiny_model, monkeypatch, fast_paths, likeliest, least):
    monkeypatch.setattr(step_size, "SHARE_OF_TOKENS", 1)
    monkeypatch.setattr(step_size, "MOST_POSITIONS", 11)
    monkeypatch.setattr(step_size, "LIKELIEST", likeliest)
    rig = Rig(tiny_model, fast_paths=fast_paths)
    groups, old = rig.sample(), rig.twin()
    logged = rig.learner({"lr": 0.05}, micro_batch_tokens=24, minibatches=2).update(1, groups, ADVANTAGES)["update/kl"]
    expected = kl_by_definition(old, rig.twin(), step_size.probe_groups(groups))
    assert expected > 1e-3 and least * expected <= logged <= 1.001 * expected


def test_the_probe_takes_a_small_share_of_a_large_step():
    groups = [group(tokens(70, index), [made_up(tokens(200))] * 8) for index in range(16)]
    probe = step_size.probe_groups(groups)
    fed = sum(len(each.prompt.ids) + len(each.responses[0].ids) for each in probe)
    assert len(probe) > 4 and fed < 0.1 * 16 * (70 + 8 * 200)
    assert 300 < sum(each.responses[0].sampled_count for each in probe) <= step_size.MOST_POSITIONS


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize(("precision", "lora_rank"), [("fp32", 0), ("fp32", 4), ("bf16", 0), ("fp16", 4)])
def test_the_first_step_has_about_the_target_size(tiny_model, precision, lora_rank, name):
    rig = Rig(tiny_model, precision, lora_rank)
    groups = rig.sample(requests((9, 2, 14, 9) * 3))
    _, metrics = rig.update(groups, ADVANTAGES * 3, optim={"name": name, "lr": "auto", "target_kl": 1e-3})
    assert 0.4e-3 < metrics["update/kl"] < 2.5e-3


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_search_leaves_the_weights_where_the_found_rate_would_have(tiny_model, name):
    rig = Rig(tiny_model)
    groups = rig.sample()
    flat_first = [ADVANTAGES[1], *ADVANTAGES[2:], ADVANTAGES[0]]
    found, metrics = rig.update(groups, flat_first, optim={"name": name, "lr": "auto"}, minibatches=4)
    given_rate, _ = rig.update(groups, flat_first, optim={"name": name, "lr": metrics["optim/lr"]}, minibatches=4)
    assert oracle.relative_error(found, given_rate) < 2e-3


@pytest.mark.parametrize(("length", "target"), [(2, 0.02), (20, 0.008), (75, 0.0045), (120, 0.001)])
def test_by_default_longer_responses_get_smaller_steps(tiny_model, length, target):
    responses = [made_up(tokens(length, seed)) for seed in range(24)]
    groups = [group(tokens(6, index), responses[index::8]) for index in range(8)]
    learner = Rig(tiny_model).learner({"name": "adamw", "lr": "auto"}, minibatches=1)
    metrics = learner.update(1, groups, ADVANTAGES * 2)
    assert metrics["optim/target_kl"] == pytest.approx(target)
    assert 0.4 < metrics["update/kl"] / target < 2.5


def test_a_flat_step_finds_no_rate_and_moves_nothing(tiny_model):
    rig = Rig(tiny_model)
    start, learner = weights(rig.model), rig.learner({"name": "adamw", "lr": "auto"})
    metrics = learner.update(1, rig.sample(), [[0.0] * 3] * 4)
    assert (metrics["optim/lr"], metrics["update/kl"], learner.optimizer.auto_rate) == (0, 0, None)
    assert not any(moved.any() for moved in change(rig.model, start).values())


def test_rounding_noise_as_large_as_the_target_does_not_mislead_the_search(tiny_model):
    def found(precision, target_kl):
        rig = Rig(tiny_model, precision)
        learner = rig.learner({"name": "adamw", "lr": "auto", "target_kl": target_kl})
        rate = learner.update(1, copy.deepcopy(groups), ADVANTAGES * 3)["optim/lr"]
        return rate, learner.optimizer.auto_rate.noise

    groups = Rig(tiny_model).sample(requests((9, 2, 14, 9) * 3))
    target_kl = Rig(tiny_model, "bf16").update(groups, ADVANTAGES * 3, optim={"name": "adamw", "lr": 1e-6})[1][
        "update/kl"
    ]
    assert 0.5 < found("bf16", target_kl)[0] / found("fp32", target_kl)[0] < 2


@settings(derandomize=True, database=None)
@given(st.floats(-7.5, -3), st.floats(0, 1), st.floats(1.5, 3))
@example(-3.0, 1.0, 2.0)
def test_the_search_finds_any_rate_under_noise_in_a_few_trials(exponent, noise, power):
    wanted, draws, tried = 10**exponent, random.Random(0), []

    def kl_at(lr):
        tried.append(lr)
        return 0.01 * ((lr / wanted) ** power + noise * draws.uniform(0.8, 1.2))

    # One settling step can correct so much.
    assert 1 / MOST_RISE < search(kl_at, 1.0, 0.01, updates=1).lr / wanted < MOST_RISE
    assert (max(tried) / wanted) ** 2 * 0.01 < 1 and len(tried) < 15


@settings(derandomize=True, database=None)
@given(st.floats(0, math.inf), st.floats(0.01, 1), st.integers(0, 3), st.sampled_from([0, 0.25, 0.5, 1]))
def test_only_a_first_step_that_is_mostly_live_raises_the_rate(kl, factor, settling_steps, live_share):
    after = adjusted(AutoRate(1e-5, 0.0, settling_steps), kl, 0.01, factor, live_share)
    assert after.lr > 0 and (after.lr <= 1e-5 or (settling_steps and live_share > 0.5))
    assert after.lr < 1e-5 or kl < 0.04


def test_a_run_of_flat_steps_ends_the_settling():
    rate = AutoRate(1e-5, 0.0)
    for live_share in [0] * 8 + [1]:
        rate = adjusted(rate, 1e-6, 0.01, 1, live_share)
    assert rate.lr == 1e-5


def test_a_run_holds_its_steps_near_the_target_and_resumes_with_the_same_rates(project, capsys):
    settings = *AUTO, "optim.target_kl=2e-3", "optim.schedule=constant"
    run = project.train("run", *settings, "steps=7")
    assert 1e-3 < median(row["update/kl"] for row in run.metrics[1:]) < 4e-3
    assert f"lr {run.metrics[-1]['optim/lr']:.1e}" in capsys.readouterr().out
    project.train("stopped", *settings, "steps=2")
    assert_identical(project.train("stopped", *settings, "steps=7"), run)
    larger = project.train("run", *AUTO, "optim.target_kl=0.05", "checkpoint.allow_changes=[optim]", "steps=8")
    assert larger.metrics[-1]["optim/lr"] > 2 * larger.metrics[-2]["optim/lr"]


@pytest.mark.parametrize("key", ["optim.lr", "optim.target_kl"])
@pytest.mark.parametrize("rate", ["fast", "-1e-5", "nan", "true", "null"])
def test_a_rate_is_a_number_or_auto(project, capsys, key, rate):
    assert project.exit_status("run", f"{key}={rate}") == 2
    assert f"{key} must be" in capsys.readouterr().err
