"""A grader gives nothing for a response or a gold answer of which it has read only a part."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reward_setup import group, totals

from gspo_trainer.rewards.builtin.maths import math
from gspo_trainer.rewards.builtin.text import exact_match, last_number, regex, think_format

NUMBER_REWARDS = [math, last_number]


@pytest.mark.parametrize("name", ["math", "last_number"])
def test_a_cut_off_response_needs_a_final_answer(name):
    unfinished = ["7 plus 7 plus", "try 7 try 7", "7", "The answer is 7", "#### 7", "<answer>7", r"7 \boxed{7"]
    unfinished += [r"<think>\boxed{7}</think>7", "<answer></answer><answer>7", "#### Step 7\n7"]
    finished = [r"\boxed{7}. To check, 3 +", "#### 7\nQuestion: 3 +", "<answer>7</answer> Also <answer>3"]
    responses = unfinished + finished
    assert totals(name, group(responses, cut_off=responses, answer=7)) == [0] * len(unfinished) + [1] * len(finished)


def test_the_other_graders_need_one_too():
    assert [exact_match(text, "7", truncated=True) for text in ("7", "<answer>7</answer>")] == [0, 1]
    assert [think_format(f"<think>a</think>{text}", truncated=True) for text in ("So", r"\boxed{7}")] == [0, 1]
    rewards = [regex(r"\d$"), regex(r".*\d", fullmatch=True), regex("7", answer_only=True), regex("plus")]
    assert [reward("7 plus 7", truncated=True) for reward in rewards] == [0, 0, 0, 1]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from(["7", " 3", "\n", "#### ", r"\boxed{", "}", "<answer>", "</answer>", "<think>"])))
def test_being_cut_off_never_raises_a_score(fragments):
    text = "".join(fragments)
    for reward in (math, last_number, exact_match):
        assert reward(text, "7", truncated=True) <= reward(text, "7")


@pytest.mark.parametrize("weight", [1, -1])
@pytest.mark.parametrize(
    "args", [{"pattern": "darn"}, {"pattern": "darn", "answer_only": True}, {"pattern": "k>.*darn"}]
)
def test_unclosed_thinking_never_outscores_closed_thinking(weight, args):
    responses = ["<think> darn", "<think> fine", "<think> darn</think> darn", "<think> fine</think> fine"]
    found = totals({"fn": "regex", "weight": weight, "args": args}, group(responses))
    assert max(found[:2]) <= min(found[2:]) < max(found[2:])


def test_a_penalty_that_names_the_thinking_tag_is_not_escaped_by_leaving_it_open():
    penalty = {"fn": "regex", "weight": -1, "args": {"pattern": "<think>.*darn.*</think>"}}
    assert totals(penalty, group(["<think> darn", "<think> darn</think>"]), workers=1) == [-1, -1]


@pytest.mark.parametrize("reward", NUMBER_REWARDS)
@pytest.mark.parametrize("form", [r"\boxed{{{}}}", "#### {}", "After 2 days, the answer is {}."])
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"5\text{ cm}", "5", r"5\text{ km}"),
        (r"5\text{ cm}", "5 centimetres", "5 kg"),
        ("5 cm", "5.0cm", "5.0 m"),
        (r"\frac{1}{2}\text{ hours}", "0.5 hr", "0.5 minutes"),
        (r"5\text{ cm}^2", "5 square centimeters", r"5\text{ cm}"),
        ("5 cm\N{SUPERSCRIPT THREE}", r"5\text{ cm}^3", r"5\text{ cm}^2"),
        (r"5\,\mathrm{m/s}", "5 meters per second", r"5\text{ km/h}"),
        ("5 mph", "5 miles per hour", "5 miles"),
        ("5\N{DEGREE SIGN}C", "5 degrees", "5\N{DEGREE SIGN}F"),
        (r"\$5", "5 dollars", "5 cents"),
        ("5 million dollars", "5 million", "5 billion"),
        ("5 inches", "5 in total", r"5\text{ ft}"),
        ("3 cm and 8 kg", "8 kg, 3 cm", "8 cm, 3 kg"),
        (["5 cm", "50 mm"], "50 mm", "5 mm"),
    ],
)
def test_units_must_not_differ(reward, form, gold, right, wrong):
    assert (reward(form.format(right), gold), reward(form.format(wrong), gold)) == (1, 0)


def test_a_unit_is_found_after_a_box_or_another_form_of_the_value_and_not_in_algebra():
    assert [math(rf"$\boxed{{5}}$ {unit} in 2 days", "5 cm") for unit in ("cm", "km")] == [1, 0]
    assert [math(rf"\boxed{{\sqrt{{18}}\text{{ {u}}}}}", r"3\sqrt{2}\text{ cm}") for u in ("cm", "m")] == [1, 0]
    assert math(r"\boxed{2h+2m}", "2m+2h") == math("5 items", "5 pens") == 1


EXPRESSIONS = [r"3\sqrt{2}", "\N{SQUARE ROOT}2", "sqrt(2)", r"2\pi", "2*pi", r"\frac{\pi}{2}", r"\frac{2}{x}", "x^2"]
EXPRESSIONS += ["3^{2}", "2^x", "2x", "x+2", "2-x", "x < 2", r"x \leq 2", r"\log 2", r"(2, \infty)", r"1 \pm 2", "7+2"]


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_a_part_of_an_expression_is_not_its_last_number(text):
    assert last_number("2", text) is None and not last_number.can_use_answer(text)
    assert last_number(text, "2") == last_number(rf"\boxed{{{text}}}", "2") == 0


@pytest.mark.parametrize(
    "gold",
    [
        "2!",
        "4:02",
        r"2\alpha",
        r"$2 \mid n$",
        "2 or more",
        r"\sqrt{3} and 2",
        "all integers except 2",
        r"\boxed{\sqrt{2}}",
    ],
)
def test_last_number_drops_other_golds_that_are_no_plain_number(gold):
    assert last_number("2", gold) is None


@pytest.mark.parametrize(
    "response",
    ["2!", "- 2", "**2**", "1+1=2", "Answer:2", "x = 2", "=> 2", "<b>2</b>", "2m", "2nd", "$2/hour", "a 2-day trip"],
)
def test_punctuation_does_not_hide_a_last_number(response):
    assert last_number(response, 2) == 1


@pytest.mark.parametrize(
    "text",
    [
        r"$\{x \mid -3\leq x < 2\}$",
        r"$\{x | -3\leq x < 2\}$",
        r"The answer is $\{x \mid x < 2\}$.",
        r"First 2 is tried. It is $\{x : x^2 \in S_{3}\}$",
        "It holds whenever x < 2",
        "all real numbers except 2",
        r"$2 \text{ if } n > 3 \text{ is odd}$",
        r"2\text{ ft }3\text{ in}",
    ],
)
def test_math_does_not_take_a_formula_for_a_number_in_it(text):
    assert not math(r"\boxed{2}", text)
    assert math(text, text) in (1, None)
    assert math(text, "2") == 0


@pytest.mark.parametrize(
    "response",
    [
        r"\[ \begin{aligned} x &= 2+3 \\ &= 5 \end{aligned} \]",
        r"So \[ \frac{1}{20} \times 100\% = 5\% \]",
        r"\[\text{Total cost} = 2 + 3 = 5 \text{ dollars}\]",
        r"\boxed{\text{Area} = 5 \text{ cm}^2}",
    ],
)
def test_a_calculation_gives_its_result_even_if_its_steps_cannot_be_parsed(response):
    assert [math(response, gold) for gold in (5, 3, 2)] == [1, 0, 0]


@pytest.mark.parametrize("reward", [math, last_number, exact_match])
@pytest.mark.parametrize("gold", ["['3','8']", '["3", "8"]', "['3' '8']", "['3', 8]"])
def test_a_list_that_a_csv_cell_holds_means_alternatives(reward, gold):
    assert [reward(response, gold) for response in ("3", "8", "38")] == [1, 1, 0]


def test_a_written_list_keeps_its_escapes_and_an_interval_is_no_list():
    assert math(r"\boxed{0.5}", str([r"\frac{1}{2}", "7"])) == math(r"\boxed{0.5}", r"['\frac{1}{2}']") == 1
    assert exact_match("caf\u00e9", r'["caf\u00e9"]') == exact_match("['a', 'b']", "['a', 'b']") == 1
    assert math(r"\boxed{3}", "[3, 8]") == exact_match("a", ["['a', 'b']"]) == 0
