"""Whole runs with images: ranks, resuming, exports, the report, rewards, and episodes that are shown pictures."""

import json
import sys

import datasets
import pytest
import seeing
import talker
import torch
from projects import Project, assert_identical, assert_same_up_to_rounding, output_of
from torchrun import under_torchrun
from transformers import AutoProcessor

from gspo_trainer.cli.commands import check_command, eval_command, score_command

CODE = '''
import openai
import seeing

from gspo_trainer import Environment, Turn


def brightness(completion, image):
    return len(completion) % 3 + (image.getpixel((0, 0))[0] / 255 if image else 0)


def add(a: int, b: int) -> list:
    """Draw a sum.

    Args:
        a: One number.
        b: Another.
    """
    return [{"type": "text", "text": "not an <image>:"}, {"type": "image", "image": seeing.image(a + b)}]


class Slides(Environment):
    def reset(self):
        return seeing.image(20)

    def step(self, reply):
        return Turn(["next: ", seeing.image(21, width=8)], reward=len(reply) % 3)


def agent(base_url, api_key, messages):
    reply = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model="m", messages=messages)
    return float(len(reply.choices[0].message.content or "") % 3)
'''
ON_IMAGES = "data.path=pictures/rows.jsonl rollout.max_new_tokens=5 rollout.group_size=3"


def with_pictures(project):
    """Most rows differ only in their image, and the others have none."""
    (project.folder / "pictures").mkdir()
    (project.folder / "shown.py").write_text(CODE)
    rows = [{"prompt": f"{number}?", "answer": number + 1, "image": None} for number in range(15)]
    for number, row in enumerate(rows[::2]):
        seeing.image(number).save(project.folder / "pictures" / f"{number}.png")
        row.update(prompt="what?", image=f"{number}.png")
    (project.folder / "pictures" / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return project


def assert_sampled_as_trained(run):
    gaps = [row["sampler/gap_max"] for row in run.metrics if row.get("sampler/gap_max") is not None]
    assert gaps and max(gaps) < 1e-4


@pytest.mark.slow
def test_each_family_on_two_ranks_gives_the_one_rank_run(tmp_path, tiny_model, seeing_folder, monkeypatch):
    """With one group for each rank and half of the rows plain text, a rank often has no image."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    project = with_pictures(Project(tmp_path, tiny_model))
    cases = {
        "idefics3": "fsdp lora.rank=2",
        "llava": "fsdp model.train_vision=true",
        "gemma3": "ddp",
        "qwen2_5_vl": "fsdp model.fast_paths=false",
        "qwen3_vl": "ddp model.train_vision=true rollout.lag=1",
        "qwen3_5": "fsdp gspo.kl_coef=0.1",
    }
    common = f"{ON_IMAGES} rollout.prompts=2 gspo.minibatches=1 rewards=rewards.py:vowels"
    settings = {name: f"{common} model.name={seeing_folder(name)} distributed.strategy={cases[name]}" for name in cases}
    runs = [project.arguments(name, *each.split(), "distributed.processes=auto") for name, each in settings.items()]
    output_of(
        project.start_command(
            under_torchrun(2, runs), **{"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        )
    )
    for name, each in settings.items():
        alone = project.train(f"{name}-alone", *(word for word in each.split() if "distributed." not in word))
        assert_same_up_to_rounding(project.run(name), alone)
        with_image = {(row["step"], row["group"]): isinstance(row["prompt"], list) for row in alone.samples}
        assert any(with_image[step, 0] != with_image[step, 1] for step in (1, 2, 3))


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_5"])
def test_a_run_resumes_and_its_export_still_sees(project, seeing_folder, capsys, model_type):
    with_pictures(project.write_reports())
    settings = [*ON_IMAGES.split(), f"model.name={seeing_folder(model_type)}", "lora.rank=2", "data.holdout=6"]
    settings += ["model.processor.do_normalize=false", "eval.every=1"]
    run = project.train("run", *settings)
    project.train("stopped", *settings, "steps=1")
    assert_identical(project.train("stopped", *settings), run)
    assert "data:image/jpeg;base64," in (run.path / "report.html").read_text()

    capsys.readouterr()
    for model in (run.path, run.path / "checkpoints" / "step-3"):
        eval_command([str(run.path / "config.yaml"), f"model.name={model}", "--json"])
        assert json.loads(capsys.readouterr().out)["eval/reward"] == run.metrics[-1]["eval/reward"]
    score_command([str(run.path / "config.yaml"), f"data.path={run.path / 'samples.jsonl'}", "score.output=s.jsonl"])
    scored = [json.loads(line)["reward"] for line in (project.folder / "s.jsonl").read_text().splitlines()]
    assert scored == [row["reward"] for row in run.samples]

    if model_type == "idefics3":  # Qwen's processor needs torchvision, for videos
        model, processor = seeing.load(run.path / "final"), AutoProcessor.from_pretrained(run.path / "final")
        assert not processor.image_processor.do_normalize
        row = [row for row in run.rows("eval_samples") if isinstance(row["prompt"], list)][-1]
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what?"}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[seeing.image(row["row"] // 2)], return_tensors="pt")
        with torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=5, do_sample=False, suppress_tokens=[seeing.IMAGE])
        assert ids[0].tolist() == row["prompt_ids"] + row["completion_ids"]


def test_a_reward_gets_the_image_and_the_check_passes(project, seeing_folder, capsys):
    rows = [{"prompt": "what?", "image": seeing.image(number)} for number in range(8)]
    datasets.Dataset.from_list(rows).to_parquet(with_pictures(project).folder / "rows.parquet")
    settings = f"model.name={seeing_folder('gemma3')}", "data.path=rows.parquet", "rewards=shown.py:brightness"
    for row in project.train("run", *settings, "steps=1").samples:
        assert row["reward"] == len(row["completion"]) % 3 + seeing.image(row["row"]).getpixel((0, 0))[0] / 255
    check_command(project.arguments("check", *settings))
    assert "FAULT" not in capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_an_environment_shows_pictures_within_one_sequence(project, seeing_folder, model_type):
    settings = f"model.name={seeing_folder(model_type)} environment=shown.py:Slides rollout.max_turns=3 steps=1"
    settings += " rollout.max_new_tokens=180 rewards=null rollout.stop=[a,e,i,o,u]"
    run = with_pictures(project).train("run", *settings.split(), "model.vision=true")
    assert_sampled_as_trained(run)
    assert any(seeing.IMAGE in row["completion_ids"] for row in run.samples)
    assert all(seeing.IMAGE in row["prompt_ids"] for row in run.samples)


def test_a_tool_returns_a_picture_and_its_text_stays_text(project, tmp_path, capsys):
    template = talker.TEMPLATE.replace(
        "{{- message.content }}",
        "{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ part.text or '<image>' }}{% endfor %}{% endif %}",
    )
    text_model = talker.save(tmp_path / "talker", template)
    settings = (
        "tools=shown.py:add",
        "rollout.max_new_tokens=200",
        "rollout.max_turns=2",
        "steps=1",
        "gspo.minibatches=1",
    )
    assert with_pictures(project).exit_status("blind", f"model.name={text_model}", *settings) == 2
    assert "set model.vision=true" in capsys.readouterr().err

    folder, image_id = seeing.around(tmp_path / "sees", text_model)
    run = project.train("run", f"model.name={folder}", *settings)
    assert_sampled_as_trained(run)
    called = [row for row in run.samples if any(message["role"] == "tool" for message in row["messages"])]
    assert called
    for row in called:
        results = [message for message in row["messages"] if message["role"] == "tool"]
        assert row["completion_ids"].count(image_id) == 16 * len(results)
        assert results[0]["images"][0] is None and (run.path / results[0]["images"][1]).exists()


def test_an_agent_is_given_the_picture_and_sends_it_back(project, seeing_folder):
    settings = *ON_IMAGES.split(), f"model.name={seeing_folder('llava')}", "steps=1", "data.holdout=0"
    direct = with_pictures(project).train("direct", *settings)
    through = project.train("through", *settings, "agent=shown.py:agent")
    assert [row["prompt_ids"] for row in through.samples] == [row["prompt_ids"] for row in direct.samples]
    assert [row["completion_ids"] for row in through.samples] == [row["completion_ids"] for row in direct.samples]
