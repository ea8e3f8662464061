import json
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import tiny
import torch
from projects import DEADLINE_SECONDS, TENSORS, assert_identical
from safetensors.torch import load_file

from gspo_trainer.cli.commands import export_command, train_command
from gspo_trainer.storage import checkpoints
from gspo_trainer.storage.run_folder import RunFolder

ADAMW = ("optim.name=adamw", "optim.lr=1e-3")
SIGNALLING = ("rewards=rewards.py:signalling", *ADAMW, "steps=6")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("settings", ["gspo.kl_coef=0.5", "gspo.kl_coef=0.5 lora.rank=4", "model.precision=fp16"])
def test_three_steps_and_three_more_equal_six(project, settings):
    settings = [*ADAMW, "eval.every=3", *settings.split()]
    first_half = project.train("split", "steps=3", *settings).weights
    assert_identical(project.train("split", "steps=6", *settings), project.train("whole", "steps=6", *settings))
    torch.testing.assert_close(load_file("split/final-step-3/model.safetensors"), first_half, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("moment", "saved"),
    [
        ("3 SIGTERM 20", "step-2"),
        ("3 SIGINT 20", "step-2"),
        ("3 SIGHUP 20", "step-2"),
        ("4 SIGTERM 3", "step-4"),
        ("6 SIGTERM 3", "step-4 step-6"),  # the first is the best so far
    ],
    ids=["SIGTERM", "Ctrl-C", "SIGHUP", "while evaluating", "in the last evaluation"],
)
def test_a_signal_saves_and_the_printed_command_continues(project, monkeypatch, capsys, moment, saved):
    settings = [*SIGNALLING, "eval.every=4", "optim.schedule=cosine", "optim.warmup_steps=2"]
    whole = project.reference(*settings)
    monkeypatch.setenv("SIGNAL_AT", moment)
    assert project.exit_status("stopped", *settings) == 128 + signal.Signals[moment.split()[1]]
    assert project.run("stopped").checkpoints == saved.split()
    monkeypatch.delenv("SIGNAL_AT")
    train_command(capsys.readouterr().err.partition("To continue: gspo-train")[2].split())
    assert_identical(project.run("stopped"), whole)
    assert project.run("stopped").rows("eval_samples") == whole.rows("eval_samples")


@pytest.mark.parametrize(("moment", "saved"), [("4 raise 20", 3), ("6 raise 3", 6)], ids=["training", "evaluating"])
def test_a_failing_reward_costs_no_finished_step(project, monkeypatch, capsys, moment, saved):
    monkeypatch.setenv("SIGNAL_AT", moment)
    assert project.exit_status("failed", *SIGNALLING) == 2
    message = capsys.readouterr().err
    assert "the first cause" in message and f"Saved step {saved}." in message
    monkeypatch.delenv("SIGNAL_AT")
    assert_identical(project.train("failed", *SIGNALLING), project.reference(*SIGNALLING))


def test_a_run_whose_output_nobody_reads_any_more_still_saves(project):
    process = project.start("run", *SIGNALLING, SIGNAL_AT="3 SIGTERM 0")
    process.stdout.close()
    assert process.wait(timeout=DEADLINE_SECONDS) == 128 + signal.SIGTERM
    assert project.run("run").checkpoints == ["step-2"]


def test_a_change_to_fp16_starts_loss_scaling_and_the_permission_is_not_kept(project, capsys):
    project.train("run", "steps=1", "model.precision=bf16")
    run = project.train("run", "steps=2", "model.precision=fp16", "checkpoint.allow_changes=[model.precision]")
    assert run.metrics[1]["optim/loss_scale"] == 1 and run.metrics[2]["optim/loss_scale"] > 1000
    with pytest.raises(SystemExit, match="2"):
        train_command(["run", "steps=3", "model.precision=fp32"])
    assert "model.precision: 'fp16' -> 'fp32'" in capsys.readouterr().err


@pytest.mark.quick
def test_rows_after_the_checkpoint_are_neither_lost_nor_doubled(project, monkeypatch):
    settings = [*SIGNALLING, "checkpoint.every=2"]
    monkeypatch.setenv("SIGNAL_AT", "4 raise 0")
    assert project.exit_status("failed", *settings) == 2
    monkeypatch.delenv("SIGNAL_AT")
    shutil.rmtree("failed/checkpoints/step-3")  # as a crash would have left it
    with (project.folder / "failed" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    shutil.move("failed", "moved")
    train_command(["moved"])
    assert_identical(project.run("moved"), project.reference(*SIGNALLING))
    assert project.run("moved").checkpoints == ["step-4", "step-6"]


def test_a_full_disk_during_a_save_leaves_the_earlier_checkpoint(project, capsys):
    settings = [*ADAMW, "checkpoint.every=1", "checkpoint.keep=1", "eval.every=1"]
    run = project.train("run", "steps=1", *settings)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # the logs fit, and a checkpoint does not
    try:
        assert project.exit_status("run", *settings) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot save" in capsys.readouterr().err
    assert run.checkpoints == ["step-1"]
    assert_identical(project.train("run", *settings), project.train("whole", *settings))


def test_a_finished_run_is_left_alone(project, capsys):
    before = files(project.train("run").path)
    for steps in (3, 2):
        assert files(project.train("run", f"steps={steps}").path) == before
        assert "finished at step 3" in capsys.readouterr().out
    shutil.rmtree("run/checkpoints")
    assert project.exit_status("run", "steps=4") == 2
    assert "cannot be extended" in capsys.readouterr().err


def test_a_foreign_folder_is_left_alone(project, capsys):
    (project.folder / "notes").mkdir()
    (project.folder / "notes" / "config.yaml").write_text("mine")
    assert project.exit_status("notes") == project.exit_status("notes/config.yaml") == 2
    assert "is not a run" in capsys.readouterr().err
    assert list(files(project.folder / "notes").values()) == [b"mine"]


def test_two_runs_cannot_write_one_folder(project, capsys):
    with RunFolder(project.folder / "run").claimed(pytest.fail):
        assert project.exit_status("run") == 2
    assert "Another run is writing" in capsys.readouterr().err
    assert project.train("run").checkpoints == ["step-3"]


def test_a_changed_setting_is_refused_by_name_unless_allowed(project, capsys):
    before = files(project.train("run").path)
    changes = ["steps=4", "optim.lr=0.01", "optim.name=adamw", "seed=1", "optim.micro_batch_tokens=64"]
    assert project.exit_status("run", *changes) == 2
    message = capsys.readouterr().err
    assert "optim.lr: 0.02 -> 0.01" in message and "seed: 0 -> 1" in message and "micro_batch" not in message
    assert files(project.folder / "run") == before
    run = project.train("run", *changes, "checkpoint.allow_changes=[optim,seed]")
    assert [row["optim/lr"] for row in run.metrics[1:]] == [0.02, 0.02, 0.02, 0.01]


def test_a_run_that_failed_before_its_first_step_may_be_corrected(project):
    assert project.exit_status("run", "lora.rank=2", "lora.targets=[nothing]") == 2
    assert project.train("run", "lora.rank=2").checkpoints == ["step-3"]


def test_changed_data_or_starting_weights_are_refused(project, capsys):
    settings = [f"model.name={tiny.save(project.folder / 'base')}", "lora.rank=2"]
    project.train("run", *settings)
    with (project.folder / "data.jsonl").open("a") as data:
        data.write('{"prompt": "new", "answer": 1}\n')
    assert project.exit_status("run", "steps=4", *settings) == 2
    assert "data.path holds has changed" in capsys.readouterr().err
    tiny.save(project.folder / "base", initializer_range=0.2)
    assert project.exit_status("run", "steps=4", *settings) == 2
    assert "model.name holds has changed" in capsys.readouterr().err


def test_a_damaged_or_newer_checkpoint_is_named(project, capsys):
    checkpoint = project.train("run").path / "checkpoints" / "step-3"
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".yaml", ".safetensors"}
    part, state = checkpoint / TENSORS, checkpoint / "state.json"
    part.write_bytes(part.read_bytes()[:-10])
    assert project.exit_status("run", "steps=4") == 2
    assert "step-3 is damaged" in capsys.readouterr().err
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert project.exit_status("run", "steps=4") == 2
    assert "format version 99" in capsys.readouterr().err


def test_any_checkpoint_can_be_exported(project, capsys):
    project.train("run", "checkpoint.every=2")
    export_command(["run/checkpoints/step-2", "models/exported"])
    exported = load_file("models/exported/model.safetensors")
    torch.testing.assert_close(exported, project.train("short", "steps=2").weights, rtol=0, atol=0)
    with pytest.raises(SystemExit, match="2"):
        export_command(["run", "models/exported"])
    assert "exists already" in capsys.readouterr().err


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(project, monkeypatch):
    source = "def score(completion, step):\n    open(f'at-{step}', 'w').close()\n    return len(completion)"
    Path("later.py").write_text(source)
    settings = "rewards=later.py:score", "checkpoint.every=2", "steps=4", "eval.max_prompts=0", "optim.name=adamw"
    write_rows = checkpoints.write_rows

    def on_a_slow_disk(*arguments):
        for _ in range(6000):
            if Path("at-4").exists():
                return write_rows(*arguments)
            time.sleep(0.01)
        raise OSError("training did not go on")

    monkeypatch.setattr(checkpoints, "write_rows", on_a_slow_disk)
    runs = [project.train(name, *settings, f"checkpoint.background={name}") for name in ("true", "false")]
    behind, at_once = (load_file(run.path / "checkpoints" / "step-2" / TENSORS) for run in runs)
    torch.testing.assert_close(behind, at_once, rtol=0, atol=0)
