"""Whole runs whose prompts share a long opening, in passes too small to hold it twice."""

import pytest
from projects import output_of
from replay import PLAIN, assert_replays
from torchrun import under_torchrun

from gspo_trainer.model.trunk import Trunk

OPENING = "say 1 2 3 " * 5
SETTINGS = [*PLAIN.split(), f"data.prompt_template='{OPENING}{{prompt}}'", "optim.micro_batch_tokens=70"]
SETTINGS += ["gspo.minibatches=2", "rollout.prompts=8", "steps=2"]


@pytest.mark.parametrize("setting", ["model.activation_checkpointing=true", "rollout.lag=1"])
def test_the_oracle_replays_a_run_on_trunks(project, monkeypatch, setting):
    trunks, backward = [], Trunk.backward
    monkeypatch.setattr(Trunk, "backward", lambda trunk: (trunks.append(len(trunk.tree.ids)), backward(trunk)))
    assert_replays(project.train("run", *SETTINGS, setting))
    assert trunks and min(trunks) >= len(OPENING)


def test_the_oracle_replays_it_on_three_ranks(project):
    strategies = ["ddp", "fsdp"]
    runs = [
        project.arguments(name, *SETTINGS, f"distributed.strategy={name}", "distributed.processes=auto")
        for name in strategies
    ]
    assert output_of(project.start_command(under_torchrun(3, runs), GLOO_SOCKET_IFNAME="lo")).count("3 ranks") == 2
    for name in strategies:
        assert_replays(project.run(name))
