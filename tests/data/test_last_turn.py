"""A prompt that ends with the assistant's message: continued, or taken as the answer."""

import pytest
from data_setup import TOKENIZER, chat, load, pairs, private_cache, write_jsonl  # noqa: F401

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.columns import BadRow
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import UserError


def ending_with(text, **columns):
    return {"prompt": chat(user="q", assistant=text), **columns}


def test_start_up_counts_the_turns_that_are_continued(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q"}, ending_with("so"), ending_with("so")])
    train, _, notes = load(path)
    assert (train[1].text, train.corrections) == ("<s>user: q\nassistant: so", ())
    assert notes == [
        f"The last message is the assistant's in 2 of 3 rows (first: {path}, line 2), so the model continues it."
    ]


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ([ending_with("34", answer=34)], "taken out"),
        ([ending_with("It is 7.", answer="7")], "taken out"),
        ([ending_with("17 less 10 is 7", answer=7)], "taken out"),
        ([ending_with("答案是7", answer="7")], "taken out"),
        ([ending_with("In Paris", solution=["Lutetia", "paris"])], "taken out"),
        ([ending_with("\\boxed{0.5}", answer="1/2")], "taken out"),
        ([ending_with("7")], "refused"),
        ([ending_with("Paris"), ending_with("Rome")], "refused"),
        ([ending_with("Let me think.", answer="e"), ending_with("Start from 17", answer="7")], "continues"),
        ([ending_with("Let me think."), ending_with("Let me think.")], "continues"),
        ([ending_with("\\boxed{", answer="")], "continues"),
    ],
)
def test_a_turn_that_gives_the_answer_away_never_stays_in_the_prompt_unasked(tmp_path, rows, outcome):
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert load(path, last_turn="continue")[0][0].content == rows[0]["prompt"]
    if outcome == "refused":
        with pytest.raises(UserError, match=r"looks like a finished answer.*data\.last_turn=answer"):
            load(path)
        return
    train, _, (note,) = load(path)
    assert outcome in note and train[0].content == (chat(user="q") if outcome == "taken out" else rows[0]["prompt"])


def test_a_reward_that_misses_its_answer_is_pointed_to_the_key(tmp_path):
    def needs_answer(row):
        if "answer" not in row:
            raise BadRow("there is no column 'answer'.")

    path = write_jsonl(tmp_path / "a.jsonl", [ending_with("7")])
    with pytest.raises(UserError, match=r"no column 'answer'.*data\.last_turn=answer"):
        load(path, check_row=needs_answer)
    assert len(load(path, check_row=needs_answer, last_turn="answer")[0]) == 1


@pytest.mark.parametrize(
    "messages",
    [chat(user="q", assistant="7"), [{"from": "human", "value": "q"}, {"from": "gpt", "value": "7"}]],
    ids=["roles", "ShareGPT"],
)
def test_the_last_turn_can_be_the_answer(tmp_path, messages):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    train, _, notes = load(path, prompt_column="messages", last_turn="answer")
    assert (pairs(train), notes) == ([(chat(user="q"), "7")], [])
    assert (train[0].text, train[0].messages) == ("<s>user: q\nassistant: ", chat(user="q"))
    assert "the last assistant message is out of the prompt in 1 row" in train.corrections


def test_an_answer_column_wins_over_the_turn_where_it_has_a_value(tmp_path):
    rows = [ending_with("It is 7.", answer=answer) for answer in ("7", 0, None, " ", float("nan"))]
    train, _, notes = load(write_jsonl(tmp_path / "a.jsonl", rows), last_turn="answer")
    assert pairs(train) == [(chat(user="q"), answer) for answer in ("7", 0, *["It is 7."] * 3)]
    assert len(notes) == 1 and "comes from its column, and not from the last assistant message, in 2 of 5" in notes[0]


def test_a_last_turn_of_tool_calls_makes_them_the_answer():
    calls = [{"function": {"name": "add", "arguments": {"a": 1}}}]
    row = {"prompt": [*chat(user="q"), {"role": "assistant", "tool_calls": calls}]}
    assert RowReader(DataConfig(last_turn="answer"), TOKENIZER).with_answer(row)["answer"] == calls


def test_rows_with_no_turn_to_take_are_kept_and_counted(tmp_path):
    rows = [ending_with("7"), {"prompt": "text", "answer": "1"}, {"prompt": chat(user="r"), "answer": "2"}]
    train, _, notes = load(write_jsonl(tmp_path / "a.jsonl", rows), last_turn="answer")
    assert pairs(train) == [(chat(user="q"), "7"), ("text", "1"), (chat(user="r"), "2")]
    assert len(notes) == 1 and "finds no last assistant message in 2 of 3 rows" in notes[0]


def test_a_turn_that_leaves_no_prompt_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1: the prompt is empty once"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": chat(assistant="7")}]), last_turn="answer")


def test_a_changed_turn_changes_the_answers_and_not_the_prompts(tmp_path):
    seven = load(write_jsonl(tmp_path / "a.jsonl", [ending_with("7")]), last_turn="answer")[0]
    eight = load(write_jsonl(tmp_path / "b.jsonl", [ending_with("8")]), last_turn="answer")[0]
    assert seven.fingerprint() == eight.fingerprint()
    assert seven.rows_fingerprint() != eight.rows_fingerprint()
