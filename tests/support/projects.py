"""A user's folder with a config, data and rewards, and the ways to run the commands in it."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file

from gspo_trainer.cli.commands import train_command

REWARDS = '''
import os
import signal
import time
import zlib


def vowels(completion):
    return sum(map(completion.count, "aeiou")) / max(len(completion), 1)


def mixed(completion, answer):
    """Every third prompt gives a flat group."""
    return 0.35 if answer % 3 == 0 else zlib.crc32(completion.encode()) % 3


def signalling(completions, answer, trainer_state):
    """`mixed`, but it sends the trainer a signal where the environment says: "STEP SIGNAL RESPONSES [RANK]"."""
    step, name, responses, *rank = os.environ.get("SIGNAL_AT", "0 - 0").split()
    here = trainer_state.global_step + 1 == int(step) and int(responses) in (0, len(completions))
    if here and rank in ([], [os.environ.get("RANK")]):
        if name == "raise":
            raise ValueError("the first cause")
        if name == "sleep":
            time.sleep(15)
        elif name == "Ctrl-C":  # a terminal signals the whole process group
            os.killpg(0, signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.Signals[name])
    return [mixed(*pair) for pair in zip(completions, answer)]
'''
CONFIG = """
steps: 3
rewards: rewards.py:mixed
model: {{name: {model}, precision: fp32}}
data: {{path: data.jsonl, holdout: 3}}
rollout: {{prompts: 5, group_size: 4, max_new_tokens: 12}}
optim: {{name: sgd, lr: 0.02}}
scoring: {{workers: 0}}
distributed: {{processes: 1}}
log: {{sample_groups: -1, report: false}}
"""
TENSORS = "shard-00001-model-00001-of-00001.safetensors"  # all of a tiny checkpoint from one rank
DEADLINE_SECONDS = 900
# On the CPU, so that any number of ranks can start on any machine.
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
_references = {}


class Project:
    """16 training prompts at 5 a step, so that an epoch ends inside step 4."""

    def __init__(self, folder, model):
        self.folder, self.model = Path(folder), model
        rows = [{"prompt": f"{'say ' * (number % 4)}{number}?", "answer": number} for number in range(19)]
        (self.folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (self.folder / "rewards.py").write_text(REWARDS)
        (self.folder / "config.yaml").write_text(CONFIG.format(model=model))
        datasets.config.HF_DATASETS_CACHE = self.folder / "cache"

    def write_reports(self):
        """As a user's run does. Drawing the charts takes as long as a tiny run, so most tests do without."""
        config = self.folder / "config.yaml"
        config.write_text(config.read_text().replace(", report: false", ""))
        return self

    def arguments(self, name, *overrides):
        return [str(self.folder / "config.yaml"), f"output_dir={self.folder / name}", *overrides]

    def train(self, name, *overrides):
        train_command(self.arguments(name, *overrides))
        return Run(self.folder / name)

    def reference(self, *overrides):
        """A run to compare with, and only to read. Tests with the same files and settings share one."""
        key = *((self.folder / name).read_text() for name in ("config.yaml", "data.jsonl", "rewards.py")), *overrides
        if key not in _references:
            _references[key] = self.train(f"reference-{len(_references)}", *overrides)
        return _references[key]

    def exit_status(self, name, *overrides):
        with pytest.raises(SystemExit) as stopped:
            self.train(name, *overrides)
        return stopped.value.code

    def start(self, name, *overrides, **environment):
        return self.start_command(
            [sys.executable, "-m", "gspo_trainer", *self.arguments(name, *overrides)], **environment
        )

    def start_command(self, command, **environment):
        """In a process of its own, with both output streams in `stdout`."""
        return subprocess.Popen(
            command,
            env=os.environ | ON_CPU | {"HF_DATASETS_CACHE": str(self.folder / "cache")} | environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, name):
        return Run(self.folder / name)


def output_of(process, status=0):
    try:
        output = process.communicate(timeout=DEADLINE_SECONDS)[0]
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Run:
    def __init__(self, path):
        self.path = Path(path)

    def rows(self, log):
        return [json.loads(line) for line in (self.path / f"{log}.jsonl").read_text().splitlines()]

    @property
    def samples(self):
        return self.rows("samples")

    @property
    def metrics(self):
        """Without those that vary from one run to the next."""
        varying = ("time/", "speed/", "memory/")
        return [
            {key: value for key, value in row.items() if not key.startswith(varying)} for row in self.rows("metrics")
        ]

    @property
    def weights(self):
        return load_file(self.path / "final" / "model.safetensors")

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.path / "checkpoints").iterdir())


def grouped(rows, key):
    return [list(members) for _, members in groupby(rows, itemgetter(key))]


def present(row):
    return {name: value for name, value in row.items() if value is not None}


def assert_identical(run, expected):
    assert run.samples == expected.samples
    assert run.metrics == expected.metrics
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)


def assert_same_up_to_rounding(run, expected):
    assert run.samples == expected.samples
    assert_same_metrics_and_weights(run, expected)


def assert_same_metrics_and_weights(run, expected, new_metrics=()):
    for row, expected_row in zip(run.metrics, expected.metrics, strict=True):
        row = {name: value for name, value in row.items() if name in expected_row or name not in new_metrics}
        assert present(row) == pytest.approx(present(expected_row), rel=1e-4, abs=1e-5)
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=2e-6)
