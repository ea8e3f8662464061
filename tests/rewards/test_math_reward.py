"""Which text counts as the final answer, and which gold answers are usable."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reward_setup import group, running, totals

from gspo_trainer.data.columns import Unscorable
from gspo_trainer.rewards.builtin import maths_parsing
from gspo_trainer.rewards.builtin.maths import math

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
        scorer.check_scorable({"answer": "6"})
        with pytest.raises(Unscorable, match="'math' cannot read the answer"):
            scorer.check_scorable({"answer": gold})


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
def test_a_garbled_response_scores_zero_and_never_raises(fragments):
    assert math("".join(fragments), "427") == 0


def test_a_right_answer_scores_one_in_a_thread_and_in_a_worker():
    sampled = group(["\\boxed{0.5}", "\\boxed{2}"], answer="\\frac{1}{2}")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(totals, "math", sampled).result() == [1, 0]
    assert totals("math", sampled, workers=1) == [1, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("1.6\\times 10^{-19}", "16\\times 10^{-20}", "1.6001\\times 10^{-19}"),
        ("2^{-100}", "4^{-50}", "2^{-99}"),
        ("2^{-2000}", "4^{-1000}", "2^{-2001}"),
        ("\\frac{1}{3}", "0.333333", "0.3333"),
        ("\\frac{1}{300}", "0.003333", "0.0033"),
        ("\\frac{1}{3000000}", "3.33333\\times 10^{-7}", "0"),
        ("0.000001", "10^{-6}", "0.0000014"),
        ("0.001", "\\frac{1}{1000}", "0.0010004"),
        ("1000000", "1000000.0", "1000000.5"),
        ("0", "\\sqrt{2}\\sqrt{3} - \\sqrt{6}", "10^{-20}\\pi + 0.0"),
        ("0", "0.1 + 0.2 - 0.3", "1e-30"),
        ("q = 1.6\\times 10^{-19}", "1.6e-19", "q = 6.6\\times 10^{-34}"),
        ("(1, 2, 1e-9)", "(1, 2, 10^{-9})", "(1, 2, 2e-9)"),
        ("[1e-9, 1]", "[10^{-9}, 1]", "[0, 1]"),
        ("1e-9 and 2e-9", "2e-9, 1e-9", "1e-9, 3e-9"),
        ("x < 0.00000001", "x < 10^{-8}", "x < 0.00000002"),
        ("1.6\\times 10^{-19} x", "16\\times 10^{-20} x", "6.6\\times 10^{-34} x"),
        ("2e-1", "-1 + 2e", "2"),
    ],
)
def test_closeness_is_relative(gold, right, wrong):
    assert (math(f"\\boxed{{{right}}}", gold), math(f"\\boxed{{{wrong}}}", gold)) == (1, 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(digits=st.integers(1000, 9998), exponent=st.integers(-60, 60))
def test_a_change_in_the_fourth_digit_is_wrong_at_any_scale(digits, exponent):
    gold = f"{digits / 1000}\\times 10^{{{exponent}}}"
    responses = [f"\\boxed{{{said}\\cdot 10^{{{exponent - 3}}}}}" for said in (digits, digits + 1)]
    assert [math(response, gold) for response in responses] == [1, 0]


@pytest.mark.parametrize(
    ("unicode", "latex", "wrong"),
    [
        ("7 - 3√2", "7 - 3\\sqrt{2}", "4"),
        ("√(1 + √2)", "\\sqrt{1 + \\sqrt{2}}", "1 + \\sqrt{2}"),
        ("√12/2", "\\sqrt{3}", "\\sqrt{6}"),
        ("∛27", "3", "27"),
        ("2π/3", "\\frac{2\\pi}{3}", "2"),
        ("3·4", "12", "3.4"),
        ("x² + 2x", "x(x + 2)", "4x"),
        ("2⁻³", "\\frac{1}{8}", "-1"),
        ("¾", "0.75", "34"),
        ("90°", "90^\\circ", "9"),
        ("1 ± √2", "1 - \\sqrt{2}, 1 + \\sqrt{2}", "1 + \\sqrt{2}"),
        ("[2, ∞)", "[2, \\infty)", "(2, \\infty)"),
        ("x ≥ 3", "x \\geq 3", "x > 3"),
    ],
)
def test_unicode_mathematics_is_read_in_the_response_and_in_the_gold(unicode, latex, wrong):
    assert math(f"\\boxed{{{unicode}}}", latex) == math(f"<answer>{unicode}</answer>", latex) == 1
    assert math(f"\\boxed{{{latex}}}", unicode) == 1
    assert math(f"\\boxed{{{unicode}}}", wrong) == math(f"\\boxed{{{wrong}}}", unicode) == 0


def test_unicode_mathematics_is_read_whole_among_words():
    response = "After 2 steps, the answer is 7 - 3√2."
    assert [math(response, gold) for gold in ("7 - 3\\sqrt{2}", "7", "4", "2")] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("x=3, y=8", "y=8, x=3", "x=8, y=3"),
        ("(1, 2) and (3, 4)", "(3,4), (1,2)", "(3, 4)"),
        ("1,200 and 300", "300; 1200", "1, 200, 300"),
        ("30,60,120", "120, 60, 30", "30, 60120"),
        ("\\pm 3", "3 \\text{ or } -3", "3"),
        ("10\\% and 25\\%", "25\\%, 10\\%", "25\\%"),
        ("A and C", "C, A", "C"),
        (["3 and 8", "11"], "8, 3", "8"),
    ],
)
def test_several_values_of_any_kind(gold, right, wrong):
    assert (math(f"\\boxed{{{right}}}", gold), math(f"\\boxed{{{wrong}}}", gold)) == (1, 0)


@pytest.mark.parametrize("response", ["<answer>41 or 42</answer>", "#### 41 or 42", "40 + 2 = 42, so \\boxed{}"])
def test_a_marked_hedge_or_an_empty_box_scores_zero(response):
    assert math(response, "42") == 0


def test_an_empty_box_does_not_hide_a_stated_answer():
    assert math("The answer is 42. I should put it in \\boxed{}", "42") == 1


def test_an_answer_among_words_is_found_far_from_the_end_of_a_long_response():
    working = "First we add 1 and 2.\n" * 200
    assert math(f"{working}The answer is 42.\n{working}", "42") == 1
    assert math(f"{working}That leaves $\\frac{{84}}{{2}}$.\n{'I hope that helps. ' * 200}", "42") == 1


@pytest.mark.parametrize(
    "gold", ["", " ", "proof", "See the solution.", "N/A", "n/a", None, float("nan"), [], ["proof"]]
)
def test_the_quick_check_rules_out_what_holds_no_mathematics(gold):
    assert not math.may_use_answer(gold)
    assert not math.can_use_answer(gold)


@pytest.mark.parametrize("gold", [0, 1e-05, "x", "xy", "A", "A and C", "π", "\\text{yes}", "5 apples", ["proof", "7"]])
def test_the_quick_check_keeps_every_usable_gold(gold):
    assert math.may_use_answer(gold)
    assert math.can_use_answer(gold)


def test_the_quick_check_and_plain_numbers_need_no_parser(monkeypatch):
    monkeypatch.setattr(maths_parsing, "parse", lambda *_, **__: pytest.fail("The parser was called"))
    assert math.may_use_answer("\\frac{17}{19}")
    assert all(map(math.can_use_answer, ["9173", -9173, 91.73, "9,173", "9 + 1 = 10\n#### 9,173"]))


def test_a_power_of_ten_is_read_between_dollar_signs():
    assert [math("The answer is $1.6e-19$.", gold) for gold in ("1.6\\times 10^{-19}", "1.6")] == [1, 0]


@pytest.mark.parametrize("form", ["\\boxed{{{}}}", "#### {}", "The answer is ${}$."])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("\\pi r^2 h", "h \\pi r^2", "\\pi r^2"),
        ("2\\pi r h", "2\\pi h r", "2\\pi r"),
        ("x+2h", "2h+x", "x+2"),
        ("x+2h \\text{ cm}", "2h+x", "x+2"),
        ("2ab", "2 b a", "2"),
        ("2abc", "2cba", "2"),
        ("4ab", "4ba", "4m"),
        ("4m", "m+3m", "4"),
        ("3t", "3 t", "3s"),
        ("4st", "4ts", "4"),
        ("6c", "6c", "6"),
        ("3d", "3d", "3"),
        ("-2", "-2", "-2t"),
        ("3+2i", "3+2\\mathrm{i}", "5"),
        ("4:30", "4:30", "2:15"),
        ("1:2", "2:4", "2:1"),
        ("1:2", "5:10", "5:15"),
        ("2:15", "\\frac{2}{15}", "4:30"),
        ("4:30 \\text{ p.m.}", "4:30 PM", "4:30 \\text{ a.m.}"),
        ("4:30 p.m.", "16:30", "4:30 am"),
        ("4:30 pm", "4:30", "4"),
        ("4", "4 \\text{ p.m.}", "4:30"),
        ("1011_2", "1011_{2}", "1011_3"),
        ("1011_2", "1011", "1010"),
        ("2\\text{ million}", "2,000,000", "2\\text{ billion}"),
        ("2 million", "2", "2 billion"),
        ("2500000", "2.5 \\text{ million}", "2.5"),
        ("\\emptyset", "\\varnothing", "0"),
        ("\\frac13", "0.\\overline{3}", "0.\\overline{30}"),
        ("0.\\overline{3}", "\\frac13", "0.3"),
        ("-1.1\\overline{6}", "-\\frac{7}{6}", "-\\frac{5}{6}"),
        ("pi/2", "\\frac{\\pi}{2}", "\\pi"),
        ("2*pi", "2\\pi", "2"),
        ("x**2+1", "x^2+1", "2x+1"),
        ("B", "\\textbf{(B)}\\ 12", "\\textbf{(C)}\\ 12"),
        ("12", "\\textbf{(B) }12", "\\textbf{(B) }13"),
    ],
)
def test_every_part_of_a_value_counts(form, gold, right, wrong):
    assert (math(form.format(right), gold), math(form.format(wrong), gold)) == (1, 0)


@pytest.mark.parametrize(
    "value",
    [
        "12\\text{ cm}",
        "12\\,\\text{m}^2",
        "12\\ \\mathrm{kg}",
        "12 cm",
        "12cm",
        "12 sq m",
        "12 m",
        "12\\ m",
        "12\\ cm",
        "12 ms",
        "12th",
        "12 h",
        "12 hours",
        "12mph",
        "\\$12",
        "12^\\circ",
        "x = 12 m",
    ],
)
def test_a_real_unit_is_ignored(value):
    assert math(f"\\boxed{{{value}}}", "12") == math(f"It is ${value}$.", "12") == math("\\boxed{12}", value) == 1


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("12", "\\boxed{12m}", "\\boxed{12x}"),
        ("12", "The answer is 12m^2.", "The answer is 12x^2."),
        ("7", "It was $5 at $7", "It was $7 at $5"),
        ("2 h", "\\boxed{2h}", "\\boxed{2t}"),
        ("-2", "The answer is -2.", "The answer is -2t."),
        ("5", "\\boxed{5\\%}", "\\boxed{500\\%}"),
        ("1", "\\boxed{100\\%}", "\\boxed{10\\%}"),
        ("1.5", "\\boxed{150\\%}", "\\boxed{15\\%}"),
        ("2 million", "The answer is 2 million people.", "The answer is 2 billion people."),
        ("4:30 pm", "The answer is 4:30 p.m.", "The answer is 4:30 a.m."),
        ("B", "The answer is B", "The answer is C"),
        ("B", "Answer: B", "Answer: B or C"),
        ("B", "Of the 4, the answer is (B).", "The answer is (B) or (C)."),
        ("B", "**Answer:** B) 12", "\\boxed{(B) 12 (C) 13}"),
        ("A", "The answer is **A**.", "The answer is A bit unclear."),
        ("2 hours 30 minutes", "\\boxed{2\\text{ hours }30\\text{ minutes}}", "\\boxed{2\\text{ hours}}"),
    ],
)
def test_an_ambiguous_notation_is_read_by_its_context(gold, right, wrong):
    assert (math(right, gold), math(wrong, gold)) == (1, 0)


@pytest.mark.parametrize("fragment", ["answer is ", "answer: (B) ", "4:30 ", "1_2", "2abc", "0.\\overline{", "x**2"])
def test_long_repetition_of_a_notation_scores_zero(fragment):
    """A pattern that backtracks would not finish on this much text."""
    assert math(fragment * (50_000 // len(fragment)), "427") == 0
