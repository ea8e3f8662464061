"""Generators, the preference for live prompts, a task's own limit and schedule, and rows that stay as given."""

import json
from collections import Counter
from pathlib import Path

import pytest
import reasoning_gym
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import assert_identical, assert_same_up_to_rounding, grouped

import gspo_trainer
from gspo_trainer.cli.commands import eval_command, score_command
from gspo_trainer.data.sources.given_rows import saved_rows, tagged, untagged
from gspo_trainer.data.sources.tables import open_table
from gspo_trainer.suites.reasoning_gym import level_after, rows, score

GENERATORS = """
import os, random

def numbers(count, step, rewards, below):
    return [{"prompt": f"{random.randrange(below)}?", "answer": step, "seen": rewards} for _ in range(count)]

def unseeded(count):
    return [{"prompt": os.urandom(4).hex(), "answer": 1} for _ in range(count)]

def short(count):
    return []

def reward(completion, seen):
    return {"score": len(completion) % 3, "seen": sum(seen)}
"""
GENERATED = ["data.path=made.py:numbers", "data.args.below=12", "data.holdout=8", "rewards=made.py:reward"]


@pytest.mark.parametrize("other", ["rollout.lag=1", "rollout.refill_rounds=1 distributed.processes=2"])
def test_a_generator_follows_the_rewards_avoids_held_out_prompts_and_resumes(project, monkeypatch, other):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    Path("made.py").write_text(GENERATORS)
    run = project.train("run", *GENERATED, other.split()[0])
    means = [row["reward/mean"] for row in run.metrics[1:]]
    assert [row["rewards/reward/seen"] for row in run.metrics[1:]] == pytest.approx([0, means[0], sum(means[:2])])
    assert all(row["answer"] == row["step"] for row in run.samples)
    assert {row["prompt"] for row in run.samples}.isdisjoint(row["prompt"] for row in run.rows("eval_samples"))
    project.train("stopped", *GENERATED, other.split()[0], "steps=2", "checkpoint.best=null")
    resumed = project.train("stopped", *GENERATED, *other.split())
    assert resumed.samples == run.samples and resumed.metrics[-1]["reward/mean"] == run.metrics[-1]["reward/mean"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ("data.path=made.py:unseeded", "gives other rows when it is called again"),
        ("data.path=made.py:short", "must return 3 rows"),
        ("data.path=made.py:numbers", "asks for 'below'"),
        ("data.path=made.py:numbers data.args.below=0", "made.py"),
        ("data.path=made.py:numbers epochs=1", "no epochs"),
    ],
)
def test_a_faulty_generator_is_named_before_the_model_loads(project, capsys, changes, cause):
    Path("made.py").write_text(GENERATORS)
    assert project.exit_status("run", *changes.split()) == 2
    out, error = capsys.readouterr()
    assert cause in error and "Model " not in out


def test_flat_prompts_come_up_less_often_and_the_memory_of_them_is_saved(project):
    changes = "rollout.flat_weight=0.01", "rollout.group_size=8", "eval.max_prompts=0", "rollout.max_new_tokens=4"
    run = project.train("run", *changes, "steps=12")
    draws = Counter(group[0]["answer"] for rows in grouped(run.samples, "step") for group in grouped(rows, "group"))
    always_flat = [count for answer, count in draws.items() if answer % 3 == 0]
    assert sum(always_flat) <= len(always_flat) + 2 and len(draws) == 16
    project.train("stopped", *changes, "steps=5")
    assert_identical(project.train("stopped", *changes, "steps=12"), run)


def test_a_task_has_its_own_length_limit_and_a_weight_that_follows_a_schedule(project):
    tasks = "tasks.a.weight={1:1,5:0} tasks.b.weight={1:0,5:1} tasks.b.rollout.max_new_tokens=2 rollout.prompts=4"
    run = project.train("run", *tasks.split(), "steps=5", "eval.every=2")
    assert [row.get("task/b/prompts", 0) for row in run.metrics[1:]] == [0, 1, 2, 3, 4]
    for log in (run.samples, run.rows("eval_samples")):
        longest = {task: max(len(row["completion_ids"]) for row in log if row["task"] == task) for task in "ab"}
        assert longest == {"a": 12, "b": 2}
    assert len({row["row"] for row in run.samples if row["task"] == "b"}) == 10
    project.train("stopped", *tasks.split(), "steps=2", "eval.every=2")
    assert_same_up_to_rounding(project.train("stopped", *tasks.split(), "steps=5", "eval.every=2"), run)


def test_an_evaluation_writes_out_the_rows_within_a_band_of_pass_rates(project):
    eval_command(
        ["config.yaml", "data.eval_path=data.jsonl", "eval.samples=4", "eval.band=[0.25,0.75]", "eval.output=o"]
    )
    passes = Counter()
    for row in map(json.loads, Path("o/responses.jsonl").read_text().splitlines()):
        passes[row["row"]] += row["reward"] >= 1
    data = list(open_table("data.jsonl", "train"))
    expected = [data[row] | {"pass_rate": count / 4} for row, count in passes.items() if 1 <= count <= 3]
    assert list(open_table("o/rows.band.jsonl", "train")) == expected and 0 < len(expected) < len(data)


@pytest.mark.parametrize(
    ("split", "answers"), [("train[:3]", [0, 1, 2]), ("train[90%:]", [17, 18]), ("train[-1:]", [18])]
)
def test_a_split_takes_a_part_of_any_source(project, split, answers):
    table = open_table("data.jsonl", split)
    assert [row["answer"] for row in table] == answers == [table[index]["answer"] for index in range(len(table))]


LEAVES = st.integers() | st.text(max_size=3) | st.none()
KEYS = LEAVES | st.tuples(LEAVES, LEAVES)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.recursive(
        LEAVES | st.sets(KEYS), lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x), max_leaves=8
    )
)
def test_any_value_comes_back_from_json_as_it_was(value):
    assert untagged(json.loads(json.dumps(tagged(value)))) == value


def test_rows_from_python_reach_a_reward_with_their_tuples(project):
    problems = rows(3, 0, 1, [], "rearc", min_examples=3, max_examples=3)

    def gold(completion, task, entry):
        return score(entry["answer"], task, entry)

    data = [row | {"prompt": f"{number}?"} for number, row in enumerate(problems)]
    assert gspo_trainer.evaluate("config.yaml", rewards=gold, data=data).metrics["eval/reward"] == 1


def test_a_built_in_reward_takes_a_tuple_of_answers_as_it_does_a_list(project):
    row = {"prompt": "?", "answer": ("no", "yes"), "completion": "yes"}
    score_command(["config.yaml", f"data.path={saved_rows([row])}", "rewards=exact_match", "score.output=out.jsonl"])
    assert json.loads(Path("out.jsonl").read_text())["reward"] == 1


def test_reasoning_gym_runs_from_settings_alone_and_its_curriculum_follows_the_rewards(project):
    gym = "data.path=builtin:reasoning_gym data.args.task=chain_sum data.args.promote_at=0 rewards=reasoning_gym"
    run = project.train("run", *gym.split(), "steps=7", "scoring.workers=1", "rollout.max_new_tokens=3")
    assert all(str(eval(row["prompt"].rpartition(":")[2].strip(" ="))) == row["answer"] for row in run.samples)
    lengths = [max(len(row["prompt"]) for row in step) for step in grouped(run.samples, "step")]
    assert lengths[0] < lengths[3] < lengths[6]
    assert level_after([0.9, None, 0.9, 0.1, 0.9, 0.9, 0.9, 0.9, 0.9], promote_at=0.8) == 1
    entry = reasoning_gym.create_dataset("chain_sum", size=1, seed=0)[0]
    replies = entry["answer"], f"<think>1</think>so <answer>{entry['answer']}</answer>", f"<think>{entry['answer']}"
    assert [score(reply, "chain_sum", entry) for reply in replies] == [1, 1, 0]
