"""Folders, shards and lists: every file is read with its own values, or is named."""

import gzip
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from data_setup import private_cache  # noqa: F401
from datasets import Dataset

from gspo_trainer.data.sources.tables import open_table
from gspo_trainer.errors import UserError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, *rows):
    """Write rows in the format that the name gives. By default there is one, whose prompt is the file's name."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = list(rows) or [{"prompt": path.name}]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["prompt"])
        book.active.append([path.name])
        book.save(path)
    elif path.suffix == ".csv":
        path.write_text(f"prompt\n{path.name}\n")
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    else:
        path.write_text(lines)


def prompts(table):
    return [row["prompt"] for row in table]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["training_geometry.jsonl"], ["algebra.jsonl", "calculus.jsonl"]),
        (["a.jsonl", "b.jsonl"], ["c.csv"]),
        (["train.parquet"], ["train.jsonl"]),
        (["train.jsonl"], ["train.jsonl.gz"]),
        (["a.csv"], ["b.xlsx", "c.xlsx", "metadata.jsonl"]),
        (["a.jsonl"], ["a.jsonl.1", "more.zip"]),
        (["train/a.jsonl"], ["extra/b.jsonl"]),
        (["a.jsonl", "b.jsonl.gz", "c.ndjson", "more/d.JSONL"], []),
        (["train.xlsx"], []),
        (["train_1_train.jsonl"], []),
    ],
)
def test_each_file_of_a_folder_is_read_once_or_named(read, left_out):
    for name in [*read, *left_out, ".hidden.jsonl", "~$lock.xlsx", "make.py"]:
        write(f"sums/{name}")
    table = open_table("sums", "train")
    assert prompts(table) == [Path(name).name for name in read]
    if left_out:
        assert table.notes[0].startswith(f"sums: left out {', '.join(left_out)}. ")
    else:
        assert table.notes == ()


def test_a_missing_split_also_names_the_files_that_belong_to_none():
    write("sums/algebra.jsonl")
    write("sums/unit_test_cases.jsonl")
    with pytest.raises(UserError, match=r"no split 'train'.*left out algebra\.jsonl"):
        open_table("sums", "train")


def test_splits_may_differ_in_format():
    write("sums/train.csv")
    write("sums/test.jsonl")
    assert [prompts(open_table("sums", split)) for split in ("train", None)] == [["train.csv"], ["test.jsonl"]]


def test_a_subset_that_a_folder_lacks_is_told():
    write("sums/hard/train.jsonl")
    assert open_table("sums", "train", "hrad").notes == ("sums has no subset 'hrad', so the whole folder is read.",)


def test_a_card_accounts_for_the_files_of_all_its_subsets():
    for name in ("easy.jsonl", "hard/a.jsonl", "new.jsonl"):
        write(f"sums[1]/{name}")
    card = "---\nconfigs:\n- {config_name: easy, data_files: easy.jsonl, default: true}\n"
    Path("sums[1]/README.md").write_text(card + "- {config_name: hard, data_dir: hard}\n---\n")
    table = open_table("sums[1]", "train")
    assert prompts(table) == ["easy.jsonl"]
    assert table.notes[0].startswith("sums[1]: left out new.jsonl. ")
    assert prompts(open_table("sums[1]", "train", "hard")) == ["a.jsonl"]
    Path("sums[1]/easy.jsonl").unlink()
    with pytest.raises(UserError, match=r"No such file.*easy\.jsonl"):
        open_table("sums[1]", "train")


def test_a_glob_names_the_folders_and_empty_files_that_it_matches():
    write("sums/a.jsonl")
    write("sums/more/b.jsonl")
    Path("sums/empty.jsonl").touch()
    assert open_table("sums/*", None).notes == (
        "sums/*: left out the folders sums/more. Write ** to look inside them.",
        "sums/empty.jsonl: the file has no rows.",
    )
    everything = open_table("sums/**", None)
    assert (prompts(everything), len(everything.notes)) == (["a.jsonl", "b.jsonl"], 1)


@pytest.mark.parametrize("path", ["shards", "shards/*.parquet"])
def test_shards_keep_their_own_types_and_keys(path):
    rows = [
        {"prompt": "a", "answer": 7, "extra_info": {"index": 0}},
        {"prompt": "b", "answer": "007", "extra_info": {"level": "hard"}},
        {"prompt": "c", "answer": 7.5, "extra_info": {"index": "x"}, "hint": "h"},
    ]
    for number, row in enumerate(rows):
        write(f"shards/train-{number}.parquet", row)
    table = open_table(path, "train")
    assert repr(list(table)) == repr([table[index] for index in range(len(table))]) == repr(rows)
    assert table.place(1) == "shards/train-1.parquet, row 1"


def test_a_shard_that_only_lacks_something_of_the_first_gets_none_there():
    write("0.parquet", {"prompt": "a", "answer": "1", "extra_info": {"index": 0, "level": "easy"}})
    write("1.parquet", {"prompt": "b", "extra_info": {"index": 1}})
    assert open_table("*.parquet", None)[1] == {
        "prompt": "b",
        "answer": None,
        "extra_info": {"index": 1, "level": None},
    }
    assert open_table("1.parquet", None)[0] == {"prompt": "b", "extra_info": {"index": 1}}


def test_a_list_joins_files_globs_and_folders_in_its_order():
    for name in ("z.jsonl", "parts/1.parquet", "parts/2.csv", "sums/train.jsonl", "sums/stray.jsonl"):
        write(name)
    table = open_table(["z.jsonl", "sums", "parts/*"], "train")
    assert prompts(table) == ["z.jsonl", "train.jsonl", "1.parquet", "2.csv"]
    assert [table.place(index) for index in (1, 3)] == ["sums/train.jsonl, line 1", "parts/2.csv, line 2"]
    assert (table.name, table.has_splits) == ("z.jsonl, sums, parts/*", False)
    assert "left out stray.jsonl" in table.notes[0]


def test_a_list_of_folders_has_their_splits():
    for name in ("a/train.jsonl", "a/test-a.jsonl", "b/train.jsonl", "b/test-b.jsonl"):
        write(name)
    table = open_table(["a", "b"], "test")
    assert (prompts(table), table.has_splits) == (["test-a.jsonl", "test-b.jsonl"], True)


def test_a_list_tells_of_repeats_and_refuses_what_is_missing():
    write("a.jsonl")
    table = open_table(["a.jsonl", "*.jsonl"], None)
    assert len(table) == 2 and "more than once" in table.notes[0]
    with pytest.raises(UserError, match=r"no file or folder b\.jsonl\.gz"):
        open_table(["a.jsonl", "b.jsonl.gz"], None)
    with pytest.raises(UserError, match="is empty"):
        open_table([], None)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("name", ["dir[1]", "a${x}", "a::b", "what?"])
def test_a_name_that_exists_is_never_a_pattern(monkeypatch, name, suffix):
    monkeypatch.setenv("x", "other")
    write(f"{name}/train {name}.{suffix}", {"prompt": "mine"})
    write(f"dir1/train.{suffix}")
    for path in (name, f"{name}/*.{suffix}", f"{name}/train {name}.{suffix}"):
        assert prompts(open_table(path, "train")) == ["mine"]


@pytest.mark.parametrize("name", ["dir[1]", "a${x}"])
def test_a_saved_dataset_may_have_such_a_name(name):
    Dataset.from_list([{"prompt": "mine"}]).save_to_disk("saved")
    Path("saved").rename(name)
    assert prompts(open_table(name, "train")) == ["mine"]
