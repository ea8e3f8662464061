"""A teacher: the gradient against the closed form, its place among the other features, and what is refused."""

import copy
import json
import sys
from pathlib import Path

import oracle
import pytest
import talker
import tiny
import torch
import zoo
from projects import assert_identical, grouped, output_of
from tokenizers import pre_tokenizers
from torchrun import under_torchrun

import gspo_trainer

PLAIN = ["optim.max_grad_norm=0", "eval.max_prompts=0", "rollout.temperature=0.7", "steps=2"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Larger, of another family, and with a padded vocabulary."""
    return tiny.save(
        tmp_path_factory.mktemp("teacher"), "gemma2", head_dim=8, hidden_size=48, vocab_size=len(tiny.TOKENS) + 5
    )


def assert_replays(run, model, teachers):
    """dJ = mean_i mean_t C_it A_it s_i d log pi(y_it). `teachers` has a folder and a weight for each taught task."""
    model = oracle.load(model).double()
    teachers = {task: (oracle.load(folder).double(), coef) for task, (folder, coef) in teachers.items()}
    indicators = set()
    for rows, metrics in zip(grouped(run.samples, "step"), run.metrics, strict=True):
        old_model, gaps = copy.deepcopy(model).requires_grad_(False), []
        for minibatch in grouped(rows, "minibatch"):
            for row in minibatch:
                sequences = [row, *row.get("later_sequences", [])]
                tokens = sum(sum(each.get("sampled", [1] * len(each["completion_ids"]))) for each in sequences)
                for each in sequences:
                    given = each["prompt_ids"], each["completion_ids"], 0.7, each.get("sampled")
                    logprobs, old = oracle.logprobs(model, *given), oracle.logprobs(old_model, *given)
                    advantages = torch.full_like(old, row["advantage"])
                    if row.get("task", "") in teachers:
                        teacher, coef = teachers[row.get("task", "")]
                        gap = old - oracle.logprobs(teacher, *given).detach()
                        advantages, gaps = advantages - coef * gap, gaps + gap.tolist()
                    ratio = (logprobs - old).mean().exp().item()
                    unclipped = [oracle.indicator(ratio, value, 3e-4, 4e-4) for value in advantages.tolist()]
                    indicators.update(unclipped)
                    terms = torch.tensor(unclipped) * advantages * ratio * logprobs
                    (-terms.sum() / tokens / len(minibatch)).backward()
            oracle.sgd_step(model, 0.02)
        assert metrics["teacher/kl"] == pytest.approx(sum(gaps) / len(gaps), rel=1e-4)
    assert indicators == {True, False}
    for name, weight in run.weights.items():
        torch.testing.assert_close(weight, model.state_dict()[name].float(), rtol=0, atol=2e-6)


def test_the_gradient_is_the_closed_form_with_rewards_and_without(project, teacher):
    taught = [*PLAIN, f"teacher.name={teacher}", "teacher.coef=0.5"]
    assert_replays(project.train("both", *taught), project.model, {"": (teacher, 0.5)})
    alone = project.train("alone", *taught, "rewards=null", "optim.micro_batch_tokens=40")
    assert_replays(alone, project.model, {"": (teacher, 0.5)})
    evaluated = project.train(
        "evaluated", *taught, "gspo.advantage=none", "optim.micro_batch_tokens=40", "data.holdout=0"
    )
    torch.testing.assert_close(evaluated.weights, alone.weights, rtol=0, atol=0)


def test_in_episodes_it_scores_only_the_sampled_tokens_of_each_sequence(project):
    student, teacher = talker.save("student"), talker.save("teacher", model_type="granite", initializer_range=0.3)
    episodes = f"agent={talker.TASKS}:with_a_summary", "rollout.max_new_tokens=64", "rollout.group_size=2"
    run = project.train("run", *PLAIN, f"model.name={student}", f"teacher.name={teacher}", *episodes)
    assert any("later_sequences" in row for row in run.samples)
    assert_replays(run, student, {"": (teacher, 1)})


def test_each_task_has_its_own_on_two_ranks_and_skipping_stays_exact(project, teacher, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    plain_path = zoo.save("recurrent", "lfm2")
    tasks = f"tasks.a.teacher.name={teacher} tasks.b.teacher.name={plain_path} tasks.b.teacher.coef=2 tasks.c.weight=1"
    runs = [
        project.arguments(name, *PLAIN, *tasks.split(), f"distributed.strategy={name}", "distributed.processes=auto")
        for name in ("ddp", "fsdp")
    ]
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    output_of(project.start_command(under_torchrun(2, runs), **interface))
    for run in map(project.run, ("ddp", "fsdp")):
        assert_replays(run, project.model, {"a": (teacher, 1), "b": (plain_path, 2)})
        assert any(row["tokens/trained"] < row["tokens/sampled"] for row in run.metrics)


def test_a_weight_of_0_is_no_teacher(project, teacher):
    assert_identical(project.train("run", f"teacher.name={teacher}", "teacher.coef=0"), project.reference())


@pytest.mark.parametrize("others", ["lora.rank=2 rollout.lag=1", "algorithm=cispo gspo.kl_coef=0.1", "algorithm=sapo"])
def test_it_brings_the_policy_nearer_and_resumes_bit_identical(project, teacher, others):
    settings = [f"teacher.name={teacher}", "rewards=null", "optim.name=adamw", "optim.lr=0.01", "steps=6"]
    run = project.train("run", *settings, *others.split())
    assert run.metrics[-1]["teacher/kl"] < run.metrics[0]["teacher/kl"]
    project.train("stopped", *settings, *others.split(), "steps=2")
    assert_identical(project.train("stopped", *settings, *others.split()), run)


def test_a_policy_with_more_padding_than_its_teacher_learns_to_avoid_it(project, teacher):
    settings = f"model.name={teacher}", f"teacher.name={project.model}", "rewards=null", "optim.name=adamw"
    run = project.train("run", *settings, "optim.lr=0.02", "steps=6")
    steps = grouped(run.samples, "step")
    padding = [sum(token >= len(tiny.TOKENS) for row in rows for token in row["completion_ids"]) for rows in steps]
    assert padding[-1] < padding[0]


def test_another_tokenizer_of_the_same_size_is_refused_with_an_example_before_the_weights_load(project):
    swapped = tiny.save("swapped")
    saved = json.loads(Path(swapped, "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    Path(swapped, "tokenizer.json").write_text(json.dumps(saved))
    splitting = tiny.tokenizer()
    splitting.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split("b", "isolated")
    for folder, example in ((swapped, "is 'x' to the policy, and 'y'"), (tiny.save("split", tokens=splitting), "'ab'")):
        Path(folder, "model.safetensors").unlink()
        with pytest.raises(gspo_trainer.UserError, match=example):
            gspo_trainer.run("config.yaml", {"teacher.name": folder, "output_dir": "run"})


def test_a_resume_refuses_a_teacher_whose_weights_have_changed(project, capsys):
    project.train("run", f"teacher.name={tiny.save('changing')}", "steps=1")
    tiny.save("changing", initializer_range=0.2)
    assert project.exit_status("run", "teacher.name=changing", "steps=2") == 2
    assert "What teacher.name holds has changed" in capsys.readouterr().err
