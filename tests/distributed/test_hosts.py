"""The documented launches across machines, on two hosts that are namespaces of this one."""

import json
import os
import shlex
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import hosts
import pytest
import tiny
from projects import assert_same_up_to_rounding, output_of

from gspo_trainer.cli.files import CONFIGS

SBATCH = Path(__file__).parents[2] / "scripts" / "slurm.sbatch"
AUTO = "distributed.processes=auto"
FSDP = "distributed.strategy=fsdp"
TO_BE_KILLED = ["rewards=rewards.py:signalling", "optim.name=adamw", "optim.lr=1e-4", "optim.eps=1e-3", "steps=4"]
# In place of gspo-train. Starting a rank takes longer than a tiny run, so one start serves all the runs.
SEVERAL_RUNS = """
import json, sys
from gspo_trainer.cli.commands import train_command
from gspo_trainer.jobs import training

training.SHARED_FOLDER_SECONDS = 1
for name, settings in json.loads(sys.argv[2]).items():
    print("\\nRUN", name, flush=True)
    try:
        train_command(["config.yaml", sys.argv[1], *settings])
    except SystemExit as ended:
        print("status", ended.code, flush=True)
"""


@pytest.fixture
def two_hosts(project, monkeypatch):
    if reason := hosts.why_unavailable():
        pytest.skip(reason)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with ExitStack() as cleanup:
        pair = [cleanup.enter_context(closing(hosts.Host(name, project.folder))) for name in hosts.ADDRESSES]
        hosts.connect(*pair)
        yield pair


def under_slurm(project, machines, runs, **environment):
    """Run the batch script with one task on each host. Returns, for each host, what it printed for each run.

    Slurm's two commands are stand-ins. Unlike the real srun, this one leaves a task to notice that another has died.
    """
    tasks = [
        f'{shlex.join(host.shell)} SLURM_PROCID={rank} SLURM_LOCALID=0 "$@" >{host.name}.out 2>&1 &'
        for rank, host in enumerate(machines)
    ]
    programs = {
        "scontrol": "\n".join(f"echo {host.name}" for host in machines),
        "srun": "\n".join(["shift", *tasks, "wait"]),
        "train": f'exec {shlex.join([sys.executable, "-u", "-c", SEVERAL_RUNS])} "$@"',
    }
    commands = project.folder / "bin"
    commands.mkdir()
    for name, text in programs.items():
        (commands / name).write_text(f"#!/bin/sh\n{text}\n")
        (commands / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "east,west", "SLURM_NTASKS": "2", "SLURM_JOB_NUM_NODES": "2"}
    job |= {"PATH": f"{commands}:{os.environ['PATH']}", "GSPO_TRAIN": "train"}
    output_of(project.start_command(["bash", str(SBATCH), json.dumps(runs)], **job, **environment))
    outputs = [(project.folder / f"{host.name}.out").read_text() for host in machines]
    print(*outputs, sep="\n")
    return [dict(part.partition("\n")[::2] for part in output.split("\nRUN ")[1:]) for output in outputs]


def under_accelerate(project, machines, *arguments):
    """The command in multi_node.yaml, on each host. Returns what each printed."""
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launcher += [f"--config_file={CONFIGS}/accelerate/multi_node.yaml", f"--main_process_ip={machines[0].address}"]
    started = [
        project.start_command([*host.shell, *launcher, f"--machine_rank={rank}", "-m", "gspo_trainer", *arguments])
        for rank, host in enumerate(machines)
    ]
    return list(map(output_of, started))


def test_two_hosts_give_the_one_rank_run_or_say_why_not(project, two_hosts):
    east, west = two_hosts
    begun = project.train("begun", "steps=1")
    for host in two_hosts:
        shutil.copytree(begun.path, host.disk / "copied")
        shutil.copytree(project.model, host.disk / "model")
        shutil.copy(project.folder / "data.jsonl", host.disk)
        (host.disk / "other.jsonl").write_text((host.disk / "data.jsonl").read_text().replace("say", host.name))
        tiny.save(host.disk / "other-model", initializer_range=0.1 if host is east else 0.2)
    refused = {
        "unshared": (["output_dir=local/run"], "west cannot see what east writes in "),
        "copied": (["output_dir=local/copied"], "All machines must share output_dir"),
        "other data": (["output_dir=data", "data.path=local/other.jsonl"], "data.path differs between east and west"),
        "other model": (["output_dir=model", "model.name=local/other-model"], "model.name differs between east and"),
    }
    runs = {
        "ddp": ["data.path=local/data.jsonl", "model.name=local/model"],
        "fsdp": [FSDP, "output_dir=null", "wandb.project=tests", "wandb.mode=offline"],
        **{name: settings for name, (settings, _) in refused.items()},
        "killed": [*TO_BE_KILLED, FSDP, "output_dir=killed", "checkpoint.every=1"],
    }
    runs = {name: [AUTO, *settings] for name, settings in runs.items()}
    first, second = under_slurm(project, [east, west], runs, SIGNAL_AT="4 SIGKILL 0 1")

    assert "2 ranks with DDP" in first["ddp"] and "2 ranks with FSDP" in first["fsdp"] and "step" not in second["ddp"]
    (unnamed,) = project.folder.glob("runs/config-*")
    assert len(list(unnamed.glob("wandb/offline-run-*"))) == 1
    for folder in ("runs/slurm-7", unnamed):
        assert_same_up_to_rounding(project.run(folder), project.reference())
    assert all(list(host.disk.glob("home/**/*.arrow")) for host in two_hosts)

    for name, (_, cause) in refused.items():
        for output in (first[name], second[name]):
            assert cause in output and "status 2" in output and "/3" not in output.replace(str(project.folder), "")

    assert "Lost contact with another rank" in first["killed"] and "status 1" in first["killed"]
    assert project.run("killed").metrics[-1]["step"] == 3
    # The job comes back with the other host first.
    resumed, _ = under_accelerate(project, [west, east], "killed")
    assert "2 ranks with FSDP" in resumed and "resuming after step" in resumed
    assert_same_up_to_rounding(project.run("killed"), project.train("one", *TO_BE_KILLED))
