"""Runs against a real OpenEnv server on a local port."""

import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import talker
from projects import Project, assert_same_up_to_rounding, wait_for
from torchrun import free_port

import gspo_trainer

SETTINGS = """
defaults: [config.yaml]
environment: openenv
env_args: {{url: "http://127.0.0.1:{port}"}}
data: {{path: null}}
rewards: null
rollout: {{prompts: 2, group_size: 4, max_turns: 2, max_new_tokens: 32, max_episodes: 4}}
gspo: {{minibatches: 2}}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, talker.save(tmp_path / "model"))


@pytest.fixture
def restart():
    """A function that starts the server, in place of any that runs."""
    port, servers = free_port(), []

    def start(drop_every=0, wait=True):
        Path("game.yaml").write_text(SETTINGS.format(port=port))
        while servers:
            servers[-1].kill()
            servers.pop().wait()
        command = [sys.executable, Path(__file__).with_name("openenv_server.py"), port, str(drop_every)]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        wait_for(lambda: not wait or socket.socket().connect_ex(("127.0.0.1", int(port))) == 0, servers[-1])

    yield start
    servers[-1].kill()


def test_a_group_shares_its_game_and_a_capped_run_equals_an_uncapped_one(project, restart):
    restart()
    one_group = {"rollout.prompts": 1, "gspo.minibatches": 1}
    for name, cap in (("capped", 2), ("free", None)):
        gspo_trainer.run("game.yaml", one_group, {"output_dir": name, "rollout.max_episodes": cap})
    run = project.run("capped")
    assert run.samples == project.run("free").samples
    assert {row["reward"] for row in run.samples} == {0, 1} and run.metrics[-1]["episodes/unlike_share"] == 0
    if not any(row.get("episodes/retries") for name in ("capped", "free") for row in project.run(name).metrics):
        assert_same_up_to_rounding(run, project.run("free"))


def test_200_steps_outlast_dropped_sessions_and_a_restart_with_flat_memory_and_threads(project, restart):
    restart(drop_every=10)
    sizes = {}

    def on_step(row):
        sizes[row["step"]] = psutil.Process().memory_info().rss, threading.active_count(), psutil.Process().num_fds()
        if row["step"] == 100:
            restart(drop_every=10, wait=False)

    metrics = gspo_trainer.run("game.yaml", {"steps": 200, "output_dir": "run"}, on_step=on_step).metrics[1:]
    print({step: sizes[step] for step in (20, 60, 110, 199)})
    assert len(metrics) == 200 and sum(row["episodes/retries"] for row in metrics) / 200 > 0.09
    assert sum(row["episodes/failed_share"] for row in metrics) / 200 < 0.01
    early, late = (
        [max(sizes[step][kind] for step in steps) for kind in range(3)] for steps in (range(60, 90), range(170, 200))
    )
    assert late[0] < 1.05 * early[0] and late[1] <= early[1] + 4 and late[2] <= early[2] + 4


def test_a_wrong_field_stops_the_run_with_the_servers_error(project, restart):
    restart()
    with pytest.raises(gspo_trainer.UserError, match="VALIDATION_ERROR"):
        gspo_trainer.run("game.yaml", {"env_args.action": "move", "output_dir": "run"})
