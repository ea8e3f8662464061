"""The `ifeval` recipe's prompts, and the part of its reward that needs no lm-eval."""

import json
import runpy
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import pytest

from gspo_trainer.errors import UserError

FILE = Path(__file__).parents[2] / "configs" / "tools" / "ifeval.py"
recipe = SimpleNamespace(**runpy.run_path(str(FILE)))
ROWS = recipe.training_rows(4000, seed=0)
PROMPT = "Explain glaciers to a ten-year-old. Leave out all commas."
ANSWER = "Glaciers are huge rivers of packed snow that creep down mountains and slowly carve deep valleys."
# No reply can meet both, or the checkers would misread one that tried.
IMPOSSIBLE = [
    {"english_capital", "english_lowercase"},
    {"english_lowercase", "capital_word_frequency"},
    {"english_capital", "capital_word_frequency"},
    {"english_lowercase", "multiple_sections"},
    {"number_paragraphs", "two_responses"},
    {"number_paragraphs", "nth_paragraph_first_word"},
    {"json_format", "number_bullet_lists"},
    {"json_format", "two_responses"},
    {"json_format", "end_checker"},
    {"repeat_prompt", "quotation"},
    {"repeat_prompt", "forbidden_words"},
    {"repeat_prompt", "no_comma"},
    {"repeat_prompt", "json_format"},
]


def constraints(row):
    return {kind.partition(":")[2]: own for kind, own in zip(row["instruction_id_list"], row["kwargs"], strict=True)}


def test_the_seed_alone_decides_the_prompts(tmp_path):
    subprocess.run([sys.executable, FILE, tmp_path / "rows.jsonl", "--count=200"], check=True)
    assert list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())) == ROWS[:200]
    assert recipe.training_rows(200, seed=1) != ROWS[:200]


def test_the_prompts_differ_and_have_one_to_three_constraints_of_every_kind():
    assert len({row["prompt"] for row in ROWS}) == len(ROWS)
    assert {len(constraints(row)) for row in ROWS} == {1, 2, 3}
    assert {kind for row in ROWS for kind in row["instruction_id_list"]} == set(recipe.WORDINGS)


def test_a_prompt_states_all_that_is_checked():
    for row in ROWS:
        values = [value for own in row["kwargs"] for value in own.values()]
        stated = [each for value in values for each in (value if isinstance(value, list) else [value])]
        assert all(str(each) in row["prompt"] for each in [*stated, row["topic"]]), row


def test_the_constraints_of_a_prompt_are_compatible():
    assert set().union(*IMPOSSIBLE) <= {kind.partition(":")[2] for kind in recipe.WORDINGS}
    for row in ROWS:
        own = constraints(row)
        assert len(own) == len(row["kwargs"]), row
        assert not any(set(pair) in IMPOSSIBLE for pair in combinations(own, 2)), row
        forbidden = own.pop("forbidden_words", {}).get("forbidden_words", [])
        required = f"{row['topic']} {[list(each.values()) for each in own.values()]}".lower()
        required_words = "".join(char if char.isalpha() else " " for char in required).split()
        assert not {word.lower() for word in forbidden} & set(required_words), row
        assert not own.get("multiple_sections", {}).get("section_spliter", "").isupper(), row  # capitals are counted
        assert "," not in own.get("end_checker", {}).get("end_phrase", ""), row


@pytest.mark.parametrize(
    ("response", "share"),
    [
        (ANSWER, 1),
        ("", 0),
        ("Glaciers.", 0),
        (PROMPT, 0),
        (ANSWER + " ice" * 60, 0),
        (ANSWER.replace("Glaciers", "They"), 0),
        (f"{ANSWER} {' '.join(recipe.TOPICS)}", 0),
        (f"{PROMPT} {ANSWER}", 0.5),
        (f'"<<ice>> {ANSWER.lower()} p.s. brr"', 0.5**4),
    ],
)
def test_only_a_real_answer_keeps_its_whole_score(response, share):
    assert recipe.credit(response, PROMPT, ["punctuation:no_comma"], "glaciers")[0] == share


def test_a_habit_that_was_asked_for_costs_nothing():
    assert recipe.credit(ANSWER.upper(), PROMPT, ["change_case:english_capital"], "glaciers") == (1, "")


def test_naming_a_topic_counts_for_that_topic_alone():
    filler = ANSWER.removeprefix("Glaciers")
    for named in recipe.TOPICS:
        assert [topic for topic in recipe.TOPICS if recipe.credit(named + filler, PROMPT, [], topic)[0]] == [named]


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "langdetect", None)
    with pytest.raises(UserError, match=r"pip install 'lm-eval\[ifeval\]'"):
        recipe.Reward()
