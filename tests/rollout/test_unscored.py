"""What a run says and does when responses get no score."""

import json

from projects import assert_identical

PROOFS = """
def score(completion, answer):
    return None if answer == "proof" else len(completion) % 3

def broken_from_step_two(completion, step):
    return None if step >= 2 else len(completion) % 3

def broken_in_the_last_evaluation(completions, trainer_state):
    failing = len(completions) == 3 and trainer_state.global_step == 2
    return [None if failing else len(text) % 3 for text in completions]
"""


def write_proofs(project, every):
    rows = [{"prompt": f"{number}?", "answer": "proof" if number % every == 0 else number} for number in range(19)]
    (project.folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (project.folder / "proofs.py").write_text(PROOFS)


def test_an_unlucky_step_takes_other_prompts_and_resumes_the_same(project, capsys):
    write_proofs(project, every=3)
    settings = ["rewards=proofs.py:score", "rollout.prompts=3", "gspo.minibatches=1", "data.holdout=0"]
    run = project.train("run", *settings, "steps=12")
    unlucky = [row["step"] for row in run.metrics if row["reward/unscored_share"] > 0.5]
    assert unlucky
    for step in unlucky:
        assert sum(row["reward"] is None for row in run.samples if row["step"] == step) <= 6
    assert "'score' returned None or NaN" in capsys.readouterr().out
    project.train("split", *settings, f"steps={max(unlucky[-1] - 1, 1)}")
    assert_identical(project.train("split", *settings, "steps=12"), run)


def test_a_reward_that_fails_on_everything_still_stops_the_step(project, capsys):
    write_proofs(project, every=99)
    assert project.exit_status("run", "rewards=proofs.py:broken_from_step_two") == 2
    message = capsys.readouterr().err
    assert "20 of 20 responses could not be scored" in message and "Saved step 1." in message


def test_a_later_evaluation_that_cannot_be_scored_does_not_cost_the_model(project, capsys):
    write_proofs(project, every=99)
    assert project.train("run", "rewards=proofs.py:broken_in_the_last_evaluation").weights
    assert "3 of 3 responses (100%) are unscored in the evaluation" in capsys.readouterr().out


def test_rows_that_a_built_in_reward_cannot_score_are_dropped_and_counted(project, capsys):
    write_proofs(project, every=6)
    run = project.train("run", "rewards=math", "data.holdout=0", "steps=4")
    assert "Dropped 4 of 19 training prompts that no reward can score" in capsys.readouterr().out
    assert {row["prompt"] for row in run.samples} == {f"{number}?" for number in range(19) if number % 6}


def test_the_terminal_shows_the_share_and_the_cause_of_skipped_responses(project, capsys):
    run = project.train("run", "steps=1", "scoring.skip_truncated=true", "rollout.max_new_tokens=2")
    skipped = [row for row in run.samples if row["reward"] is None]
    printed = capsys.readouterr().out
    assert len(skipped) > 10 and all("truncated" in row["unscored_because"] for row in skipped)
    assert f"unscored {len(skipped) / 20:.0%}" in printed
    assert f"{len(skipped)} x truncated, with scoring.skip_truncated on" in printed


def test_the_terminal_shows_the_share_and_the_cause_when_workers_die(project, capsys):
    (project.folder / "dying.py").write_text("import os\ndef score(answer): return os._exit(1) if answer == 7 else 1")
    project.train(
        "run", "rewards=dying.py:score", "scoring.workers=1", "rollout.prompts=19", "data.holdout=0", "steps=1"
    )
    printed = capsys.readouterr().out
    assert "unscored 5%" in printed and "4 x 'score': the reward's process died" in printed
