"""Keys reach nothing that a run writes, and no folder can allow a model's code to run."""

import json
import os
from pathlib import Path

import pytest
import tiny
import yaml

from gspo_trainer.cli.commands import eval_command, export_command, train_command
from gspo_trainer.config.secrets import masked, register_secrets

KEY = "made-up-key-0123456789"
REWARD = f"""
def score(completion, api_key, headers):
    assert api_key[::-1] == {KEY[::-1]!r} and headers["x"] == "Bearer " + api_key
    return len(completion) % 2
"""
MODEL_CODE = """
from pathlib import Path
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    def __init__(self, config):
        Path("ran").touch()
        super().__init__(config)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def holding_the_key(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("written", ["${oc.env:K}", KEY], ids=["reference", "literal"])
def test_a_key_is_in_no_file_and_the_run_resumes_with_it(project, capsys, written):
    os.environ["K"] = KEY
    Path("keyed.py").write_text(REWARD)
    config = yaml.safe_load(Path("config.yaml").read_text())
    config["rewards"] = {"fn": "keyed.py:score", "args": {"api_key": written, "headers": {"x": f"Bearer {written}"}}}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    project.train("run", "steps=1")
    project.train("run", "steps=2")
    train_command(["run", "steps=3", "log.report=true"])
    assert not holding_the_key("run") and "${oc.env:" in Path("run/config.yaml").read_text()

    os.environ = {name: value for name, value in os.environ.items() if value != KEY}  # noqa: B003
    export_command(["run", "out"])
    with pytest.raises(SystemExit, match="2"):
        train_command(["run", "steps=4"])
    assert "Environment variable" in capsys.readouterr().err and not holding_the_key("out")


def test_only_keys_are_masked():
    os.environ["LIMIT"] = "1"
    args = {"api_key": "x", "stop_token": "x", "api_key_env": "NAME", "limit": "1", "hf_token": KEY}
    settings = {"rewards": {"args": args}, "sandbox": {"url": "http://me:long-password@host"}, "seed": "x"}
    register_secrets(settings, {"rewards": {"args": {"limit": "${oc.env:LIMIT}"}}})
    hidden = masked(settings)
    assert {name for name, value in hidden["rewards"]["args"].items() if value != args[name]} == {"api_key", "hf_token"}
    assert "long-password" not in json.dumps(hidden) and hidden["seed"] == "x"


def test_only_the_command_can_trust_a_models_code(project, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project.folder / "modules"))
    tiny.save("model", auto_map={"AutoModelForCausalLM": "own.Own"})
    Path("model/own.py").write_text(MODEL_CODE)
    project.train("run", "steps=1", "model.name=model", "model.trust_remote_code=true", "lora.rank=2")
    Path("ran").unlink()
    export_command(["run", "out"])
    eval_command(["config.yaml", "run/checkpoints/step-1"])
    eval_command(["run"])
    assert not Path("ran").exists()
    export_command(["run", "trusted", "--trust-remote-code"])
    assert Path("ran").exists()
