"""Runs a taskset through the real verifiers."""

from pathlib import Path

import pytest
import talker
from projects import Project

import gspo_trainer

TASKSET = """
import verifiers.v1 as vf

__all__ = ["Numbers"]


class Number(vf.Task[vf.TaskData]):
    @vf.reward
    async def long(self, trace) -> float:
        if self.data.prompt == "say 0":
            raise RuntimeError("the judge is down")
        return float(len(trace.last_reply) % 3)

    @vf.metric
    async def asked(self, trace) -> float:
        return 1.0


class Numbers(vf.Taskset[Number, vf.TasksetConfig]):
    def load(self):
        return [Number(vf.TaskData(prompt=f"say {number}")) for number in (0, 1, 2, 1)]
"""
SETTINGS = """
defaults: [config.yaml]
agent: verifiers
env_args:
  taskset: {id: numbers-to-say}
  agent: {harness: {id: "null"}, runtime: {type: subprocess}}
data: {path: null, holdout: 0}
rewards: null
rollout: {prompts: 3, group_size: 2, retries: 0}
gspo: {minibatches: 1}
steps: 1
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("numbers_to_say.py").write_text(TASKSET)
    Path("suite.yaml").write_text(SETTINGS)
    return Project(tmp_path, talker.save(tmp_path / "model"))


def test_a_taskset_is_the_data_and_its_errors_are_no_rewards(project):
    result = gspo_trainer.run("suite.yaml", {"output_dir": "run"})
    samples = project.run("run").samples
    assert sorted(row["prompt"] for row in samples) == ["say 0", "say 0", "say 1", "say 1", "say 2", "say 2"]
    for row in samples:
        if row["prompt"] == "say 0":
            assert row["reward"] is None and "the judge is down" in row["unscored_because"]
        else:
            assert row["reward"] == len(row["messages"][-1]["content"]) % 3
    assert result.metrics[-1]["rewards/agent/asked"] == 1


def test_a_runtime_must_be_chosen(project):
    Path("suite.yaml").write_text(SETTINGS.replace(", runtime: {type: subprocess}", ""))
    with pytest.raises(gspo_trainer.UserError, match="sends episodes to its cloud"):
        gspo_trainer.run("suite.yaml")
