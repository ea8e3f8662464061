"""What `gspo-eval` saves, and how it and a sweep compare models."""

import json
import re
from pathlib import Path
from statistics import fmean, stdev

import pytest
from projects import Run, grouped

from gspo_trainer.cli.commands import eval_command, train_command
from gspo_trainer.cli.compose import compose

SAMPLED = "eval.samples=3", "rewards=rewards.py:vowels", "data.holdout=6"


def rewards_by_row(folder):
    return [fmean(row["reward"] for row in rows) for rows in grouped(Run(folder).rows("responses"), "row")]


def test_a_sweep_and_gspo_eval_give_the_paired_difference_and_one_page(project, capsys):
    project.write_reports()
    train_command(["config.yaml", *SAMPLED, "-m", "optim.lr=0,0.5", "output_dir=sweep"])
    swept = capsys.readouterr().out
    assert re.search(r"sweep/0 +optim.lr=0.0\n.*sweep/1 +optim.lr=0.5", swept)

    eval_command(["sweep", project.model, "eval.output=scored"])
    evaluated = capsys.readouterr().out
    first, second, base = (rewards_by_row(f"scored/{number}") for number in range(3))
    differences = [b - a for a, b in zip(first, second, strict=True)]
    expected = f"{fmean(differences):+.3f} +/- {stdev(differences) / 6**0.5:.3f}"
    assert base == first != second and len(Run("scored/1").rows("responses")) == 18
    assert swept.count(expected) == 3, "the second run's change, its verdict and its distance from the first agree"
    assert expected in evaluated and "+0.000 +/- 0.000" in evaluated
    for folder in ("sweep", "scored"):
        page = Path(folder, "comparison.html").read_text()
        assert expected in page and "<td>optim.lr</td>" in page and "Training reward" in page

    with pytest.raises(SystemExit, match="2"):
        eval_command(["sweep/0", "eval.output=scored"])
    assert "exists already" in capsys.readouterr().err


def test_a_sweep_says_when_its_runs_were_not_scored_alike_and_names_stay_text(project, capsys):
    project.write_reports()
    train_command(["config.yaml", "steps=1", "-m", "data.system_prompt='<script>','b'", "output_dir=sweep"])
    assert "depends on data.system_prompt" in capsys.readouterr().out
    assert "<script>" not in Path("sweep/comparison.html").read_text()


def test_a_sweep_over_a_config_group_names_its_options(project, capsys):
    train_command(["config.yaml", "steps=1", "-m", "algorithm=gspo,dapo", "output_dir=sweep"])
    assert re.search(r"(?m)^1 algorithm=dapo +\d", capsys.readouterr().out)


def test_metrics_from_before_a_change_of_the_evaluation_are_not_set_against_later_ones(project, capsys):
    run = project.train("run", "steps=2", "eval.every=1", "checkpoint.keep=1", "checkpoint.best=eval/length")
    capsys.readouterr()
    train_command(["run", "steps=4", "eval.max_new_tokens=1"])
    assert "after (from step 3); paired change" in capsys.readouterr().out
    assert run.checkpoints[0].startswith("earlier-best-step-") and run.checkpoints[1:] == ["step-3", "step-4"]
    assert "| Step 3 | Step 4 |" in (run.path / "final" / "README.md").read_text()


def test_other_data_is_scored_without_the_training_data_and_with_its_own_limit(project):
    project.train("run", "steps=1")
    Path("data.jsonl").unlink()
    Path("other.jsonl").write_text(json.dumps({"prompt": "new", "answer": 7}))
    Path("dict.py").write_text("def score(answer): return {'score': 1, 'twice': 2 * answer}")
    eval_command(["run", "data.eval_path=other.jsonl", "rewards=dict.py:score", "eval.max_new_tokens=2"])
    (folder,) = Path("runs").iterdir()
    (row,) = Run(folder).rows("responses")
    assert (row["row"], row["answer"], row["extras"]) == (0, 7, {"score/twice": 14})
    assert len(row["completion_ids"]) <= 2


def test_the_terminal_and_the_report_show_each_reward_by_itself(project, capsys):
    Path("two.py").write_text("def tidy(completion, step): return step\ndef right(completion): return 0")
    run = project.write_reports().train("run", "rewards=[two.py:tidy,two.py:right]")
    assert "reward 2.000 (tidy 2.000, right 0.000)" in capsys.readouterr().out
    assert re.findall(r"<figcaption>Reward: (\w+)", (run.path / "report.html").read_text()) == ["tidy", "right"]


def test_epochs_and_a_share_of_warm_up_become_steps(project, capsys):
    settings = "epochs=1.2", "optim.warmup_ratio=0.5", "eval.max_prompts=0"
    run = project.train("run", *settings)
    assert [row["optim/lr"] for row in run.metrics] == [0.01, 0.02, 0.02, 0.02]
    project.train("run", *settings)
    assert "finished at step 4" in capsys.readouterr().out


def test_steps_that_are_set_later_beat_epochs():
    base = {"model": {"name": "m"}, "data": {"path": "d"}, "rewards": "math", "epochs": 2}
    for stack, overrides, epochs in [([], [], 2), ([], ["steps=3"], None), ([{"steps": 3}], [], None)]:
        assert compose([base, *stack], overrides, [])[0].epochs == epochs
