"""The warm start: its loss and gradient against TRL's, its place in a run, and the rows that it refuses."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import seeing
import talker
import torch
from datasets import Dataset
from projects import assert_identical, assert_same_up_to_rounding, output_of
from safetensors.torch import load_file
from torchrun import under_torchrun

import gspo_trainer
from gspo_trainer.cli.commands import check_command, eval_command, train_command

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}{% else %}{{ message.content }}<|im_end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
WARM = ["warm_start.path=shown.jsonl", "warm_start.batch_size=3", "warm_start.epochs=2"]  # steps -5 to 0


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write(rows, name="shown.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def shown(project):
    write({"prompt": f"show {number}", "completion": "e" * (1 + number % 3)} for number in range(8))
    return project


def as_if_killed_after(run, step, name):
    """A copy with only what a kill would have left: the checkpoints up to a step, and logs that run on past it."""
    copy = Path(shutil.copytree(run.path, name, ignore=shutil.ignore_patterns("final", "best")))
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    return name


FORMS = {
    "messages": [{"messages": chat("1 + 1?", "2", "and 3?", "it is 5")}, {"messages": chat("1 + 2?", "three")}],
    "pairs": [{"prompt": chat("hi", "no", "so?"), "completion": chat("", text)[1:]} for text in ("yes", "yes indeed")],
    "text": [{"prompt": "the sky is", "completion": " blue"}, {"prompt": "the sea is", "completion": " very deep"}],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_loss_and_the_gradient_are_those_of_trls_trainer(project, form):
    from trl import SFTConfig, SFTTrainer

    model = talker.save("talker", TEMPLATE, phrases=[])
    write(FORMS[form])
    settings = {"model.name": model, "model.precision": "fp32", "steps": 0, "output_dir": "run", "log.report": False}
    settings |= {"optim.name": "sgd", "optim.max_grad_norm": 0, "data.chat": form != "text"}
    result = gspo_trainer.run(settings, {"warm_start": {"path": "shown.jsonl", "lr": 0.5}})

    theirs = SFTConfig(
        "trl",
        max_steps=1,
        optim="sgd",
        learning_rate=0.5,
        max_grad_norm=0,
        assistant_only_loss=form == "messages",
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = SFTTrainer(model, theirs, train_dataset=Dataset.from_list(FORMS[form]))
    assert result.metrics[-1]["warm_start/loss"] == pytest.approx(trainer.train().training_loss, rel=1e-5)
    start, weights = load_file(f"{model}/model.safetensors"), project.run("run").weights
    assert max((weights[name] - start[name]).abs().max() for name in start) > 1e-2
    torch.testing.assert_close(weights, dict(trainer.model.state_dict()), rtol=0, atol=2e-6)


def test_a_run_with_a_warm_start_is_the_two_runs_in_turn_and_reports_each(shown, capsys):
    """So the optimizer starts anew, and the KL term's reference is the model after the warm start."""
    settings = ["optim.name=adamw", "optim.lr=auto", "gspo.kl_coef=0.5", "rollout.lag=1"]
    both = shown.write_reports().train("both", *WARM, *settings)
    said = capsys.readouterr().out
    first = shown.train("first", *WARM, *settings, "steps=0")
    second = shown.train("second", f"model.name={first.path / 'final'}", *settings)

    assert [row["step"] for row in both.metrics if "eval/reward" in row] == [-6, 0, 3]
    losses = [row["warm_start/loss"] for row in both.metrics[1:7]]
    assert losses[-1] < losses[0]
    assert both.metrics[7:] == second.metrics[1:] and both.metrics[-1]["policy/kl"] > 0
    torch.testing.assert_close(both.weights, second.weights, rtol=0, atol=0)
    for text in (said, (both.path / "report.html").read_text()):
        assert "Against the starting model" in text and "The warm start: " in text and "The steps after it: " in text
    assert "on demonstrations and then for 3 steps" in (both.path / "final" / "README.md").read_text()
    assert_identical(shown.train("first", *WARM, *settings), both)


@pytest.mark.parametrize("weights", ["lora.rank=0", "lora.rank=2"])
def test_a_kill_in_either_stage_resumes_bit_identical_and_any_step_branches(shown, weights, capsys):
    settings = [*WARM, weights, "optim.name=adamw", "optim.lr=auto", "gspo.kl_coef=0.5", "steps=2"]
    settings += ["checkpoint.every=1", "checkpoint.keep=null"]
    run = shown.train("run", *settings)
    for step in (-4, 0, 1):
        assert_identical(shown.train(as_if_killed_after(run, step, f"killed{step}"), *settings), run)
    for step in (-2, 1):
        train_command([f"run/checkpoints/step-{step}", f"output_dir=branch{step}", "checkpoint.keep=1"])
        assert_identical(shown.run(f"branch{step}"), run)
    assert "step-0" in shown.run("branch-2").checkpoints

    with pytest.raises(SystemExit):
        train_command(["run/checkpoints/step-1", "output_dir=other", "warm_start.epochs=3"])
    assert "cannot change warm_start.epochs" in capsys.readouterr().err
    write([{"prompt": "new", "completion": "rows"}])
    assert shown.exit_status("run", *settings, "steps=3") == 2
    assert "What warm_start.path holds has changed" in capsys.readouterr().err


def test_two_ranks_give_the_one_rank_run(shown, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    cases = {"ddp": "lora.rank=2", "fsdp": "gspo.kl_coef=0.1", "auto distributed.samplers=1": "warm_start.batch_size=1"}
    common = [*WARM, "warm_start.lr=0.05", "steps=2"]
    runs = [
        shown.arguments(name[:4], *common, *f"{own} distributed.strategy={name} distributed.processes=auto".split())
        for name, own in cases.items()
    ]
    interface = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    output_of(shown.start_command(under_torchrun(2, runs), **interface))
    for name, own in cases.items():
        assert_same_up_to_rounding(shown.run(name[:4]), shown.train(f"{name[:4]}-alone", *common, own))


def test_held_out_prompts_are_left_out_and_trained_ones_are_not_held_out_later(project, capsys):
    write([{"prompt": "1?", "answer": 1}, {"prompt": "2?", "answer": 2}], "test.jsonl")
    system = [{"role": "system", "content": "be brief"}]
    write(
        [{"messages": system + chat("1?", "a")}, {"messages": system + chat("x?", "a")}, {"messages": chat("2? ", "b")}]
    )
    project.train("run", "warm_start.path=shown.jsonl", "data.eval_path=test.jsonl", "steps=0")
    said = capsys.readouterr().out
    assert "Left out 2 of 3 demonstrations that are of held-out prompts" in said and "on 1 demonstration," in said

    write([{"prompt": "X?", "answer": 1}, {"prompt": "y?", "answer": 2}], "later.jsonl")
    eval_command(["run", "data.eval_path=later.jsonl"])
    assert "1 of 2 held-out prompts are left out, because these weights have trained" in capsys.readouterr().out


def test_the_training_file_can_give_a_few_rows_for_each_label_through_the_prompt_template(project, capsys):
    Path("labels.csv").write_text("text,label\n" + "".join(f"m{number},{'xyz'[number % 3]}\n" for number in range(30)))
    data = "data.path=labels.csv data.answer_column=label data.prompt_template=sort:{text} rewards=exact_match steps=0"
    warm_start = "warm_start.path=labels.csv warm_start.completion_column=label warm_start.per_completion=2"
    check_command(["config.yaml", *data.split(), *warm_start.split()])
    said = capsys.readouterr().out
    assert "Left out 3 of 30" in said and "on 6 demonstrations" in said and "user: sort:m" in said


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("alone")}, "it has no assistant turn"),
        ({"prompt": "p", "completion": ""}, "it has no assistant turn"),
        ({"prompt": "p", "completion": chat("a user")}, "it has no assistant turn"),
        ({"prompt": "p", "reply": "r"}, "no column 'completion'"),
        ({"completion": "r"}, "no column 'prompt'. The columns are: completion. "),
        ({"prompt": chat("p", "begun"), "completion": "r"}, "two of the assistant's messages"),
        ({"prompt": "p", "completion": "<think>for ever"}, "its reply never ends the thinking"),
        ({"messages": "text"}, "a conversation must be a list"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_before_the_model_loads(project, capsys, row, cause):
    write([{"prompt": "fine", "completion": "yes"}, row])
    assert project.exit_status("run", "warm_start.path=shown.jsonl") == 2
    out, error = capsys.readouterr()
    assert "line 2: " + cause in error and "Model " not in out


def test_a_row_that_is_too_long_is_named_and_left_out(project, capsys):
    write([{"prompt": "fine", "completion": "yes"}, {"prompt": "long", "completion": "x" * 256}])
    assert project.train("run", "warm_start.path=shown.jsonl", "steps=0").metrics[-1]["warm_start/tokens"] == 4
    assert "too long for the model's context (first: " in capsys.readouterr().out


def test_images_in_any_turn_count_as_in_the_models_own_forward(project, seeing_folder):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder, images = seeing_folder("llava"), [seeing.image(1), seeing.image(2)]
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    write([{"messages": chat("<image>what?", "a", "and<image>?", "b"), "images": ["0.png", "1.png"]}])
    run = project.train("run", f"model.name={folder}", "warm_start.path=shown.jsonl", "warm_start.lr=0", "steps=0")

    processor = AutoProcessor.from_pretrained(folder)
    tokens, text = processor.tokenizer, "<s>user: <image>what?</s>assistant: a</s>user: and<image>?</s>assistant: b</s>"
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    ends = [place for place, token in enumerate(ids) if token == tokens.eos_token_id][1::2]
    trained = [place - back for place in ends for back in (1, 0)]
    logprobs = AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits[0]
    logprobs[:, seeing.IMAGE] = -torch.inf  # which the policy cannot write
    logprobs = logprobs.log_softmax(-1)
    expected = -sum(logprobs[place - 1, ids[place]].item() for place in trained) / 4
    assert run.metrics[-1]["warm_start/loss"] == pytest.approx(expected, rel=1e-4)
