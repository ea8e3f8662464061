"""What a run asks of its engine, and what happens when a request goes wrong."""

import torch
from projects import assert_identical

from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.rollout import sampler


def test_the_engine_gets_each_version_of_the_weights_once_and_responses_name_it(project, monkeypatch):
    calls, load, run_episodes = [], NativeEngine.load, sampler.run_episodes

    def loading(engine, weights_step):
        calls.append(f"load {weights_step}")
        load(engine, weights_step)

    def sampling(*given):
        groups = run_episodes(*given)
        (step,) = {response.weights_step for group in groups for response in group.responses}
        calls.append(f"sample {step}")
        return groups

    monkeypatch.setattr(NativeEngine, "load", loading)
    monkeypatch.setattr(sampler, "run_episodes", sampling)
    all_flat = "rewards={fn:regex,args:{pattern:XYZ}}"
    project.train("run", "steps=2", "eval.every=1", "rollout.refill_rounds=1", all_flat)
    # An evaluation, a request and its refill; twice; and the last evaluation.
    assert calls == ["load 0", *["sample 0"] * 3, "load 1", *["sample 1"] * 3, "load 2", "sample 2"]


def test_a_small_refill_that_is_unscored_does_not_stop_a_healthy_step(project, capsys):
    source = """
def score(completions):
    if len(completions) == 4:
        return [None] * 4
    return [0] * 4 + [0, 1] * 8
"""
    (project.folder / "gaps.py").write_text(source)
    settings = "rewards=gaps.py:score", "steps=1", "eval.max_prompts=0"
    assert project.train("healthy", *settings, "rollout.refill_rounds=2").metrics[0]["refill/groups"] == 2
    assert project.train("longer", *settings, "rollout.refill_rounds=9").metrics[0]["refill/groups"] == 9
    assert "36 of 56 responses (64%) are unscored in step 1" in capsys.readouterr().out


def test_logits_that_are_not_finite_cost_no_finished_step(project, monkeypatch, capsys):
    load = NativeEngine.load

    def overflowing_from_step_two(engine, weights_step):
        load(engine, weights_step)
        if weights_step == 2:
            head = engine.snapshot.old_policy.head
            head.frozen = lambda rows: torch.full((*rows.shape[:-1], len(head.weight)), torch.nan, device=rows.device)

    with monkeypatch.context() as patch:
        patch.setattr(NativeEngine, "load", overflowing_from_step_two)
        assert project.exit_status("run") == 1
    message = capsys.readouterr().err
    assert "logits are not finite" in message and "Saved step 2." in message
    assert_identical(project.train("run"), project.train("whole"))
