"""A resume deletes nothing that was kept and notices what has changed. An export is whole and sound."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from projects import TENSORS
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import gspo_trainer
from gspo_trainer.cli.commands import export_command, score_command, train_command

PEAK = "rewards=[rewards.py:mixed,{fn:'peak.py:peak',weight:100}]", "eval.every=1"
TWO_TASKS = "tasks.a.rewards=a/reward.py:score", "tasks.b.rewards=b/reward.py:score", "steps=1"


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        train_command(list(arguments))
    return capsys.readouterr().err


def write_reward(folder, module, value):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "reward.py").write_text(f"def score(completion):\n    import {module}\n    return {module}.VALUE")
    Path(folder, f"{module}.py").write_text(f"VALUE = {value}")


@pytest.fixture
def peak(project):
    Path("peak.py").write_text("def peak(completion, step): return 9 * (step == 1)")


def test_a_resume_without_the_earlier_settings_deletes_nothing_that_they_kept(project, peak):
    project.train("all", "checkpoint.every=1", "checkpoint.keep=null", "checkpoint.best=null")
    for steps in (6, 7):
        run = project.train("all", "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.best=null", f"steps={steps}")
    assert run.checkpoints == ["step-1", "step-2", "step-3", "step-7"]
    project.train("best", *PEAK, "checkpoint.keep=1", "checkpoint.best=eval/rewards/peak", "steps=2")
    assert project.train("best", *PEAK, "checkpoint.keep=1", "checkpoint.best=null").checkpoints == ["step-1", "step-3"]


def test_a_damaged_best_checkpoint_is_not_exported(project, peak, capsys):
    project.train("run", *PEAK, "steps=2")
    shutil.rmtree("run/best")
    with Path("run/checkpoints/step-1", TENSORS).open("r+b") as file:
        file.seek(-2000, 2)
        file.write(b"\x7f" * 2000)
    capsys.readouterr()
    train_command(["run", "steps=3"])
    output = capsys.readouterr().out
    assert "does not match its checksum" in output and "Best:" not in output and not Path("run/best").exists()


def test_a_cut_or_edited_config_is_refused_by_the_checkpoints_own(project, capsys):
    config = project.train("run", "steps=1").path / "config.yaml"
    whole = config.read_text()
    config.write_text(whole.partition("optim:")[0])
    assert "optim.lr: 0.02 -> 'auto'" in refusal(capsys, "run", "steps=2")
    config.write_text(whole.replace("seed: 0", "seed: 1"))
    assert "seed: 0 -> 1" in refusal(capsys, "run", "steps=2")


def test_changed_code_is_refused_by_name_and_once_allowed_it_is_what_runs(project, capsys):
    write_reward("a", "a_values", 1)
    write_reward("b", "b_values", 2)
    project.train("run", *TWO_TASKS)
    write_reward("a", "a_values", 3)
    assert "The code of 'a/score', or a file that it imports" in refusal(capsys, "run", "steps=2")
    train_command(["run", "steps=2", "checkpoint.allow_changes=[rewards]"])
    rewards = [(row["task/a/reward"], row["task/b/reward"]) for row in project.run("run").metrics[1:]]
    assert rewards == [(1, 2), (3, 2)]


def test_one_task_never_gets_the_module_of_another(project, capsys):
    write_reward("a", "shared_name", 1)
    write_reward("b", "shared_name", 2)
    assert "are imported as 'shared_name'" in refusal(capsys, "config.yaml", *TWO_TASKS)
    for folder, value in (("a", 1), ("b", 2)):
        assert gspo_trainer.evaluate("config.yaml", rewards=f"{folder}/reward.py:score").metrics["eval/reward"] == value


def test_each_task_goes_on_from_its_own_place_in_the_data(project):
    project.train("run", "tasks.a.weight=1", "tasks.b.weight=1", "rollout.prompts=4")
    train_command(["run/checkpoints/step-3", "output_dir=branch", "tasks.b.weight=3", "steps=5"])
    train_command(
        ["branch", "steps=7", "rollout.prompts=2", "gspo.minibatches=2", "checkpoint.allow_changes=[rollout,gspo]"]
    )
    seen = Counter((row["task"], row["row"]) for row in project.run("branch").samples)
    assert len(seen) == 5 * 4 + 2 * 2 and set(seen.values()) == {4}


def test_every_task_gets_its_turn_in_the_samples_and_in_gspo_score(project, capsys):
    Path("game.py").write_text("class Game:\n def reset(self): return ' go'\n def get_reward(self): return 1")
    tasks = "tasks.a.weight=1", "tasks.b.rewards=[]", "tasks.b.environment=game.py:Game", "tasks.c.weight=1"
    run = project.train("run", *tasks, "rollout.prompts=6", "log.sample_groups=2", "steps=2")
    assert {row["task"] for row in run.samples} == {"a", "b", "c"} and len(run.samples) == 2 * 2 * 4
    capsys.readouterr()
    score_command(["run"])
    assert re.search(r"(?s)Task a\n.*Task b is passed over.*Task c\n", capsys.readouterr().out)


def test_the_card_names_the_objective_and_has_only_the_scores_of_its_own_weights(project):
    run = project.train("run", "algorithm=grpo", "steps=2", "checkpoint.every=1")
    card = (run.path / "final/README.md").read_text()
    assert "trained with GRPO" in card and "GSPO" not in card and "| Step 2 |" in card
    export_command(["run/checkpoints/step-1", "unevaluated"])
    export_command(["run", "rounded", "--dtype=bf16"])
    project.train("quantized", "lora.rank=2", "lora.quantize=true", "steps=1")
    for folder in ("unevaluated", "rounded", "quantized/final"):
        assert "None were measured with these weights" in Path(folder, "README.md").read_text()


def test_the_export_keeps_a_vision_tower(project):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = tiny.SHAPE | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    AutoModelForImageTextToText.from_config(config).save_pretrained("sees")
    tiny.tokenizer().save_pretrained("sees")
    Path("sees/preprocessor_config.json").write_text("{}")
    run = project.train("run", "model.name=sees", "steps=1", "rollout.max_new_tokens=3")
    start = load_file("sees/model.safetensors")
    assert run.weights.keys() == start.keys() and Path("run/final/preprocessor_config.json").exists()
    changed = {name for name in start if not torch.equal(start[name], run.weights[name])}
    assert changed and not any("visual" in name for name in changed)
    trained = load_file(f"run/checkpoints/step-1/{TENSORS}")
    for name, weight in AutoModelForCausalLM.from_pretrained("run/final").named_parameters():
        assert torch.equal(weight, trained[f"weights/{name}"])
