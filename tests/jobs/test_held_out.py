"""A prompt that the weights trained on never counts as held out, and an unscored response never raises a score."""

import json
import random
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import talker
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.cli.commands import eval_command, train_command
from gspo_trainer.cli.compose import compose
from gspo_trainer.data.identity import Past, key_of
from gspo_trainer.errors import UserError
from gspo_trainer.jobs.inputs import read_inputs
from gspo_trainer.rollout.evaluation import TOTAL, summarize
from gspo_trainer.types import Episode, ModelInput, Prompt, Response, Score, ScoredGroup

AGENT = "def play(base_url, api_key, prompt, answer): return 0"


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def numbered(numbers, spell=str):
    return [{"prompt": spell(f"Add {number}"), "answer": number} for number in numbers]


def split(*overrides):
    """The numbers in each task's training prompts, and in its held-out ones."""
    (config,) = compose([Path("config.yaml").absolute()], overrides, [])
    with ExitStack() as cleanup:
        tasks = read_inputs(config, cleanup, print, False, "training", Past()).tasks.values()
        return [
            [
                {prompts[index].row["answer"] for index in range(len(prompts))}
                for prompts in (task.training, task.held_out)
            ]
            for task in tasks
        ]


def evaluated(*arguments):
    shutil.rmtree("scores", ignore_errors=True)
    eval_command([*arguments, "eval.output=scores"])
    return {json.loads(line)["answer"] for line in Path("scores/responses.jsonl").read_text().splitlines()}


@settings(derandomize=True, database=None)
@given(st.lists(st.text("abcé12?", min_size=1), min_size=1), st.randoms())
def test_case_and_spacing_make_no_other_prompt(words, draws):
    respelled = "".join(draws.choice([" ", "\n", "\u00a0 "]) + draws.choice([word, word.upper()]) for word in words)
    assert key_of(respelled.replace("é", "e\u0301")) == key_of(" ".join(words)) != key_of(" ".join([*words, "1"]))


def test_a_held_out_file_leaves_training_in_any_spelling(project):
    write("data.jsonl", numbered(range(10)))
    write("test.jsonl", numbered(range(7, 12), lambda text: text.lower().replace(" ", "  ")))
    assert split("data.eval_path=test.jsonl") == [[set(range(7)), set(range(7, 12))]]
    with pytest.raises(UserError, match="Every training prompt is also held out"):
        split("data.eval_path=data.jsonl")


def test_a_share_leaves_training_in_any_spelling(project):
    write("data.jsonl", numbered(range(20)) + numbered(range(12), str.upper))
    ((training, held_out),) = split("data.holdout=8")
    assert held_out and not training & held_out and training | held_out == set(range(20))


@pytest.mark.parametrize(
    "other",
    [
        "tasks.b.data.path=copy.jsonl",
        "tasks.b.data.prompt_template='Please:{prompt}'",
        "tasks.b.data.prompt_template='Please:{prompt}' tasks.b.data.path=copy.jsonl",
        "tasks.b.data.prompt_template='{answer}?'",
        "tasks.b.agent=agent.py:play",
        "tasks.b.agent=agent.py:play tasks.b.data.path=copy.jsonl",
        "tasks.b.data.path=few.jsonl tasks.b.weight=0",
    ],
)
def test_no_task_trains_on_what_another_holds_out(project, other):
    write("data.jsonl", numbered(range(30)))
    write("copy.jsonl", numbered(range(40, 5, -1), str.lower))
    write("few.jsonl", numbered(range(4)))
    Path("agent.py").write_text(AGENT)
    (a, held_by_a), (b, held_by_b) = split("data.holdout=5", "tasks.a.weight=1", *other.split())
    assert a and len(held_by_a) == 5 and held_by_b and not (a | b) & (held_by_a | held_by_b)


def test_rows_that_differ_only_in_what_an_agent_never_reads_are_one_prompt(project):
    write("data.jsonl", [row | {"id": index} for index, row in enumerate(numbered(range(10)) * 30)])
    Path("agent.py").write_text(AGENT)
    ((training, held_out),) = split("agent=agent.py:play")
    assert len(held_out) == 3 and training == set(range(10)) - held_out


def test_an_environment_that_makes_up_its_tasks_holds_some_out(project):
    write("data.jsonl", [{"prompt": "Play.", "answer": index} for index in range(10)])
    Path("game.py").write_text("class Game:\n def reset(self): return 'x'\n def get_reward(self): return 0")
    ((training, held_out),) = split(f"model.name={talker.save('talker')}", "environment=game.py:Game")
    assert (len(training), len(held_out)) == (7, 3)


def test_a_part_of_a_sorted_file_is_a_sample_that_no_seed_or_order_changes(project):
    rows = numbered(range(100, 500))
    write("sorted.jsonl", rows)
    write("shuffled.jsonl", random.Random(0).sample(rows, len(rows)))
    ((_, sample),) = split("data.eval_path=sorted.jsonl", "eval.max_prompts=40")
    assert len(sample) == 40 and {number // 100 for number in sample} == {1, 2, 3, 4}
    assert split("data.eval_path=shuffled.jsonl", "eval.max_prompts=40", "seed=5")[0][1] == sample


def test_what_a_run_trained_on_is_never_held_out_later(project, capsys):
    run = project.train("run", "steps=2", "checkpoint.best=null")
    trained, own = {row["answer"] for row in run.samples}, evaluated("run")
    assert len(trained) == 10 and len(own) == 3
    for model in ("run", "run/final", "run/checkpoints/step-2"):
        assert evaluated(model, "data.eval_path=data.jsonl") == set(range(19)) - trained
    assert own < evaluated("run", "data.holdout=15") <= set(range(19)) - trained

    train_command(["run/checkpoints/step-2", "output_dir=branch", "steps=3", "data.holdout=15"])
    second = project.train("second", "model.name=run/final", "steps=1", "data.holdout=15", "checkpoint.best=null")
    for later in (project.run("branch"), second):
        assert not trained & {row["answer"] for row in later.rows("eval_samples")}
    assert not trained & evaluated("second")

    rows = map(json.loads, Path("data.jsonl").read_text().splitlines())
    write("data.jsonl", [row for row in rows if row["answer"] not in own])
    assert not trained & evaluated("run", "data.holdout=10")
    assert "these weights have trained on them" in capsys.readouterr().out


def test_a_run_with_no_record_of_its_prompts_holds_out_only_its_own_share(project, capsys):
    project.train("run", "steps=1")
    Path("run/trained_prompts.jsonl").unlink()
    assert len(evaluated("run")) == 3
    with pytest.raises(SystemExit, match="2"):
        evaluated("run", "data.holdout=10")
    assert "no record of the prompts that it trained on" in capsys.readouterr().err


@pytest.mark.parametrize(("rewards", "expected"), [([1, 1, 0, None], 0.5), ([-1, -3, None, -1], -2)])
def test_an_unscored_response_counts_as_the_worst(rewards, expected):
    episode = Episode.of_one_turn(ModelInput([]), Response.all_sampled([1]))
    groups = [
        ScoredGroup(Prompt(ModelInput([]), "", "", None, {}), [episode], [Score(each, {"r": each})]) for each in rewards
    ]
    metrics = summarize(groups, 1, {"": TOTAL})
    assert (metrics["reward"], metrics["rewards/r"], metrics["unscored_share"]) == (expected, expected, 0.25)


def test_only_correctness_decides_a_pass(project, capsys):
    form = "{fn:regex,args:{pattern:'.*'}}"
    eval_command(["config.yaml", f"rewards=[exact_match,{form}]", "--json"])
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["eval/reward"], metrics["eval/pass@1"], metrics["pass_reward"]) == (1, 0, "exact_match")
