"""Which cells `data.prompt_template` writes, reports and refuses."""

import datasets
import pytest
from data_setup import chat, contents, load, private_cache, write_jsonl  # noqa: F401

from gspo_trainer.errors import UserError


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("", "the prompt is empty"),
        (" \n", "the prompt is empty"),
        ([], "the prompt is empty"),
        (None, "is empty"),
        (float("nan"), "is empty"),
        (chat(user="q"), r"holds chat messages.*\[0\]\[content\]\}"),
        ([{"from": "human", "value": "q"}], r"holds chat messages.*\[0\]\[value\]\}"),
        (chat(user=[{"type": "text", "text": "q"}]), "holds chat messages"),
        ([{"type": "text", "text": "q"}], r"holds chat messages.*\[0\]\[text\]\}"),
        (chat(user="q")[0], "holds chat messages"),
        (str(chat(user="q")), "holds chat messages"),
    ],
)
@pytest.mark.parametrize("template", ["Q: {question}", "Q: {info[question]}"])
def test_a_cell_that_makes_no_prompt_is_refused_with_its_row(tmp_path, template, cell, message):
    rows = [{"question": value, "info": {"question": value}} for value in ("fine", cell)]
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        load(write_jsonl(tmp_path / "a.jsonl", rows), prompt_template=template)


def test_an_optional_cell_may_be_empty_and_is_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "add", "input": text} for text in ("1 2", "", "")])
    train, _, notes = load(path, prompt_template="{instruction}\n{input}")
    assert (contents(train), train.corrections) == (["add\n1 2", "add\n", "add\n"], ())
    assert notes == [f"'input', which data.prompt_template uses, is empty in 2 of 3 rows (first: {path}, line 2)."]


def test_nan_is_refused_beside_a_full_cell_too(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "add", "input": float("nan")}])
    with pytest.raises(UserError, match=r"'input' is empty: data\.prompt_template would write it as 'nan'"):
        load(path, prompt_template="{instruction}\n{input}")


def test_the_text_nan_is_kept_and_reported(tmp_path):
    (tmp_path / "a.csv").write_text("word,answer\nnan,1\n")
    train, _, notes = load(tmp_path / "a.csv", prompt_template="Spell {word}")
    assert contents(train) == ["Spell nan"]
    assert notes[0].startswith("'word' is the text 'nan' in 1 of 1 row")


@pytest.mark.parametrize(
    ("template", "cell", "prompt"),
    [
        ("Use {cell}", [3, 4], "Use [3, 4]"),
        ("Use {cell}", 0, "Use 0"),
        ("Use {cell}", False, "Use False"),
        ("Use {cell:.1f}", 0.25, "Use 0.2"),
        ("Use {cell}", [{"from": "a", "to": "b", "value": 1}], "Use [{'from': 'a', 'to': 'b', 'value': 1}]"),
        ("Rate {cell!s}", chat(user="q"), "Rate [{'role': 'user', 'content': 'q'}]"),
    ],
)
def test_numbers_and_lists_are_written_as_python_does(tmp_path, template, cell, prompt):
    train, _, notes = load(write_jsonl(tmp_path / "a.jsonl", [{"cell": cell}]), prompt_template=template)
    assert (contents(train), notes) == ([prompt], [])


def test_bytes_are_refused(tmp_path):
    datasets.Dataset.from_list([{"question": b"q"}]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="'question' holds bytes"):
        load(tmp_path / "a.parquet", prompt_template="Q: {question}")
