"""`gspo_trainer.run`, as a notebook calls it."""

import asyncio
import importlib
import json
import logging
import re
import warnings
import zlib
from functools import partial
from pathlib import Path

import datasets
import pytest
import transformers
from projects import Run, assert_identical

import gspo_trainer
from gspo_trainer.cli.commands import train_command


def mixed(completion, answer):
    return 0.35 if answer % 3 == 0 else zlib.crc32(completion.encode()) % 3


def test_a_function_gives_the_run_that_its_file_gives_and_resumes(project):
    settings = {"output_dir": project.folder / "python", "scoring.workers": 1}
    gspo_trainer.run("config.yaml", settings, {"steps": 3}, rewards=mixed)
    result = gspo_trainer.run(project.folder / "python", {"steps": 4, "log.report": True}, rewards=mixed)
    project.train("command")
    assert_identical(Run(result.folder), project.train("command", "steps=4"))
    assert result.metrics == Run(result.folder).rows("metrics")
    assert (result.model / "config.json").exists() and result.report.exists()


def test_every_form_of_reward_works_inside_a_running_event_loop(project):
    seen = []

    async def slow(completion):
        await asyncio.sleep(0)
        seen.append(completion)
        return 2

    async def batch(completions, **columns):
        return [3] * len(completions)

    def fixed(completion, score):
        return score

    rewards = [slow, batch, lambda completion: 5, lambda solution_str: 7, {"fn": partial(fixed, score=9), "weight": 0}]

    async def cell():
        return gspo_trainer.run("config.yaml", {"steps": 1, "eval": {"max_prompts": 0}}, rewards=[*rewards, "length"])

    result = asyncio.run(cell())
    (row,) = result.metrics
    assert [row[f"rewards/{name}"] for name in ("slow", "batch", "lambda", "lambda_2", "fixed")] == [2, 3, 5, 7, 9]
    assert sorted(seen) == sorted(sample["completion"] for sample in Run(result.folder).samples)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim.lrr": 1}, "Did you mean 'optim.lr'"),
        ({"steps": "many"}, "steps: Value 'many'"),
        ({"data": {"path": object()}}, "data.path"),
        ({"distributed.processes": 2}, "file.py:function"),
    ],
)
def test_a_mistake_raises_and_does_not_exit(project, settings, message):
    with pytest.raises(gspo_trainer.UserError, match=message):
        gspo_trainer.run("config.yaml", settings, rewards=mixed)


def test_the_command_says_why_it_cannot_continue_a_run_with_a_function(project, capsys):
    result = gspo_trainer.run("config.yaml", {"steps": 1}, rewards=mixed)
    with pytest.raises(SystemExit):
        train_command([str(result.folder), "steps=2"])
    assert "rewards=file.py:mixed" in capsys.readouterr().err
    train_command([str(result.folder), "steps=2", "rewards=rewards.py:mixed", "checkpoint.allow_changes=[rewards]"])
    assert Run(result.folder).metrics[-1]["step"] == 2


def test_the_documented_example_runs(project):
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()
    example = "".join(re.findall(r"(?s)```python\n(.*?)```", page))
    (project.folder / "tiny.yaml").write_text(f"defaults: [quickstart]\nmodel: {{name: {project.model}}}")
    scope = {}
    exec(example.replace('"quickstart"', '"tiny.yaml"'), scope)
    assert scope["result"].metrics[-1]["step"] == 3 and len(scope["scores"].responses) == 2


def test_rows_and_a_dataset_give_the_run_that_their_file_gives(project):
    rows = [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]
    expected = project.train("file", "eval.every=1")
    for name, data in (("rows", rows), ("dataset", datasets.Dataset.from_list(rows))):
        for steps in (2, 3):
            gspo_trainer.run("config.yaml", {"output_dir": name, "steps": steps, "eval.every": 1}, data=data)
        assert_identical(Run(name), expected)
    with pytest.raises(gspo_trainer.UserError, match="one split"):
        gspo_trainer.run("config.yaml", data=datasets.DatasetDict(train=data))
    unseen = [{"prompt": f"new {number}", "answer": number} for number in range(2)]
    scores = gspo_trainer.evaluate("rows", data=unseen, rewards=lambda answer: answer)
    assert [row["reward"] for row in scores.responses] == [0, 1] and scores.metrics["eval/reward"] == 0.5


def test_a_callback_sees_each_row_and_can_stop_the_run(project):
    seen = []

    def until_two(row):
        seen.append(row)
        return row["step"] == 2

    settings = {"output_dir": "run", "eval.max_prompts": 0}
    result = gspo_trainer.run("config.yaml", settings, on_step=until_two)
    assert seen == result.metrics and len(seen) == 2 and (result.model / "model.safetensors").exists()
    with pytest.raises(gspo_trainer.UserError, match=r"(?s)ZeroDivisionError.*Saved step 3"):
        gspo_trainer.run("run", {"steps": 4}, on_step=lambda row: 1 / 0)
    gspo_trainer.run("run")
    assert_identical(Run("run"), project.train("whole", "steps=4", "eval.max_prompts=0"))


def test_a_run_leaves_the_callers_warnings_logs_and_progress_bars_as_they_were(project):
    def state():
        levels = [logging.getLogger(name).level for name in ("transformers", "datasets", "matplotlib")]
        bars = transformers.logging.is_progress_bar_enabled(), not datasets.are_progress_bars_disabled()
        return list(warnings.filters), levels, bars

    transformers.logging.enable_progress_bar()
    datasets.enable_progress_bars()
    importlib.import_module("gspo_trainer.jobs.training")  # libraries add filters of their own as they load
    before = state()
    gspo_trainer.run("config.yaml", {"steps": 1, "eval.max_prompts": 0})
    assert state() == before
