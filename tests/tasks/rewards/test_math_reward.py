"""Which text counts as the final answer, and which gold answers are usable."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reward_setup import group, running, totals

from gspo_trainer.tasks.rewards.maths import math

GSM8K_STYLE = "Each of the 4 boxes holds 300, so 4 * 300 = <<4*300=1200>>1,200 pens.\n#### 1,200"


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("6", "6", "7"),
        (6, "6.0", "-6"),
        (6.0, "6", "60"),
        (0, "0", "1"),
        ("007", "7", "70"),
        ("#### 1,200", "1200", "200"),
        (GSM8K_STYLE, "1{,}200", "300"),
        ("1 200", "1,200", "201"),
        ("$1,200", "\\$1200", "1"),
        ("12.", "12", "1.2"),
        ("1.2E+03", "1200", "3"),
        (1e-05, "0.00001", "0.00002"),
        ("\N{MINUS SIGN}5", "-5", "5"),
        ("\\frac{1}{2}", "0.5", "2"),
        ("1/2", "\\dfrac{2}{4}", "1"),
        ("50%", "50\\%", "0.5\\%"),
        ("50", "50\\%", "5\\%"),
        ("0.125", "12.5\\%", "12\\%"),
        ("13", "13 \\text{ pens}", "6 7"),
        ("$\\sqrt{8}$", "2\\sqrt{2}", "8"),
        ("So the sum is $\\boxed{x+1}$, for all 3 cases.", "1+x", "3"),
        ("(1, 2)", "(1,2)", "(2,1)"),
        (["2", "-2"], "-2", "0"),
    ],
)
def test_usable_gold(gold, right, wrong):
    assert (math(f"\\boxed{{{right}}}", gold), math(f"\\boxed{{{wrong}}}", gold)) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        "42",
        "\\boxed{42}, that is, \\boxed{42}",
        "The answer is **42**.",
        "**\\boxed{42}**",
        "\\boxed{**42**}",
        "\\boxed{\\textbf{42}}",
        "He has **42** apples after 3 days.",
        "\\boxed{42} I checked it 3 times.",
        "The answer is 42. I hope that helps with your 2 problems!",
        "#### 42\nNext question: what is 5 + 5?",
        "#### 42 apples",
        "#### Step 1\nWe get 42",
        "#### 1. Add them up\nWe get 42",
        "First **40** and then 40 + 2 = 42",
        "She pays $2 each, so she makes $42.",
        "\\boxed{41}? No: \\boxed{42}",
        "\\boxed{42} and cut off at \\boxed{4",
        "<think>\\boxed{41}</think>It is 42.",
    ],
)
def test_the_final_answer_is_found_and_nothing_else(response):
    assert [gold for gold in (1, 2, 3, 4, 5, 10, 40, 41, 42) if math(response, gold)] == [42]


@pytest.mark.parametrize("response", ["", "I do not know.", "\\boxed{}", "\\boxed{41, 42}", "\\boxed{42} \\boxed{43}"])
def test_no_answer_or_a_hedge_scores_zero(response):
    assert math(response, "42") == 0


@pytest.mark.parametrize("gold", ["unknown", "N/A", "no", "???", "", None, float("nan"), "\\frac{1}{", [], {"a": 1}])
def test_unreadable_gold_is_reported_at_load_and_never_scores(gold):
    assert math(f"\\boxed{{{gold}}}", gold) is None
    with running("math") as scorer:
        (line,) = scorer.unusable_answers([("line 1", {"answer": "6"}), ("line 2", {"answer": gold})])
    assert line.startswith("line 2: 'math' cannot read the answer")


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    number=st.integers(-(10**9), 10**9),
    response=st.sampled_from(["{}", "\\boxed{{{:,}}}", "#### {:,}", "The answer is {:,}.", "So **{}** remain."]),
    gold=st.sampled_from(["{}", "{:,}", "3 + 4 = 7\n#### {:,}"]),
)
def test_a_whole_number_equals_itself_and_not_the_next(number, response, gold):
    assert [math(response.format(said), gold.format(number)) for said in (number, number + 1)] == [1, 0]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["\\boxed{", "}", "{", "####", "**", "$", "\\", "\n", " ", "1", "x", "%", "/", "."])))
def test_a_garbled_response_scores_zero_and_never_raises(subgroups):
    assert math("".join(subgroups), "427") == 0


def test_a_right_answer_scores_one_in_a_thread_and_in_a_worker():
    sampled = group(["\\boxed{0.5}", "\\boxed{2}"], answer="\\frac{1}{2}")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(totals, "math", sampled).result() == [1, 0]
    assert totals("math", sampled, workers=1) == [1, 0]
