"""What a run says of itself at the end, in the terminal and in its report."""

import json
import random
from pathlib import Path
from statistics import fmean

import pytest

from gspo_trainer.cli.commands import train_command
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.verdict import change_of_the_best, outcome_of

SCRIPTED = "rewards=[rewards.py:mixed,{fn:'scripted.py:level',weight:100}]", "data.holdout=8", "eval.every=1"


def train_with_levels(project, levels, *settings):
    Path("scripted.py").write_text(f"def level(completion, step): return {levels}[step]")
    return project.train("run", *SCRIPTED, f"steps={len(levels) - 1}", *settings)


@pytest.mark.parametrize(
    ("differences", "outcome"),
    [
        ([1] * 5 + [0] * 100, "better"),
        ([-1] * 30 + [1] * 10, "worse"),
        ([1, 1], "not distinguishable"),
        ([0] * 9, "not distinguishable"),
        ([1] * 12 + [-1] * 6, "not distinguishable"),
    ],
)
def test_an_outcome_needs_more_than_two_standard_errors(differences, outcome):
    assert outcome_of(differences) == outcome


def test_picking_among_equal_models_gains_nothing(tmp_path):
    draws, naive, honest, better = random.Random(0), [], [], 0
    for _ in range(100):
        rewards = [{f":{prompt}": float(draws.random() < 0.5) for prompt in range(60)} for _ in range(12)]
        rows = [{"step": step, "eval/reward": 0, "setup": "", "rewards": each} for step, each in enumerate(rewards)]
        for log in ("metrics", "eval_rewards"):
            (tmp_path / f"{log}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        naive.append(max(fmean(each.values()) for each in rewards) - fmean(rewards[0].values()))
        honest.append(change_of_the_best(RunFolder(tmp_path)).mean)
        better += outcome_of([rewards[-1][key] - rewards[0][key] for key in rewards[0]]) == "better"
    assert fmean(naive) > 0.08 and abs(fmean(honest)) < 0.025 and better <= 7


def test_a_run_that_only_got_worse_says_so_and_offers_no_best(project, capsys):
    run = train_with_levels(project.write_reports(), [3, 2, 1], "optim.lr=5", "eval.pass_reward=level")
    lines = capsys.readouterr().out.splitlines()
    assert not (run.path / "best").exists() and any("No step beat the starting model" in line for line in lines)
    (headline,) = [line for line in lines[-4:] if line.startswith("Verdict: worse.")]
    assert "Of 8 prompts, 0 got better and 8 worse" in headline and "optim.lr=auto" in lines[-1]
    assert any("'level' fell from 3.000" in line for line in lines[-3:])

    (warning,) = [row for row in run.rows("warnings") if "can break a model" in row["warning"]]
    page = (run.path / "report.html").read_text()
    assert warning["step"] == 1 and page.index(headline) < page.index(warning["warning"]) < page.index("<figure>")
    for part in ("Gradient norm", "Log of the ratio", "pass rate", "Expected answer", "level 3", "advantage +"):
        assert part in page


def test_the_best_step_is_kept_by_default_and_the_verdict_is_about_the_last(project, capsys):
    run = train_with_levels(project, [1, 5, 3, 2, 2], "checkpoint.every=1")
    output = capsys.readouterr().out
    assert run.checkpoints == ["step-1", "step-3", "step-4"] and '"step": 1' in Path("run/best/gspo.json").read_text()
    assert "Verdict: better" in output and "at step 4" in output and "highest of 5 evaluations is partly luck" in output


def test_the_starting_model_competes_in_a_branch_and_when_best_is_turned_on_later(project):
    train_with_levels(project, [3, 2, 1], "steps=1", "checkpoint.best=null")
    train_command(["run/checkpoints/step-1", "output_dir=branch", "steps=2", "checkpoint.best=auto"])
    train_command(["run", "steps=2", "checkpoint.best=auto"])
    assert not Path("branch/best").exists() and not Path("run/best").exists()


def test_collapsing_length_and_start_up_warnings_are_stored_once(project):
    settings = "rewards={fn:length,args:{soft_limit:0}}", "optim.name=adamw", "optim.lr=0.01", "data.eval_split=test"
    project.train("run", *settings, "steps=4")
    warnings = [row["warning"] for row in project.train("run", *settings, "steps=6").rows("warnings")]
    assert sum("has no splits" in each for each in warnings) == 1
    assert any("Responses have shrunk" in each for each in warnings)
