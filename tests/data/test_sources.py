"""Globs, folders, saved datasets and parquet; TRL's and verl's layouts; the cache."""

import tracemalloc
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from data_setup import contents, load, numbered, pairs, private_cache, write_jsonl  # noqa: F401
from datasets import Dataset, DatasetDict

from gspo_trainer.errors import UserError


def questions(*numbers):
    return [f"question {number}" for number in numbers]


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", numbered(3))
    write_jsonl(tmp_path / "test.jsonl", numbered(2, start=3))
    (tmp_path / "LICENSE").write_text("Not data.")
    return tmp_path


def test_a_folder_has_the_splits_that_its_file_names_give(folder):
    train, held_out, notes = load(folder, eval_split="test")
    assert (contents(train), contents(held_out), notes) == (questions(0, 1, 2), questions(3, 4), [])
    assert contents(load(folder, split="test")[0]) == questions(3, 4)
    assert contents(load(folder / "train.jsonl", eval_path=str(folder))[1]) == questions(3, 4)


def test_a_missing_split_lists_those_present(folder):
    with pytest.raises(UserError, match=r"no split 'dev'\. Its splits are train, test"):
        load(folder, eval_split="dev")


def test_a_folder_laid_out_as_on_the_hub_has_subsets(tmp_path):
    card = "---\nconfigs:\n"
    for subset, start in (("easy", 0), ("hard", 10)):
        Dataset.from_list(numbered(2, start)).to_parquet(tmp_path / subset / "train-00000-of-00001.parquet")
        card += f"- config_name: {subset}\n  data_files:\n  - split: train\n    path: {subset}/train-*\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    assert contents(load(tmp_path, subset="hard")[0]) == questions(10, 11)
    for subset in (None, "medium"):
        with pytest.raises(UserError, match=r"easy.*hard"):
            load(tmp_path, subset=subset)


def test_a_recipes_subset_does_not_stop_a_folder_that_has_none(folder):
    assert contents(load(folder, subset="main")[0]) == questions(0, 1, 2)


def test_without_a_card_a_subset_is_the_folder_of_that_name(tmp_path):
    for subset, start in (("easy", 0), ("hard", 10)):
        (tmp_path / subset).mkdir()
        write_jsonl(tmp_path / subset / "train.jsonl", numbered(2, start))
    assert contents(load(tmp_path, subset="hard")[0]) == questions(10, 11)


def test_a_single_file_is_never_its_own_held_out_split(tmp_path):
    train, held_out, notes = load(write_jsonl(tmp_path / "a.jsonl", numbered(10)), eval_split="test", holdout=2)
    assert (len(train), len(held_out)) == (8, 2)
    assert "has no splits" in notes[0]


def test_saved_datasets_load_whatever_format_they_were_saved_in(tmp_path):
    train, test = (Dataset.from_list([{"prompt": name, "answer": 7}]).with_format("numpy") for name in "ab")
    train.save_to_disk(tmp_path / "one")
    DatasetDict(train=train, validation=test).save_to_disk(tmp_path / "two")
    assert repr(pairs(load(tmp_path / "one")[0])) == "[('a', 7)]"
    loaded = load(tmp_path / "two", eval_path=str(tmp_path / "two"))
    assert repr([pairs(loaded[0]), pairs(loaded[1])]) == "[[('a', 7)], [('b', 7)]]"


def test_a_glob_joins_its_files_in_name_order_and_errors_name_the_file(tmp_path):
    write_jsonl(tmp_path / "part-1.jsonl", numbered(1, start=1))
    (tmp_path / "part-0.csv").write_text("prompt\nquestion 0\n")
    assert contents(load(tmp_path / "part-*")[0]) == questions(0, 1)
    write_jsonl(tmp_path / "part-2.jsonl", [{"prompt": ""}])
    with pytest.raises(UserError, match=r"part-2\.jsonl, line 1"):
        load(tmp_path / "part-*")


def test_parquet_shards_and_names_with_brackets(tmp_path):
    for start in (0, 2):
        Dataset.from_list(numbered(2, start)).to_parquet(tmp_path / f"shard{start}.parquet")
    assert contents(load(tmp_path / "*.parquet")[0]) == questions(0, 1, 2, 3)
    assert contents(load((tmp_path / "shard2.parquet").rename(tmp_path / "a[1].parquet"))[0]) == questions(2, 3)


def test_verls_parquet_layout_needs_no_settings(tmp_path, monkeypatch):
    row = {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "3+4?"}],
        "reward_model": {"style": "rule", "ground_truth": "007"},
        "extra_info": {"index": 0},
    }
    Dataset.from_list([row]).to_parquet(tmp_path / "train.parquet")
    monkeypatch.setenv("HOME", str(tmp_path))
    prompt = load("~/train.parquet")[0][0]
    assert (prompt.text, prompt.row) == ("<s>user: 3+4?\nassistant: ", row | {"answer": "007"})


def test_trls_conversational_layout_needs_no_settings(tmp_path):
    chats = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "x"}]]
    Dataset.from_list([{"prompt": chat, "solution": "1"} for chat in chats]).to_parquet(tmp_path / "a.parquet")
    assert pairs(load(tmp_path / "a.parquet")[0]) == [(chat, "1") for chat in chats]


def test_the_builtin_tasks_answers_are_right():
    train = load("builtin:arithmetic")[0]
    for prompt, answer in pairs(train.where(slice(None, None, 37))):
        first, sign, second = prompt.removeprefix("What is ").removesuffix("?").split()
        assert int(answer) == int(first) + int(sign + second)
    assert len(set(train.scan.hashes)) == 3600


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.jsonl", "no file or folder"),
        ("./gone", "no file or folder"),
        ("*.csv", "No file matches"),
        (".", "Cannot"),
    ],
)
def test_a_path_that_leads_nowhere(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        load(path)


@pytest.mark.parametrize("settings", [{}, {"subset": "main", "revision": "v1"}])
def test_a_hub_id_that_cannot_be_reached_is_a_users_error(monkeypatch, settings):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Cannot read owner/name"):
        load("owner/name", **settings)


def test_the_cache_is_reused_until_the_file_changes(tmp_path):
    def cache_file(prompts):
        return Path(prompts.scan.table.dataset.cache_files[0]["filename"])

    path = write_jsonl(tmp_path / "a.jsonl", numbered(2))
    first = load(path)[0]
    written = cache_file(first).stat().st_mtime_ns
    assert cache_file(load(path)[0]).stat().st_mtime_ns == written
    second = load(write_jsonl(path, numbered(2, start=5)))[0]
    assert (contents(first), contents(second)) == (questions(0, 1), questions(5, 6))
    assert list(cache_file(second).parent.glob("*.arrow")) == [cache_file(second)]


@pytest.mark.parametrize("count", [1, 50, 51, 1000, 1001])
def test_every_row_of_a_text_file_is_found_by_its_index(tmp_path, count):
    table = load(write_jsonl(tmp_path / "a.jsonl", numbered(count)))[0].scan.table
    assert list(table) == [table[index] for index in range(len(table))] == numbered(count)
    assert table.place(count - 1).endswith(f"a.jsonl, line {count}")


def test_a_failed_read_is_not_cached(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*numbered(1500), "bad"])
    for _ in range(2):
        with pytest.raises(UserError, match="line 1501"):
            load(path)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_rows_are_not_held_as_python_objects(tmp_path, suffix):
    rows = Dataset.from_dict({"prompt": [f"{number} " + "x" * 2000 for number in range(15_000)]})
    write = {"jsonl": Dataset.to_json, "parquet": Dataset.to_parquet}[suffix]
    write(rows, tmp_path / f"a.{suffix}")
    tracemalloc.start()
    try:
        train = load(tmp_path / f"a.{suffix}")[0]
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(train) == 15_000
    assert kept < rows.data.nbytes / 10
    assert peak < rows.data.nbytes / 2
