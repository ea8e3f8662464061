import os
import subprocess
import sys
from importlib import metadata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.cli import commands
from gspo_trainer.cli.commands import train_command
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config, recipes
from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.distributed.launcher import with_launcher_settings


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jobs(source, *overrides, flags=()):
    return compose([find_config(str(source))], overrides, flags)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        train_command(arguments)
    assert stopped.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("+optim.lrr=1", "Did you mean 'optim.lr'?"),
        ("lr=1", "Did you mean 'optim.lr'?"),
        ("rolout.prompts=4", "Did you mean 'rollout.prompts'?"),
        ("model.precision=fp8", "one of auto, fp32, bf16, fp16"),
        ("rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("rollout.temperature=0", "rollout.temperature must be above 0"),
        ("optim.lr=nan", "optim.lr must be a finite number"),
        ("optim.lr=fast", "optim.lr must be auto or a number, not 'fast'"),
        ("optim.lr=1e-6,3e-6", "Add -m to sweep"),
        ("steps=2.5", "steps: Value '2.5'"),
        ("model=gpt2", "'model' is a section"),
        ("gspo.minibatches=9", "cannot exceed rollout.prompts"),
        ("distributed.processes=0", "auto or a whole number"),
        ("rewards={fn:math,wieght:2}", "Did you mean 'weight'?"),
        ("rewards=[math", "Cannot read rewards=[math"),
        ("lora={rank:4,quantize:true} distributed.strategy=fsdp", "cannot be sharded"),
        ("rollout.engine=vllm lora={rank:4,quantize:true}", "needs rollout.engine=native"),
        ("rollout.engine=vllm rollout.temperature=3", "from 0.01 to 2"),
        ("rollout.engine=vllm rollout.lag=1 rollout.top_p=0.9", "wrong importance weights"),
        ("gspo.old_logprobs=engine gspo.importance_cap=2", "Leave gspo.importance_cap out"),
        ("rewards=mth", "Did you mean 'math'?"),
        ("rewards=my.py", "as in my.py:score"),
        ("lora.targets=q_proj", "as in 'lora.targets=[q_proj]'"),
        ("rewards=null", "rewards is required"),
        ("--learning_rate 1e-5", "no dashes. What TRL sets with learning_rate is optim.lr here"),
        ("-m --cfg job", "Give only one of --multirun, --cfg and --info"),
        ("gsm8k", "Give one recipe or file"),
    ],
)
def test_a_mistake_is_named(capsys, tmp_path, override, message):
    printed = refusal(capsys, "quickstart", *override.split())
    assert printed.startswith("Error: ") and message in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  learning_rate: 1", "Unknown key 'optim.learning_rate'"),
        ("optim.lr: 1", "cannot be dotted"),
        ("steps: 1\nsteps: 2", "duplicate key steps"),
        ("steps: [1", "line 1"),
        ("- steps", "not a list"),
        ("defaults: [quickstart]\nsteps: many", "steps: Value 'many'"),
        ("defaults: [quickstart]\nsteps: ${nowhere}", "nowhere"),
        ("defaults: [quikstart]", "Did you mean 'quickstart'?"),
        ("defaults: [my]", "includes itself"),
        ("steps: 3", "model.name is required"),
    ],
)
def test_a_mistake_in_a_file_is_named(capsys, tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    assert message in refusal(capsys, "my.yaml")


@pytest.mark.parametrize(("arguments", "status"), [("quickstart rollout.group_size=1", 2), ("--version", 0)])
def test_a_mistake_or_the_version_is_reported_before_torch_is_imported(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "gspo_trainer", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "hydra" in imported and not imported & {"torch", "transformers", "datasets"}
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["train", "eval", "check", "score", "export"])
def test_every_command_gives_the_installed_version(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        getattr(commands, f"{name}_command")(["--version"])
    assert capsys.readouterr().out == f"gspo-{name} {metadata.version('gspo-trainer')}\n"


def test_a_checkout_that_is_not_installed_has_no_version_and_says_so(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(SystemExit, match="0"):
        train_command(["--version"])
    assert "not installed" in capsys.readouterr().out


def test_a_terminal_that_cannot_show_a_character_gets_an_escape():
    command = [sys.executable, "-m", "gspo_trainer", "quickstart", "data.system_prompt=Grüße", "--cfg", "job"]
    assert rb"Gr\xfc\xdfe" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_bare_command_lists_the_recipes(capsys):
    train_command([])
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("quickstart", "gsm8k", "sentiment", "paper"))


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_and_survives_being_saved(name, tmp_path):
    (config,) = jobs(name)
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert jobs("saved.yaml") == [config] == [from_yaml(tmp_path / "saved.yaml")]


def test_the_command_line_beats_the_file_which_beats_the_recipe(tmp_path):
    (tmp_path / "my.yaml").write_text("\ufeffdefaults: [quickstart]\r\nsteps: 7\r\nseed: ${steps}\r\nlora:\r\n")
    (config,) = jobs("my.yaml", "steps=9")
    assert (config.steps, config.seed, config.data.holdout, config.gspo.minibatches) == (9, 9, 128, 4)


def test_a_users_file_may_share_a_recipes_name(tmp_path):
    (tmp_path / "gsm8k.yaml").write_text("defaults: [gsm8k]\nsteps: 7")
    assert jobs("gsm8k.yaml")[0].steps == 7 != jobs("gsm8k")[0].steps


def test_paths_are_found_beside_the_file(tmp_path):
    folder = tmp_path / "experiment"
    folder.mkdir()
    (folder / "d1.csv").touch()
    (folder / "my.py").touch()
    (folder / "my.yaml").write_text("model: {name: org/model}\ndata: {path: 'd*.csv'}\nrewards: [my.py:score, math]")
    (config,) = jobs(folder / "my.yaml")
    assert (config.model.name, config.data.path) == ("org/model", str(folder / "d*.csv"))
    assert config.rewards == [f"{folder / 'my.py'}:score", "math"]


def test_rewards_replace_those_of_a_recipe_or_change_them_in_place(tmp_path):
    (tmp_path / "my.yaml").write_text("defaults: [sentiment]\nrewards: {fn: length}")
    assert jobs("my.yaml")[0].rewards == jobs("sentiment", "rewards={fn:length}")[0].rewards == {"fn": "length"}
    assert jobs("sentiment", "rewards=[math,a.py:b]")[0].rewards == ["math", "a.py:b"]
    (entry,) = reward_entries(jobs("sentiment", "rewards.args.batch_size=2")[0].rewards)
    assert (entry.args["batch_size"], entry.args["label"]) == (2, "POSITIVE")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.text("a7 ,:{}[]()=\\'\"é\n#*", min_size=1).filter(lambda text: text.strip()[:1] not in "'\""))
def test_text_on_the_command_line_arrives_as_typed(text):
    assert jobs("quickstart", f"data.system_prompt={text}")[0].data.system_prompt == text


def test_text_that_looks_like_an_interpolation_survives_being_saved(tmp_path):
    config = jobs("quickstart")[0].changed({"data.system_prompt": r"Write ${x}$ or \${y}."})
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert jobs("saved.yaml") == [config]


def test_a_sweep_is_checked_whole_before_it_starts(capsys, tmp_path):
    swept = jobs("quickstart", "optim.lr=1e-6,3e-6", "gspo.objective=gspo,grpo", flags=["--multirun"])
    assert [(job.optim.lr, job.gspo.objective) for job in swept] == [
        (lr, objective) for lr in (1e-6, 3e-6) for objective in ("gspo", "grpo")
    ]
    assert "at least 2" in refusal(capsys, "quickstart", "-m", "rollout.group_size=4,1")
    assert not list(tmp_path.iterdir())


def test_hydra_prints_the_config(capsys):
    train_command(["--config-name", "quickstart", "steps=77", "--cfg", "job"])
    printed = capsys.readouterr().out
    assert "steps: 77" in printed and "minibatches: 4" in printed


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "Use distributed.strategy=fsdp"),
        ({"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}, "dynamo"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "optim.micro_batch_tokens"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "model.precision"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, "CPU offload"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1", "FSDP_SHARDING_STRATEGY": "NO_SHARD"}, "fsdp_version: 2"),
        ({"WORLD_SIZE": "4"}, "the launcher started 4"),
    ],
)
def test_a_launcher_setting_that_would_be_ignored_is_refused(capsys, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert message in refusal(capsys, "quickstart", "distributed.processes=2")


def test_accelerates_precision_and_strategy_are_taken_over(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    config = with_launcher_settings(jobs("quickstart")[0])
    assert (config.model.precision, config.distributed.strategy) == ("bf16", "fsdp")
