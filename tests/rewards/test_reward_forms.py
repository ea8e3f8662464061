"""The native, TRL and verl forms, and how an entry finds its function."""

import sys

import datasets
import pytest
import tiny
import trl.rewards
from reward_setup import group, ours, running, scores, totals

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow
from gspo_trainer.data.prompts import load_prompts
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import UserError
from gspo_trainer.types import Group

CHAT = [{"role": "user", "content": "question"}]
FORMS = [
    *("value", "async_value", "wrapped_async_value", "value_from_its_own_loop"),
    *("batch_values", "async_batch_values", "verl_value", "async_verl_value"),
]


@pytest.mark.parametrize("workers", [0, 2])
def test_every_form_gives_the_same_scores(workers):
    with running([ours(name) for name in FORMS], workers) as scorer:
        for _ in range(2):
            parts = [score.parts for score in scores(scorer, group(["1", "0.5"], answer=1), group(["-2"], answer=1))]
            assert parts == [dict.fromkeys(FORMS, expected) for expected in (1, 0.5, -2)]


@pytest.mark.parametrize("workers", [0, 1])
def test_args_reach_functions_factories_and_classes(workers):
    rewards = [ours(name, args={"factor": factor}) for name, factor in (("times", 1), ("scaled", 10), ("Scaled", 100))]
    assert totals(rewards, group(["2"]), workers=workers) == [222]


def test_a_native_reward_gets_what_it_names():
    seen = []
    totals(ours("native_spy", args={"seen": seen}), group(["a"], prompt_text="user: question", Level=4, unused=1))
    assert seen == [("a", "question", "user: question", [97], False, 3, 20, 4, 5)]


def test_a_trl_reward_gets_a_list_for_each_column():
    seen = {"": None}
    with running(ours("trl_spy", args={"seen": seen})) as scorer:
        first, *_ = scores(scorer, group(["a", "b"], "p", level=1, step=7), group(["c"], "q", level=2, step=8))
    assert (seen["prompts"], seen["completions"]) == (["p", "p", "q"], ["a", "b", "c"])
    assert (seen["completion_ids"], seen["level"], seen["step"]) == ([[97], [98], [99]], [1, 1, 2], [7, 7, 8])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (2, 10)
    assert first.extras == {"trl_spy/share": 0.25}


def test_chat_true_gives_a_trl_reward_messages():
    plain, seen = group(["a"]), {"": None}
    prompt = RowReader(DataConfig(chat=True), tiny.tokenizer()).prompt({"prompt": "question"})
    totals(ours("trl_spy", args={"seen": seen}), Group(prompt, plain.episodes))
    assert (seen["prompts"], seen["completions"]) == ([CHAT], [[{"role": "assistant", "content": "a"}]])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("accuracy_reward", {}),
        ("reasoning_accuracy_reward", {}),
        ("think_format_reward", {}),
        ("get_cosine_scaled_reward", {"max_len": 40}),
        ("get_repetition_penalty_reward", {"ngram_size": 2}),
        ("get_soft_overlong_punishment", {"max_completion_len": 40, "soft_punish_cache": 25}),
    ],
)
def test_trls_own_rewards_run_unmodified(name, args):
    sampled = group(
        ["<think>hm</think> \\boxed{\\frac{1}{2}}", "\\boxed{3}", "ha ha ha ha ha ha"], CHAT, solution="$0.5$"
    )
    function = getattr(trl.rewards, name)(**args) if args else getattr(trl.rewards, name)
    expected = function(
        completions=[[{"role": "assistant", "content": episode.completion}] for episode in sampled.episodes],
        completion_ids=[response.ids for response in sampled.responses],
        solution=["$0.5$"] * 3,
    )
    assert len(set(expected)) > 1
    assert totals({"fn": f"trl.rewards:{name}", "args": args}, sampled) == expected


def test_a_trl_reward_that_wants_messages_points_to_data_chat():
    with pytest.raises(UserError, match=r"set data\.chat=true"):
        totals("trl.rewards:think_format_reward", group(["a"]))


@pytest.fixture
def load_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def load(row, scorer):
        datasets.Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
        reader = RowReader(DataConfig(path=str(tmp_path / "train.parquet")), tiny.tokenizer())
        return load_prompts(reader, None, scorer.check_row, print)[0]

    return load


def test_a_verl_reward_gets_verls_four_arguments_from_verls_parquet(load_parquet):
    row = {"data_source": "sums", "prompt": CHAT, "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 4}}
    sampled, seen = group(["a"]), {"": None}
    with running(ours("verl_spy", args={"seen": seen})) as scorer:
        prompt = load_parquet(row | {"answer": "left over from the source"}, scorer)[0]
        scores(scorer, Group(prompt, sampled.episodes))
    assert seen == {
        "": None,
        "data_source": "sums",
        "solution_str": "a",
        "ground_truth": "7",
        "extra_info": {"index": 4},
    }


def test_a_missing_column_fails_when_the_data_loads(load_parquet):
    message = "row 1: the reward 'times' asks for 'factor'.*Did you mean 'facter'.*The columns are: prompt, facter"
    with running(ours("times")) as scorer, pytest.raises(UserError, match=message):
        load_parquet({"prompt": "a", "facter": 2}, scorer)


@pytest.mark.parametrize(
    ("reward", "column"),
    [("math", "answer"), (ours("verl_value"), "answer"), ("trl.rewards:accuracy_reward", "solution")],
)
def test_each_form_names_the_column_it_lacks(reward, column):
    with running(reward) as scorer, pytest.raises(BadRow, match=f"asks for '{column}'.*columns are: prompt, gold"):
        scorer.check_row({"prompt": "a", "gold": 1})


@pytest.mark.parametrize(
    ("parameters", "column"),
    [
        ("completion, answer=None", "answer"),
        ("completions, solution=None, **columns", "solution"),
        ("solution_str, ground_truth=None", "answer"),
    ],
)
def test_an_optional_answer_must_be_in_some_row(project, parameters, column):
    (project / "optional.py").write_text(f"def score({parameters}): return 1\n")
    with running("optional.py:score") as scorer:
        (reward,) = scorer.rewards
        for row in ({"gold": 7}, {column: None}):
            scorer.check_row(row)
        with pytest.raises(UserError, match=r"'score' asks for '\w+', but no row has one"):
            reward.require_answer()
        for row in ({column: 0}, {}):
            scorer.check_row(row)
        reward.require_answer()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_a_file_may_import_its_neighbour_and_share_a_name_with_a_library(project):
    (project / "neighbour_of_reward.py").write_text("BONUS = 10\n")
    source = "import random\nfrom neighbour_of_reward import BONUS\n"
    (project / "random.py").write_text(source + "def score(completion): return BONUS + random.choice([1])\n")
    (project / "module_of_reward.py").write_text("def other(completion): return 100\n")
    assert totals(["random.py:score", "module_of_reward:other"], group(["a"]), workers=1) == [111]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("mine.py", "Name the function"),
        ("gone.py:score", "no reward file gone.py"),
        ("mine.py:scor", "no function 'scor'. Did you mean 'score'"),
        ("not_installed:score", "No module named 'not_installed'"),
        ("broken.py:score", r'(?s)broken.py", line 2.*ZeroDivisionError'),
        ({"fn": "mine.py:score", "args": {"bonsu": 1}}, "no argument 'bonsu'. Did you mean 'bonus'"),
        ("regex", "needs 'pattern'"),
        ("judge", "needs 'base_url'"),
        ({"fn": "regex", "args": {"pattern": "("}}, "not valid"),
    ],
)
def test_a_bad_entry_is_explained_each_time(project, entry, message):
    (project / "mine.py").write_text("def score(completion, bonus=0): return 1\n")
    (project / "broken.py").write_text("def score(completion): return 1\n1 / 0\n")
    for _ in range(2):
        with pytest.raises(UserError, match=message):
            totals(entry)
