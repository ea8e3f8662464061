"""Columns that other trainers put in the prompt are used or refused, and never passed over."""

import pytest
import tiny
from data_setup import chat, load, private_cache, write_jsonl  # noqa: F401

from gspo_trainer.errors import UserError


@pytest.mark.parametrize("column", ["system", "System_Prompt"])
def test_a_system_column_comes_first_and_replaces_the_setting(tmp_path, column):
    rows = [{"prompt": "q", column: "own"}, {"prompt": chat(user="r"), column: "own"}, {"prompt": "s", column: ""}]
    train, _, notes = load(write_jsonl(tmp_path / "a.jsonl", rows), system_prompt="all")
    assert [train[index].text.split("\n")[0] for index in range(3)] == [*["<s>system: own"] * 2, "<s>system: all"]
    assert (train[0].content, train[1].messages, notes) == ("q", chat(system="own", user="r"), [])


def test_a_rows_options_reach_the_template_and_count_towards_its_length(tmp_path):
    tokenizer = tiny.tokenizer(chat_template="{{ opening }}" + tiny.CHAT_TEMPLATE)
    cells = [{"opening": "own"}, '{"opening": "text"}', {"opening": None}, {"opening": "long" * 50}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "chat_template_kwargs": cell} for cell in cells])
    train, _, _ = load(path, 100, tokenizer, chat_template_kwargs={"opening": "all"})
    assert [train[index].text.partition("<s>")[0] for index in range(len(train))] == ["own", "text", "all"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "q", "images": ["cat.png"]}, "the model takes only text"),
        ({"prompt": chat(system="one", user="q"), "system": "two"}, "the system column has another"),
        ({"prompt": "q", "chat_template_kwargs": "fast"}, "must hold a mapping"),
    ],
)
def test_a_column_that_cannot_be_used_is_refused_with_its_row(tmp_path, row, cause):
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "fine", "images": []}, row]))


def test_a_row_whose_answer_cell_is_missing_is_dropped(project, capsys):
    (project.folder / "short.csv").write_text("prompt,answer\n" + "".join(f"q{n},{n}\n" for n in range(9)) + "lone\n")
    (project.folder / "my.py").write_text("def score(completion, answer): return float(answer in completion)")
    run = project.train("run", "data.path=short.csv", "data.holdout=0", "rewards=my.py:score", "steps=2")
    assert "its answer is empty" in capsys.readouterr().out and "lone" not in {row["prompt"] for row in run.samples}


def test_a_reward_that_names_an_answer_that_no_row_has_is_refused(project, capsys):
    (project.folder / "bare.csv").write_text("prompt\n" + "".join(f"q{n}\n" for n in range(9)))
    (project.folder / "my.py").write_text("def score(completion, answer=None): return float(completion == answer)")
    assert project.exit_status("run", "data.path=bare.csv", "rewards=my.py:score") == 2
    assert "'answer'" in capsys.readouterr().err
