"""Runs with several tasks."""

import json
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
import talker
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import assert_identical, grouped

from gspo_trainer.cli.commands import eval_command, score_command
from gspo_trainer.cli.compose import compose
from gspo_trainer.config.tasks import place_in_a_task
from gspo_trainer.config.validation import task_configs
from gspo_trainer.errors import UserError

TASKS = """
tasks:
  numbers: {weight: 3}
  words:
    data: {path: words.jsonl, prompt_column: word}
    rewards: [rewards.py:vowels, {fn: length, weight: 0.1}]
    weight: 2
  unseen:
    data: {path: unseen.jsonl}
    weight: 0
"""


@pytest.fixture
def mixture(project):
    words = [{"word": f"w{number}", "data_source": f"set/{number % 2}"} for number in range(12)]
    Path("words.jsonl").write_text("\n".join(map(json.dumps, words)))
    Path("unseen.jsonl").write_text("\n".join(json.dumps({"prompt": f"u{n}", "answer": n}) for n in range(4)))
    Path("config.yaml").write_text(Path("config.yaml").read_text() + TASKS)
    return project


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_any_position_is_that_of_the_merged_order_and_every_stretch_has_each_share(weights):
    shares = {str(task): Fraction(weight, sum(weights)) for task, weight in enumerate(weights)}
    due = sorted(((n + Fraction(1, 2)) / share, task, n) for task, share in shares.items() for n in range(60))
    order = [place_in_a_task(shares, position) for position in range(60)]
    assert order == [(task, n) for _, task, n in due[:60]]
    counts = Counter(task for task, _ in order[7:40])
    assert all(abs(counts[task] - 33 * share) <= 3 for task, share in shares.items())


def test_each_task_has_its_share_its_rewards_and_its_metrics(mixture, capsys):
    run = mixture.write_reports().train("run")
    printed = capsys.readouterr().out
    assert "unseen: only evaluated" in printed and "task words" in printed and "  unseen: " in printed
    for rows, metrics in zip(grouped(run.samples, "step"), run.metrics[1:], strict=True):
        assert Counter(row["task"] for row in rows) == {"numbers": 12, "words": 8}
        for task, names in (("numbers", {"mixed"}), ("words", {"vowels", "length"})):
            own = [row for row in rows if row["task"] == task]
            assert all(set(row["rewards"]) == names for row in own)
            assert metrics[f"task/{task}/reward"] == pytest.approx(sum(row["reward"] for row in own) / len(own))
        assert sum(metrics.get(f"task/words/set/{n}/prompts", 0) for n in (0, 1)) == 2
    assert [run.metrics[-1][f"eval/{task}/prompts"] for task in ("numbers", "words", "unseen")] == [3, 3, 4]
    assert "Task: unseen" in (run.path / "report.html").read_text()
    card = (run.path / "final" / "README.md").read_text()
    assert "words.jsonl" in card and str(mixture.folder) not in card

    score_command(["run", "score.output=scores.jsonl"])
    scores = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    assert scores == [{name: row[name] for name in ("reward", "rewards", "task")} for row in run.samples]
    capsys.readouterr()
    eval_command(["run", "--json"])
    assert json.loads(capsys.readouterr().out)["eval/words/reward"] == run.metrics[-1]["eval/words/reward"]


def test_a_mixture_resumes_exactly_and_only_its_held_out_tasks_may_change(mixture, capsys):
    settings = "eval.every=1", "checkpoint.best=null", "steps=2"
    whole = mixture.train("whole", *settings)
    mixture.train("parts", *settings, "steps=1")
    assert mixture.exit_status("parts", *settings, "tasks.words.weight=1") == 2
    assert "allow_changes=[tasks]" in capsys.readouterr().err
    assert_identical(mixture.train("parts", *settings), whole)
    more = "tasks.more.data.path=unseen.jsonl", "tasks.more.weight=0"
    assert "eval/more/reward" in mixture.train("parts", *settings, "steps=3", *more).metrics[-1]


def test_a_typed_key_that_no_task_would_take_is_refused(mixture, capsys):
    assert (
        mixture.exit_status("run", "tasks.numbers.rewards=length", "tasks.unseen.rewards=length", "rewards=math") == 2
    )
    assert "rewards is not used" in capsys.readouterr().err


def test_one_task_can_have_tools_while_another_has_none(project):
    settings = f"model.name={talker.save('talker')} rollout.max_new_tokens=40 steps=1 eval.max_prompts=0"
    run = project.train("run", *settings.split(), "tasks.plain.weight=1", f"tasks.calls.tools={talker.TASKS}:add")
    assert {(row["task"], "messages" in row) for row in run.samples} == {("plain", False), ("calls", True)}


def test_a_plain_run_is_split_by_data_source(mixture):
    Path("config.yaml").write_text(Path("config.yaml").read_text().removesuffix(TASKS))
    run = mixture.train("run", "steps=1", "data.path=words.jsonl", "data.prompt_column=word", "rewards=length")
    assert run.metrics[1]["task/set/0/prompts"] + run.metrics[1]["task/set/1/prompts"] == 5
    assert "task" not in run.samples[0]


def tasks_with(*overrides):
    shared = {"model": {"name": "m"}, "data": {"path": "d", "split": "s", "holdout": 9}, "rewards": "math"}
    own = {"data": {"path": "e"}, "rewards": {"fn": "regex", "args": {"pattern": "x"}}}
    (config,) = compose([shared | {"tasks": {"a": own}}], overrides, [])
    return task_configs(config)


def test_overrides_reach_into_a_task():
    tasks = tasks_with("tasks.a.rewards.regex.weight=2", "tasks.a.data.system_prompt=Hi, you", "tasks.b.data.path=1")
    assert (tasks["a"].rewards["weight"], tasks["a"].data.system_prompt) == (2, "Hi, you")
    assert (tasks["b"].rewards, tasks["b"].data.path, tasks["b"].data.split, tasks["b"].data.holdout) == (
        "math",
        "1",
        "train",
        9,
    )
    assert tasks_with("tasks.a.rewards={fn:length}")["a"].rewards == {"fn": "length"}
    assert tasks_with("tasks.c.rewards=length")["c"].rewards == "length"
    assert tasks_with("tasks.c.rewards.math.weight=2")["c"].rewards == {"fn": "math", "weight": 2}
    assert list(tasks_with("tasks.a.weight=0")) == ["main", "a"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.a.wieght=2", "Did you mean 'weight'"),
        ("tasks.a.data.pth=x", "tasks.a: Unknown key 'data.pth'"),
        ("tasks.a.weight=-1", "at least 0"),
        ("tasks.a.rewards=maths", "tasks.a: Unknown reward"),
        ("tasks.data.path=x", "cannot name a task"),
        ("tasks.a=file.jsonl", "must hold keys"),
    ],
)
def test_a_mistake_names_its_task(override, message):
    with pytest.raises(UserError, match=message):
        tasks_with(override)
