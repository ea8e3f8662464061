"""The built-in rewards agree on what the model gave as its answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reward_setup import group, totals

from gspo_trainer.rewards.builtin.maths import math
from gspo_trainer.rewards.builtin.text import exact_match, last_number, regex, think_format

OPENED = "user: hi\nassistant: <think>\n"
ANSWER_REWARDS = [math, last_number, exact_match]
NUMBER_REWARDS = [math, last_number]


def matched(reward, response, golds=(3, 4, 5, 6, 7, 8, 11, 12, 34, 41, 512), **fields):
    return [gold for gold in golds if reward(response, gold, **fields)]


@pytest.mark.parametrize("reward", ANSWER_REWARDS)
@pytest.mark.parametrize(
    "response",
    [
        "<answer>34</answer>",
        "First 5 + 6 = 11 <answer>34</answer>",
        "<answer>\n34\n</answer> I checked it 3 times.",
        "\\boxed{11} <ANSWER>34</ANSWER>\n#### 12",
        "<answer>11</answer> No: <answer>34</answer>",
        "<answer>34</answer>, in <answer></answer> or <answer>...</answer> tags",
        "It goes in <answer> tags, after step 3: <answer>34</answer>",
        "5 + 6 = 11 <answer>34",
        "34</answer> 11",
        "<answer>34</answer> <answer>3",
        "<think><answer>11</answer></think>34",
        "<think> 11 </think> <answer> 34 </answer>",
        "<think>11</think><think>12</think>34",
        "[THINK]11[/THINK]34",
        "<|channel|>analysis<|message|>11<|end|><|start|>assistant<|channel|>final<|message|>34",
        "<|channel|>commentary<|message|>11<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>34",
        "<|channel>thought\n\\boxed{11}<channel|>34<turn|>",
        "34<|reserved_special_token_12|>",
        "<s>34<extra_id_7><|im_start|>",
    ],
)
def test_tags_decide_and_thinking_and_special_tokens_do_not_count(reward, response):
    assert matched(reward, response) == [34]


@pytest.mark.parametrize("reward", ANSWER_REWARDS)
@pytest.mark.parametrize(
    ("response", "prompt_text"),
    [
        ("<think>It might be 34, but let me check", ""),
        ("<think>\\boxed{34}", ""),
        ("<think><answer>34</answer>", ""),
        ("<think>hm</think>34<think>or 34", ""),
        ("<thinking>34", ""),
        ("[THINK]34", ""),
        ("<|channel>thought\n34", ""),
        ("34", "<tool_response|><|channel>thought\n"),
        ("<think>34</think>", ""),
        ("34", OPENED),
        ("<answer>34</answer>", OPENED),
        ("It is 34 <answer></answer>", ""),
    ],
)
def test_unfinished_thinking_and_empty_tags_give_no_answer(reward, response, prompt_text):
    assert reward(response, 34, prompt_text=prompt_text) == 0


@pytest.mark.parametrize(
    "reward", ["math", "last_number", "exact_match", {"fn": "regex", "args": {"pattern": "34"}}], ids=str
)
def test_a_run_tells_the_reward_whether_the_template_opened_the_thinking(reward):
    prompt_texts = [OPENED, "user: think in <think> tags\nassistant: ", "assistant: <think>\n\n</think>\n\n"]
    groups = [group(["34", "hm</think>34"], prompt_text=text, answer=34) for text in prompt_texts]
    assert totals(reward, *groups) == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("reward", ANSWER_REWARDS)
def test_a_reference_response_serves_as_gold(reward):
    gold = "<think>5 + 6 = 11</think> So <answer>34</answer>, in 3 steps"
    assert [reward(response, gold) for response in ("34", "11", "3")] == [1, 0, 0]


@pytest.mark.parametrize("reward", NUMBER_REWARDS)
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("\\boxed{41}. Remember to put it in \\boxed{}", 41),
        ("\\boxed{41}, as in \\boxed{\\text{your answer}} or \\boxed{ ... } in step 3", 41),
        ("$\\boxed 7$, not $3$", 7),
        ("\\(\\boxed7\\), not 3", 7),
        ("\\boxed{\\boxed{7}} after 3 steps", 7),
        ("\\boxed{512 apples}", 512),
        ("#### 512 apples in 4 crates", 512),
        ("#### $512 in 4 days", 512),
        ("#### 512 (in 4 crates)", 512),
        ("#### 3 boxes of 4 = 12 pens", 12),
        ("<answer>The total is 5 + 6 = 11 apples</answer> 3", 11),
        ("<answer>\n3 + 4 = 7\n7 + 5 = 12\n</answer>", 12),
        ("It covers 12 m\N{SUPERSCRIPT TWO}.", 12),
        ("It is 12\N{DEGREE SIGN}C outside.", 12),
    ],
)
def test_a_marked_answer_is_found_and_nothing_else(reward, response, expected):
    assert matched(reward, response) == [expected]


@pytest.mark.parametrize("reward", NUMBER_REWARDS)
@pytest.mark.parametrize(
    "gold",
    [
        "3 and 8",
        "3, 8",
        "3,8",
        "3; 8",
        "3 & 8",
        "3\n8",
        "3 or 8",
        "3, and 8.",
        "x=3 or x=8",
        "x_1 = 3, x_2 = 8",
        "$3$ and $8$",
        "$3$, $8$",
        "\\(3\\) and \\(8\\)",
        "3 \\text{ and } 8",
        "3,\\quad 8",
        "\\{3, 8\\}",
        "\\boxed{3} and \\boxed{8}",
        "One root is $\\boxed{3}$.\nAfter 2 more steps the other is $\\boxed{8}$.",
        "The roots are 3 and 8.",
        "It has 2 roots. They are $x=3$ and $x=8$.",
        "3 apples and 8 pears",
        "3 hours 8 minutes",
        "5 + 6 = 11\n#### 3 and 8",
    ],
)
def test_a_gold_with_several_values_needs_them_all(reward, gold):
    right = [
        "\\boxed{3, 8}",
        "\\boxed{8 \\text{ and } 3}",
        "\\boxed{3} and \\boxed{8}",
        "\\boxed{11} is the sum.\nSo \\boxed{8}, \\boxed{3}",
        "<answer>3 and 8</answer>",
        "#### 3, 8",
        "There are 2 roots. The answer is 3 and 8.",
        "The first is 3 and the second is 8.",
    ]
    wrong = ["\\boxed{8}", "\\boxed{3}", "8", "\\boxed{3, 8, 9}", "\\boxed{3}? No: \\boxed{8}", "5 + 3 = 8", "1, 3, 8"]
    assert [response for response in right + wrong if reward(response, gold)] == right


@pytest.mark.parametrize("reward", NUMBER_REWARDS)
@pytest.mark.parametrize(
    "gold",
    [
        "After 3 days, 8 apples remain.",
        "She has 3 pens and 3 + 5 = 8 inks.",
        "5 + 3 = 8",
        "\\boxed{8}, or \\boxed{8.0}",
        "#### 8 apples in 3 crates",
    ],
)
def test_the_working_in_a_gold_is_not_a_list(reward, gold):
    assert [reward(f"\\boxed{{{said}}}", gold) for said in ("8", "3")] == [1, 0]


@pytest.mark.parametrize("reward", ANSWER_REWARDS)
def test_a_gold_given_as_a_list_means_alternatives(reward):
    assert [reward(response, ["3", 8]) for response in ("3", "8", "5")] == [1, 1, 0]


@pytest.mark.parametrize("reward", NUMBER_REWARDS)
@pytest.mark.parametrize(
    "form", ["\\boxed{{{}}}", "<answer>{}</answer>", "#### {}", "The answer is {}.", "So {} remain"]
)
@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("3 1/2", "3.5", "2"),
        ("3.5", "3 1/2", "1/2"),
        ("-3.5", "-3 1/2", "-2 1/2"),
        ("7/2", "3\N{VULGAR FRACTION ONE HALF}", "2"),
        ("3\\frac{1}{2}", "3.5", "1.5"),
        ("1.6\\times 10^{-19}", "1.6e-19", "6.6\\times 10^{-34}"),
        (1.6e-19, "1.6 \N{MULTIPLICATION SIGN} 10⁻¹⁹", "6.6e-19"),
        ("6.02e23", "602 x 10^21", "6.03e23"),
        ("0.0000001", "1e-7", "0.0000002"),
        ("0", "0.0", "0.0000001"),
        ("1200", "1\\,200", "201"),
        ("-12", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT TWO}", "12"),
    ],
)
def test_a_number_is_read_whole_in_any_notation(reward, form, gold, right, wrong):
    assert (reward(form.format(right), gold), reward(form.format(wrong), gold)) == (1, 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    values=st.lists(st.integers(-2000, 2000), min_size=2, max_size=4, unique=True),
    separator=st.sampled_from([", ", "; ", " and ", " or "]),
    form=st.sampled_from(["{}", "{:,}", "x={}", "${}$", "\\boxed{{{}}}"]),
    reward=st.sampled_from(NUMBER_REWARDS),
)
def test_any_order_of_all_the_values_is_right_and_no_fewer_or_more(values, separator, form, reward):
    gold = separator.join(map(form.format, values))
    attempts = [values[::-1], values[1:], values[:-1], [*values, 2001]]
    responses = [f"\\boxed{{{', '.join(map(str, attempt))}}}" for attempt in attempts]
    assert [reward(response, gold) for response in responses] == [1, 0, 0, 0]


FRAGMENTS = [
    *(
        "<think>",
        "</think>",
        "<answer>",
        "</answer>",
        "<|",
        "\\boxed{",
        "\\boxed ",
        "\\boxed{1}",
        "\\text{",
        "\\[",
        "\\(",
    ),
    *("{", "}", "(", "####", "**", "$", "\n", " ", ",", ", ", " and ", "1", "1 ", ",111", "1/", "1 + ", "e", ".", "√("),
    *("answer ", "word ", "\\frac{1}{0}", "\N{SUPERSCRIPT TWO}", "#### 1 a"),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.sampled_from(ANSWER_REWARDS))
def test_garbled_text_never_raises_and_the_checks_at_load_agree_with_the_reward(text, reward):
    assert reward(text, "427") == reward(text, "427 and 428") == 0
    is_usable = reward("", text) is not None
    assert reward.can_use_answer(text) == is_usable
    if reward is math and is_usable:
        assert math.may_use_answer(text)


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_an_answer_is_found_after_long_repetitive_output(fragment):
    """A pattern that backtracks would not finish on this much text."""
    babble = fragment * (50_000 // len(fragment))
    for reward in ANSWER_REWARDS:
        assert reward(babble, "427") == reward(babble, "427 and 428") == 0
        assert reward(f"{babble}</think><answer>427</answer>", "427") == 1


def test_regex_gives_unfinished_thinking_zero_unless_it_checks_the_thinking_tags():
    unfinished = "<think>It might be 34, but let me check"
    assert regex(r"\d+")(unfinished) == 0
    assert regex("I think")("<think>I think so") == 0
    assert regex("^<think>")(unfinished) == 1
    assert regex("<think>.*</think>")(unfinished) == 0


def test_regex_sees_the_whole_response_unless_asked_for_the_answer_only():
    response = "<think>11</think><answer>34</answer><|box_end|>"
    assert [regex(pattern)(response) for pattern in ("11", "<answer>", "box_end")] == [1, 1, 1]
    assert [regex(pattern, fullmatch=True, answer_only=True)(response) for pattern in ("11", "34")] == [0, 1]


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<s><think>hm</think><answer>7</answer>", 1),
        ("<think>hm</think><answer></answer>", 0),
        ("<think>hm</think><|im_start|>", 0),
    ],
)
def test_think_format_needs_an_answer_that_says_something(response, score):
    assert think_format(response) == score


def test_exact_match_reads_a_word_after_thinking_and_a_gold_that_looks_like_a_token():
    assert exact_match("<think> hmm </think> seven", "seven") == 1
    assert [exact_match(response, "[MASK]") for response in ("[MASK]", "")] == [1, 0]
    assert exact_match("a b", "a <s>b</s>") == 0
