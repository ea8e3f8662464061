"""Nothing that contract.yaml lists may go: a script written against a release must keep working."""

import inspect
import json
import re
import tomllib
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
import zoo
from projects import Run

import gspo_trainer
from gspo_trainer.cli.commands import eval_command
from gspo_trainer.cli.files import recipes
from gspo_trainer.config.rewards import BUILTIN_REWARDS, RewardEntry
from gspo_trainer.config.schema import Config, settings

RELEASED = yaml.safe_load(Path(__file__).with_name("contract.yaml").read_text())
PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())


def missing(released, present):
    return [name for name in released if name not in present]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_command_has_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        resolve_name(PYPROJECT["project"]["scripts"][command])(["--help"])
    flags = RELEASED["commands"][command] + (RELEASED["eval_flags"] if command == "gspo-eval" else [])
    assert not missing(flags, re.findall(r"-[\w-]+", capsys.readouterr().out))


def test_every_recipe_is_there():
    assert not missing(RELEASED["recipes"], recipes())


def test_every_key_has_its_default_and_its_choices():
    defaults = {name: value for name, value, _ in settings(Config())}
    assert {name: defaults.get(name, "gone") for name in RELEASED["keys"]} == RELEASED["keys"]
    declared = {name: field.metadata for name, _, field in settings(Config())}
    for name, choices in RELEASED["choices"].items():
        assert not missing(choices, declared[name].get("choices", choices)), name


def test_every_built_in_reward_takes_its_args():
    assert not missing(RELEASED["reward_entry"], [field.name for field in fields(RewardEntry)])
    for name, args in RELEASED["builtin_rewards"].items():
        assert not missing(args, inspect.signature(resolve_name(BUILTIN_REWARDS[name])).parameters), name


def test_the_python_names_are_there():
    assert not missing(RELEASED["python_names"], gspo_trainer.__all__)
    assert not missing(RELEASED["result_fields"], [field.name for field in fields(gspo_trainer.Result)])
    assert issubclass(gspo_trainer.UserError, gspo_trainer.RunError)
    inspect.signature(gspo_trainer.run).bind("a recipe", {"steps": 1}, rewards=len, data=[], eval_data=[], on_step=len)
    inspect.signature(gspo_trainer.evaluate).bind("a run", {"eval.samples": 2}, rewards=len, data=[])


def test_every_reward_form_gets_its_arguments_and_a_run_writes_every_file_and_field(project, capsys):
    project.write_reports()
    results = {"native": "len(completion) % 2", "verl": "1", "trl": "[1] * len(completions)"}
    source = [
        f"def {form}({', '.join(asks)}): return {results[form]}" for form, asks in RELEASED["reward_forms"].items()
    ]
    (project.folder / "forms.py").write_text("\n".join(source))
    settings = {
        "steps": 1,
        "model.name": zoo.save(project.folder / "experts", "mixtral"),
        "lora.rank": 2,
        "data.eval_split": "test",  # which the file lacks, so there is a warning to store
        "rollout.refill_rounds": 1,
        "gspo": {"kl_coef": 0.1, "router_coef": 0.1, "importance_cap": 2},
        "eval": {"samples": 2, "pass_reward": "native"},
    }

    result = gspo_trainer.run("config.yaml", settings, rewards=[f"forms.py:{form}" for form in results])

    run = Run(result.folder)
    assert [name for name in RELEASED["run_files"] if not (run.path / name).exists()] == []
    held_out = RELEASED["held_out_metrics"]
    assert not missing([*RELEASED["metrics"], *held_out, *(f"{name}/stderr" for name in held_out)], result.metrics[-1])
    for log in ("samples", "eval_samples", "eval_rewards", "warnings"):
        assert not missing(RELEASED[log], run.rows(log)[0])
    capsys.readouterr()
    eval_command([str(run.path), "--json"])
    assert not missing(RELEASED["eval_json"], json.loads(capsys.readouterr().out))
