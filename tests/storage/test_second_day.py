"""The best checkpoint, branches, and other forms of export."""

import hashlib
import re
import shutil
from pathlib import Path

import oracle
import peft
import pytest
import tiny
import torch
from projects import Run, assert_identical, grouped
from safetensors.torch import load_file

from gspo_trainer.cli.commands import eval_command, export_command, train_command

ADAM = "optim.name=adamw", "optim.lr=1e-3", "checkpoint.every=1", "checkpoint.keep=null"
PEAK = "rewards=[rewards.py:mixed,{fn:'peak.py:peak',weight:0}]", "eval.every=1", "checkpoint.keep=1"


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_the_best_checkpoint_is_kept_and_exported_also_when_the_run_is_extended(project, capsys):
    Path("peak.py").write_text("def peak(completion, step): return [2.5, 1, 3, 3, 2, 4, 0][step]")
    run = project.train("run", *PEAK, "steps=4", "checkpoint.best=eval/rewards/peak")
    assert run.checkpoints == ["step-2", "step-4"] and "(step 2, eval/rewards/peak 3.000)" in capsys.readouterr().out
    two_steps = project.train("two", *PEAK, "steps=2", "checkpoint.best=-eval/rewards/peak")
    assert two_steps.checkpoints == ["step-1", "step-2"]
    torch.testing.assert_close(load_file("run/best/model.safetensors"), two_steps.weights, rtol=0, atol=0)
    train_command(["run", "steps=6"])
    assert run.checkpoints == ["step-5", "step-6"] and '"step": 5' in Path("run/best/gspo.json").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("checkpoint.best=reward", "takes a held-out metric"),
        ("checkpoint.best=eval/rewrd", "Did you mean 'eval/reward'"),
        ("checkpoint.best=eval/reward data.holdout=0", "needs held-out prompts"),
    ],
)
def test_a_wrong_best_metric_is_refused_before_the_first_step(project, capsys, settings, message):
    assert project.exit_status("run", *settings.split()) == 2
    assert message in capsys.readouterr().err and not list(project.folder.glob("run/checkpoints/*"))


def test_a_branch_has_the_optimizer_and_the_place_in_the_data_and_leaves_the_first_run_alone(project, capsys):
    first = project.train("first", *ADAM, "gspo.kl_coef=0.1")
    assert first.checkpoints == ["step-1", "step-2", "step-3"]
    before = digests(first.path)
    train_command(["first/checkpoints/step-1", "output_dir=same"])
    assert_identical(Run("same"), first)

    slower = ["first/checkpoints/step-1", "output_dir=slower", "optim.lr=1e-5", "rollout.prompts=4"]
    train_command([*slower, "steps=2"])
    train_command(slower)
    branch = Run("slower")
    assert [row["optim/lr"] for row in branch.metrics[1:]] == [1e-3, 1e-5, 1e-5]
    rows, first_rows = ([group[0]["row"] for group in grouped(run.samples, "group")] for run in (branch, first))
    assert rows == first_rows[:13]
    train_command(["slower/checkpoints/step-1", "output_dir=twig", "steps=3"])
    assert Run("twig").samples == branch.samples
    assert digests(first.path) == before

    for arguments, message in [
        (["output_dir=first"], "outside it"),
        (["output_dir=new", "steps=2"], "steps must be larger"),
        (["output_dir=new", "lora.rank=2"], "lora.rank cannot change"),
        (["output_dir=slower"], "not this branch"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            train_command(["first/checkpoints/step-2", *arguments])
        assert message in capsys.readouterr().err
    assert digests(first.path) == before and not Path("new").exists()
    shutil.rmtree("first")
    train_command(["slower", "steps=4"])


def test_a_branch_that_was_killed_while_it_was_set_up_is_set_up_again(project):
    first = project.train("first", *ADAM)
    train_command(["first/checkpoints/step-2", "output_dir=branch"])
    shutil.rmtree("branch/final")
    Path("branch/config.yaml").unlink()
    train_command(["first/checkpoints/step-2", "output_dir=branch"])
    assert_identical(Run("branch"), first)


def test_a_bf16_export_says_how_much_of_the_update_it_loses(project, capsys):
    model = tiny.save("half", dtype=torch.bfloat16)
    run = project.train("run", f"model.name={model}", "optim.name=adamw", "optim.lr=1e-5")
    export_command(["run/final", "rounded", "--dtype", "bf16"])
    start, rounded = load_file("half/model.safetensors"), load_file("rounded/model.safetensors")
    torch.testing.assert_close(rounded, {name: each.bfloat16() for name, each in run.weights.items()}, rtol=0, atol=0)
    changed, kept = (sum((each[name] != start[name]).sum() for name in start) for each in (run.weights, rounded))
    said = int(re.search(r"puts (\d+)%", capsys.readouterr().out)[1])
    assert 0 < said == round(100 * (1 - kept / changed).item()) < 100
    assert "The weights are bf16" in Path("rounded/README.md").read_text()
    with pytest.raises(SystemExit, match="2"):
        export_command(["run", "adapter", "--adapter-only"])
    assert "has no adapter" in capsys.readouterr().err


def test_the_adapter_alone_opens_with_peft_and_scores_as_its_run(project, capsys):
    run = project.train("run", "lora.rank=2", "optim.lr=0.5")
    export_command(["run", "adapter", "--adapter-only"])
    merged = peft.PeftModel.from_pretrained(oracle.load(project.model), "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), run.weights)
    assert not list(Path("adapter").glob("model*"))
    eval_command(["run", "adapter", "eval.samples=4"])
    assert "+0.000 +/- 0.000" in capsys.readouterr().out
