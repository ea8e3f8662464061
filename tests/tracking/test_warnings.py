"""Each warning comes once, with the setting to change."""

import pytest

from gspo_trainer.tracking import advice
from gspo_trainer.tracking.advice import tool_advice


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        (
            "rewards={fn:regex,args:{pattern:XYZ}} rollout.max_new_tokens=2",
            {"groups have equal rewards": "rollout.group_size", "cut off at 2 tokens": "rollout.max_new_tokens"},
        ),
        (
            "rewards=[rewards.py:mixed,{fn:regex,args:{pattern:XYZ}}] model.precision=bf16",
            {"'regex' has given 0": "data.answer_column", "Rounding in bf16": "model.precision"},
        ),
        (
            "model.precision=bf16 gspo.old_logprobs=engine gspo.minibatches=1",
            {"engine's log-probs": "gspo.old_logprobs"},
        ),
    ],
    ids=["flat and truncated", "constant reward and rounding", "engine"],
)
def test_a_warning_comes_once(project, capsys, settings, warnings):
    project.train("run", "steps=5", "eval.max_prompts=0", *settings.split())
    lines = capsys.readouterr().out.splitlines()
    for words, setting in warnings.items():
        (line,) = [line for line in lines if words in line]
        assert line.startswith("Warning: ") and setting in line


def test_collapsing_entropy_is_noticed_across_a_resume(project, capsys):
    # With one best response: among several, the policy may stay undecided.
    (project.folder / "one.py").write_text("def letter(completion): return completion.count('v')")
    settings = ["rewards=one.py:letter", "optim.name=adamw", "eval.max_prompts=0", "rollout.group_size=8"]
    project.train("run", *settings, "optim.lr=0.02", "steps=3")
    assert "Entropy" not in capsys.readouterr().out
    run = project.train("run", *settings, "optim.lr=0.02", "steps=25")
    assert run.metrics[-1]["policy/entropy"] < 0.1 < run.metrics[0]["policy/entropy"]
    assert capsys.readouterr().out.count("Warning: Entropy has fallen") == 1


def test_a_healthy_run_has_no_warning(project, capsys):
    project.train("run", "steps=4", "rollout.max_new_tokens=60")
    assert "Warning" not in capsys.readouterr().out


def test_failing_tools_beside_a_plain_task_get_their_advice():
    call = {"role": "tool", "name": "add", "content": "{'error': 'no'}"}
    assert "add gave" in tool_advice(1.0, [{"completion": "plain"}, {"messages": [call]}])


def test_a_tracker_that_fails_costs_no_step(project, capsys, monkeypatch):
    monkeypatch.delattr(advice, "flat_advice")
    assert project.train("run", "steps=4").checkpoints[-1] == "step-4"
    assert "Adviser failed to log" in capsys.readouterr().out
