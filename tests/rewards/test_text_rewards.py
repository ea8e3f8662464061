"""The built-in rewards that only look at the text."""

import pytest
from reward_setup import group, running, totals

from gspo_trainer.data.columns import Unscorable


def test_exact_match():
    sampled = group([" Paris\n", "paris", "Paris, France", "<think>Rome?</think>Paris"], answer="Paris")
    assert totals("exact_match", sampled) == [1, 0, 0, 1]
    assert totals({"fn": "exact_match", "args": {"ignore_case": True}}, sampled) == [1, 1, 0, 1]
    assert totals("exact_match", group(["caf\u00e9", "cafe"], answer="cafe\u0301")) == [1, 0]


@pytest.mark.parametrize(("answer", "expected"), [("007", [0, 1]), (7, [1, 0]), (["7", "007"], [1, 1]), (0, [0, 0])])
def test_exact_match_compares_answers_as_written(answer, expected):
    assert totals("exact_match", group(["7", "007"], answer=answer)) == expected


@pytest.mark.parametrize("name", ["exact_match", "last_number"])
@pytest.mark.parametrize("answer", [None, " ", [], float("nan")])
def test_an_empty_answer_is_reported_and_never_matched(name, answer):
    assert totals(name, group(["", "None"], answer=answer)) == [None, None]
    with running(name) as scorer:
        scorer.check_scorable({"answer": 0})
        with pytest.raises(Unscorable, match=f"'{name}' cannot read the answer"):
            scorer.check_scorable({"answer": answer})


def test_an_answer_given_in_args_needs_no_column():
    reward = {"fn": "exact_match", "args": {"answer": "yes"}}
    assert totals(reward, group(["yes", "no"])) == [1, 0]
    with running(reward) as scorer:
        assert scorer.check_scorable({"prompt": "a"}) is None


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or 8", "7", 0),
        ("1,200.0", "#### 1200", 1),
        ("1200", "1.2E+03", 1),
        ("it is \N{MINUS SIGN}3", -3, 1),
        ("5-3", -3, 0),
        ("no number", 0, 0),
        ("about .5", "1/2", 1),
        ("(3, 8)", "(3,8)", 1),
        ("(8, 3)", "(3,8)", 0),
        ("8", "(3,8)", 0),
    ],
)
def test_last_number(response, answer, score):
    assert totals("last_number", group([response], answer=answer)) == [score]


def test_regex():
    sampled = group(["<a>1\n2</a>", "so <a>1</a>", "1"])
    assert totals({"fn": "regex", "args": {"pattern": "<a>.+</a>"}}, sampled) == [1, 1, 0]
    assert totals({"fn": "regex", "args": {"pattern": "<a>.+</a>", "fullmatch": True}}, sampled) == [1, 0, 0]


@pytest.mark.parametrize(
    ("response", "unopened", "opened"),
    [
        ("<think>hm</think>7", 1, 0),
        ("hm</think>\n7", 0, 1),
        ("<think>hm</think> ", 0, 0),
        ("<think>hm", 0, 0),
        ("so <think>hm</think>7", 0, 0),
        ("<think>a</think><think>b</think>7", 0, 0),
        ("7", 0, 0),
    ],
)
def test_think_format_knows_whether_the_template_opened_the_block(response, unopened, opened):
    texts = ("user: use <think> tags\nassistant: ", "user: hi\nassistant: <think>\n")
    assert totals("think_format", *(group([response], prompt_text=text) for text in texts)) == [unopened, opened]


def test_length_falls_to_minus_one_at_the_limit():
    sampled = group(["x" * size for size in (1, 16, 18, 20)])
    assert totals("length", sampled) == [0, 0, -0.5, -1]
    assert totals({"fn": "length", "args": {"soft_limit": 10}}, sampled) == [0, -0.6, -0.8, -1]
    assert totals({"fn": "length", "args": {"soft_limit": 20}}, sampled) == [0, 0, 0, 0]
