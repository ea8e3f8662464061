"""Damaged files, changed inputs, closed terminals and full disks."""

import json
import os
import pty
import resource
import shlex
import signal
import subprocess
import sys

import pytest
import torch
from projects import DEADLINE_SECONDS, ON_CPU, TENSORS, assert_identical, output_of, wait_for
from safetensors.torch import load_file

from gspo_trainer.cli.commands import eval_command, export_command, train_command

HANGING = """
import pathlib, time
from concurrent.futures import ThreadPoolExecutor

def hang():
    pathlib.Path("hanging").touch()
    time.sleep(10_000)

def in_a_worker(completion, step):
    return hang() if step == 2 else len(completion)

def in_threads(completions, trainer_state):
    if trainer_state.global_step == 1:
        with ThreadPoolExecutor(1) as threads:
            threads.submit(hang).result()
    return list(map(len, completions))
"""


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("file", [TENSORS, "state.json", "config.yaml"])
def test_a_damaged_checkpoint_gives_way_to_the_newest_sound_one(project, capsys, file):
    settings = ["checkpoint.every=1", "eval.every=1", "checkpoint.best=null"]
    run = project.train("run", *settings)
    zero_second_half(run.path / "checkpoints" / "step-3" / file)
    capsys.readouterr()
    project.train("run", *settings, "steps=4")
    printed = capsys.readouterr().out
    assert f"step-3 is damaged: {file}" in printed and "resuming after step 2" in printed
    assert "kept as damaged-step-3" in printed
    assert run.checkpoints == ["damaged-step-3", "step-3", "step-4"]
    assert_identical(run, project.reference(*settings, "steps=4"))


def test_a_damaged_checkpoint_is_never_exported_or_scored(project, capsys):
    run = project.train("run", "checkpoint.every=1")
    zero_second_half(run.path / "checkpoints" / "step-3" / TENSORS)
    for command, arguments in ((export_command, ["out"]), (eval_command, [])):
        with pytest.raises(SystemExit, match="2"):
            command(["run/checkpoints/step-3", *arguments])
        assert "does not match its checksum. If the run has another checkpoint" in capsys.readouterr().err
    export_command(["run", "out"])
    assert "Using step-2" in capsys.readouterr().err
    assert json.loads((project.folder / "out/gspo.json").read_text())["step"] == 2


def test_damaged_logs_do_not_cost_the_model(project, capsys):
    run = project.train("run", "steps=2")
    metrics = run.path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-50])
    zero_second_half(run.path / "eval_samples.jsonl")
    (run.path / "samples.jsonl").unlink()
    (run.path / "samples.jsonl").mkdir()
    project.train("run", "steps=4")
    printed = capsys.readouterr().out
    assert "metrics.jsonl is shorter" in printed and "this log will lack rows" in printed
    assert [row["step"] for row in run.metrics] == [0, 1, 3, 4]
    torch.testing.assert_close(run.weights, project.train("whole", "steps=4").weights, rtol=0, atol=0)


def test_changed_answers_or_code_are_refused_and_other_line_endings_are_not(project, capsys):
    project.train("run", "steps=1")
    data, rewards = project.folder / "data.jsonl", project.folder / "rewards.py"
    data.write_bytes(data.read_bytes().replace(b"\n", b"\r\n"))
    rewards.write_bytes(rewards.read_bytes().replace(b"\n", b"\r\n"))
    project.train("run", "steps=2")
    assert "has changed" not in capsys.readouterr().out

    data.write_text(data.read_text().replace('"answer": 1', '"answer": 91'))
    rewards.write_text(rewards.read_text() + "\nLIMIT = 3\n")
    assert project.exit_status("run") == 2
    assert "The answers or other columns in data.path have changed" in capsys.readouterr().err
    assert project.exit_status("run", "checkpoint.allow_changes=[data.path]") == 2
    assert "The code of 'mixed', or a file that it imports, has changed" in capsys.readouterr().err
    assert project.train("run", "checkpoint.allow_changes=[data.path,rewards]").metrics[-1]["step"] == 3
    assert "cannot be compared" in capsys.readouterr().out


def test_a_checkpoint_or_a_damaged_export_given_as_the_model_is_named(project, capsys):
    run = project.train("run", "steps=1")
    assert project.exit_status("branch", "model.name=run/checkpoints/step-1") == 2
    assert "is a checkpoint. Write it as a model first: gspo-export" in capsys.readouterr().err
    os.truncate(run.path / "final/model.safetensors", 1000)
    with pytest.raises(SystemExit, match="2"):
        eval_command(["run"])
    assert "weights are damaged" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [0, 2])
def test_another_output_dir_starts_over_and_the_printed_command_branches(project, capsys, lora):
    first = project.train("a", f"lora.rank={lora}")
    train_command(["a", "optim.lr=0", "steps=1", "output_dir=b"])
    notice = capsys.readouterr().err
    assert "starts again from the base model" in notice
    torch.testing.assert_close(project.run("b").weights, load_file(f"{project.model}/model.safetensors"))
    train_command(shlex.split(notice.partition("  gspo-train ")[2]))
    assert "starts again" not in capsys.readouterr().err
    torch.testing.assert_close(project.run("b-branch").weights, first.weights, rtol=0, atol=0)


def test_a_full_disk_at_start_up_is_a_message(project, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (0, 1200):  # the data's cache fails, and then the run's config
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            status = project.exit_status("run")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status in (1, 2) and "too large" in capsys.readouterr().err
    assert project.train("run").checkpoints == ["step-3"]


def test_sigterm_saves_while_a_reward_hangs_in_threads(project):
    (project.folder / "hanging.py").write_text(HANGING)
    process = project.start("run", "rewards=hanging.py:in_threads", "scoring.timeout=1e9")
    wait_for((project.folder / "hanging").exists, process)
    process.terminate()
    assert "Saved step 1." in output_of(process, 128 + signal.SIGTERM)


def test_a_closed_terminal_saves_while_a_worker_hangs(project):
    (project.folder / "hanging.py").write_text(HANGING)
    settings = ["rewards=hanging.py:in_a_worker", "scoring.timeout=1e9", "scoring.workers=1"]
    terminal, far_end = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "gspo_trainer", *project.arguments("run", *settings)],
        env=os.environ | ON_CPU | {"HF_DATASETS_CACHE": str(project.folder / "cache"), "TERM": "xterm"},
        stdout=far_end,
        stderr=far_end,
    )
    os.close(far_end)
    try:
        while not (project.folder / "hanging").exists():
            os.read(terminal, 1 << 16)  # the live view writes several times a second
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert process.wait(timeout=DEADLINE_SECONDS) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert project.run("run").checkpoints == ["step-1"]
