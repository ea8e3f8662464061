import shutil
import sys
import tomllib
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev

import pytest
import tiny
import torch
from projects import Run, assert_identical, assert_same_up_to_rounding, grouped
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from gspo_trainer.cli.commands import train_command
from gspo_trainer.engines.native.cache import PagedCache


def mean_logprob(model, row, temperature):
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion].mean()


@pytest.mark.quick
def test_replaying_the_samples_through_the_closed_form_gives_the_final_weights(project):
    lr, temperature, low, high = 0.02, 0.8, 3e-4, 4e-4
    run = project.train("run", f"rollout.temperature={temperature}", "optim.max_grad_norm=0", "rollout.prompts=6")
    model = AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float64)
    seen = Counter()
    for rows in grouped(run.samples, "step"):
        for group in grouped(rows, "group"):
            rewards = [row["reward"] for row in group]
            flat = len(set(rewards)) == 1
            seen["flat"] += flat
            for row in group:
                row["A"] = 0 if flat else (row["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-6)
                row["old"] = mean_logprob(model, row, temperature).item()
                assert row["advantage"] == pytest.approx(row["A"], abs=1e-12)
        assert len(grouped(rows, "minibatch")) == 4
        for minibatch in grouped(rows, "minibatch"):
            model.zero_grad(set_to_none=False)
            for row in minibatch:
                logprob = mean_logprob(model, row, temperature)
                s, A = (logprob - row["old"]).exp().item(), row["A"]
                C = (A > 0 and s <= 1 + high) or (A < 0 and s >= 1 - low)
                seen["kept" if C else "clipped high" if A > 0 else "clipped low" if A < 0 else "zero"] += 1
                (C * A * s * logprob / len(minibatch)).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight += lr * weight.grad
    assert min(seen[kind] for kind in ("flat", "kept", "clipped high", "clipped low")) > 0
    for side in ("low", "high"):
        assert sum(row[f"clip/{side}"] for row in run.metrics[1:]) * 24 == pytest.approx(seen[f"clipped {side}"])
    start = load_file(f"{project.model}/model.safetensors")
    for name, weight in run.weights.items():
        assert (weight - start[name]).abs().max() > 1e-4
        torch.testing.assert_close(weight, model.state_dict()[name].float(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_reward_rises_and_falls_when_its_sign_is_flipped(project, sign):
    rewards = f"rewards={{fn:'rewards.py:vowels',weight:{sign}}}"
    run = project.train(
        "run", rewards, "steps=15", "optim.name=adamw", "optim.lr=3e-3", "rollout.group_size=8", "eval.samples=64"
    )
    before, after = (run.metrics[index]["eval/rewards/vowels"] for index in (0, -1))
    assert after > 2 * before if sign > 0 else after < before / 2


@pytest.mark.quick
def test_the_run_folder_keeps_the_contract(project, capsys):
    run = project.train("run", "log.sample_groups=2", "eval.every=2")
    printed = capsys.readouterr().out
    rows = run.rows("metrics")
    assert [(row["step"], "eval/reward" in row, "reward/mean" in row, "time/step" in row) for row in rows] == [
        (0, True, False, False),
        (1, False, True, True),
        (2, True, True, True),
        (3, True, True, True),
    ]
    assert len(run.samples) == 3 * 2 * 4
    fields = "step group minibatch prompt completion prompt_ids completion_ids finish_reason reward rewards advantage"
    fields += " row answer weights_step"
    for row in run.samples:
        assert set(row) == set(fields.split())
        assert row["prompt"].endswith(f"{row['row']}?") and row["answer"] == row["row"]
        assert row["finish_reason"] == ("stop" if row["completion_ids"][-1] in tiny.STOP_IDS else "length")
    model, tokenizer = (kind.from_pretrained(run.path / "final") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert (model.generation_config.eos_token_id, tokenizer.chat_template) == (tiny.STOP_IDS, tiny.CHAT_TEMPLATE)
    for expected in (
        "5 prompts x 4 responses",
        "step 3/3",
        " before, ",
        "Before (",
        "After (",
        str(run.path / "final"),
    ):
        assert expected in printed


def test_the_saved_config_repeats_the_run_from_anywhere(project, monkeypatch):
    run = project.reference()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    train_command([str(run.path / "config.yaml"), "output_dir=again"])
    assert_identical(Run("again"), run)


def test_a_sweep_gets_a_folder_for_each_job_under_runs(project):
    train_command(["config.yaml", "-m", "seed=0,1", "steps=1"])
    (sweep,) = (project.folder / "runs").iterdir()
    first, second = (Run(sweep / name).samples for name in "01")
    assert [row["completion_ids"] for row in first] != [row["completion_ids"] for row in second]


@pytest.mark.parametrize(
    "setting",
    [
        "model.fast_paths=false",
        "optim.micro_batch_tokens=1",
        "rollout.max_rows=1",
        "model.activation_checkpointing=true",
    ],
)
def test_a_memory_or_speed_setting_changes_only_rounding(project, setting):
    assert_same_up_to_rounding(project.train("changed", setting), project.reference())


def test_evaluating_never_changes_training_and_never_sees_a_training_prompt(project):
    often, never = (
        project.train("often", "steps=4", "eval.every=1", "eval.samples=3"),
        project.train("never", "steps=4", "eval.max_prompts=0"),
    )
    assert often.samples == never.samples
    trained, held_out = ({row["prompt"] for row in often.rows(log)} for log in ("samples", "eval_samples"))
    assert (len(trained), len(held_out), trained & held_out) == (16, 3, set())


def test_flat_groups_are_refilled_a_bounded_number_of_times(project):
    plain, refilled = project.train("plain", "steps=1"), project.train("refilled", "steps=1", "rollout.refill_rounds=9")
    before, after = plain.metrics[1], refilled.metrics[1]
    assert before["reward/flat_share"] == after["reward/flat_share"] > after["refill/flat_share"] == 0
    for was, now in zip(grouped(plain.samples, "group"), grouped(refilled.samples, "group"), strict=True):
        assert (was == now) == any(row["advantage"] for row in was)
    hopeless = project.train("hopeless", "steps=1", "rollout.refill_rounds=2", "rewards={fn:regex,args:{pattern:XYZ}}")
    assert (hopeless.metrics[1]["refill/groups"], hopeless.metrics[1]["refill/flat_share"]) == (10, 1)


def test_truncated_responses_can_be_left_unscored(project):
    samples = project.train("run", "scoring.skip_truncated=true").samples
    assert {(row["finish_reason"], row["reward"] is None) for row in samples} == {("stop", False), ("length", True)}
    assert all(row["advantage"] == 0 for row in samples if row["reward"] is None)


def test_none_and_nan_are_unscored_and_stay_out_of_their_groups_mean(project):
    source = "def score(completions): return [1, None, 0, float('nan')] * (len(completions) // 4)"
    (project.folder / "gaps.py").write_text(source)
    run = project.train("run", "steps=1", "rewards=gaps.py:score", "eval.max_prompts=0")
    assert [row["reward"] for row in run.samples] == [1, None, 0, None] * 5
    assert [row["advantage"] for row in run.samples] == pytest.approx([0.5**0.5, 0, -(0.5**0.5), 0] * 5, abs=1e-5)
    assert (run.metrics[0]["reward/mean"], run.metrics[0]["reward/unscored_share"]) == (0.5, 0.5)


def test_small_updates_to_a_bf16_checkpoint_reach_the_export(project):
    model = tiny.save(project.folder / "half", dtype=torch.bfloat16)
    settings = ["model.precision=bf16", "optim.name=adamw", "optim.lr=1e-6", "steps=5", "gspo.minibatches=2"]
    run = project.train("run", f"model.name={model}", *settings)
    start, final = load_file(f"{model}/model.safetensors"), AutoModelForCausalLM.from_pretrained(run.path / "final")
    moved = [(weight != start[name]).flatten() for name, weight in final.state_dict().items() if "embed" not in name]
    assert torch.cat(moved).float().mean() > 0.9


def test_start_up_says_when_the_clip_cannot_act(project, capsys):
    project.train("four", "steps=1")
    assert "clip cannot act" not in capsys.readouterr().out
    run = project.train("one", "steps=1", "gspo.minibatches=1")
    assert "clip cannot act" in capsys.readouterr().out
    assert run.metrics[1]["ratio/min"] == run.metrics[1]["ratio/max"] == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.prompt_column=promt", "The columns are: prompt, answer"),
        ("data.path=missing.csv", "no file or folder missing.csv"),
        ("rewards=rewards.py:mxed", "Did you mean 'mixed'?"),
        ("rewards=other.py:score", "asks for 'difficulty'"),
        ("rewards=last_number data.answer_column=prompt data.path=words.txt", "No reward can score 5 of the 5 rows"),
        ("rollout.max_new_tokens=256", "leaves no room for a prompt"),
        ("model.adapter=missing/", "model.adapter"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load_and_leaves_no_folder(project, capsys, setting, message):
    shutil.copytree(project.model, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    (project.folder / "other.py").write_text("def score(completion, difficulty): return 0")
    (project.folder / "words.txt").write_text("one\ntwo\nthree\nfour\nfive\n")
    assert project.exit_status("run", "model.name=weightless", *setting.split()) == 2
    assert message in capsys.readouterr().err
    assert not (project.folder / "run").exists()


def test_pickled_weights_are_refused(project, capsys):
    shutil.copytree(project.model, "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(f"{project.model}/model.safetensors"), "pickled/pytorch_model.bin")
    assert project.exit_status("run", "model.name=pickled") == 2
    assert "safetensors" in capsys.readouterr().err


def test_running_out_of_memory_names_the_settings_to_lower(project, capsys, monkeypatch):
    def more_than_any_machine_has(cache, blocks):
        is_the_probes = cache.block_size == 4
        grow(cache, blocks if is_the_probes else 2**45)

    grow = PagedCache.grow
    monkeypatch.setattr(PagedCache, "grow", more_than_any_machine_has)
    assert project.exit_status("run") == 1
    message = capsys.readouterr().err
    assert "Out of memory while evaluating" in message and "rollout.max_new_tokens" in message


@pytest.mark.parametrize(
    ("package", "message"),
    [
        ("raise ImportError", "cannot import vLLM"),
        ("__version__ = '0.9.1'", "0.9.1 is not supported"),
    ],
)
def test_an_unusable_vllm_gives_one_line_that_says_what_to_install(project, capsys, monkeypatch, package, message):
    (project.folder / "vllm.py").write_text(package)
    monkeypatch.syspath_prepend(project.folder)
    try:
        assert project.exit_status("run", "rollout.engine=vllm") == 2
    finally:
        sys.modules.pop("vllm", None)
    (line,) = "".join(capsys.readouterr()).splitlines()
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    (extra,) = declared["project"]["optional-dependencies"]["vllm"]
    assert message in line and f"pip install '{extra}'" in line
