"""How results are checked and added up. A failure is never a quiet zero."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reward_setup import CONTEXT, group, ours, running, scores, totals

from gspo_trainer.baselines import ADVANTAGES
from gspo_trainer.errors import UserError
from gspo_trainer.learn.algorithm import Advantages
from gspo_trainer.rollout.scoring import Scoring
from gspo_trainer.runtime.signals import StopRequest


def constant(result, **entry):
    return ours("returns", args={"result": result}, **entry)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(-10, 10)), min_size=1, max_size=4))
def test_the_total_is_the_weighted_sum_and_each_part_is_kept_unweighted(pairs):
    with running([constant(value, weight=weight) for value, weight in pairs]) as scorer:
        (score,) = scores(scorer, group(["a"]))
    assert list(score.parts.values()) == [value for value, _ in pairs]
    assert score.total == pytest.approx(sum(value * weight for value, weight in pairs), abs=1e-9)


@pytest.mark.parametrize("name", ["value", "verl_value", "batch_values"])
def test_none_and_nan_leave_a_response_unscored(name):
    assert totals(ours(name), group(["1", "none", "0", "nan"], answer=1)) == [1, None, 0, None]


@pytest.mark.parametrize(("name", "total"), [("value", None), ("verl_value", None), ("batch_values", 5)])
def test_only_trls_none_lets_the_other_rewards_count(name, total):
    assert totals([ours(name), constant(5)], group(["none"], answer=1)) == [total]


def test_a_reward_of_weight_zero_neither_spoils_nor_supplies_a_score():
    assert totals([ours("value", weight=0), constant(5)], group(["none"])) == [5]
    assert totals([ours("batch_values"), constant(5, weight=0)], group(["none"])) == [None]


@pytest.mark.parametrize("name", ["value", "batch_values"])
@pytest.mark.parametrize("infinity", ["inf", "-inf"])
def test_infinity_is_an_error_that_names_the_function(name, infinity):
    with pytest.raises(UserError, match=f"'{name}' returned {infinity}"):
        totals(ours(name), group(["1", infinity]))


@pytest.mark.parametrize("result", [True, 1, np.float32(1), np.bool_(True), np.ones(1), torch.tensor(1.0)], ids=repr)
def test_numbers_of_any_library_count(result):
    assert repr(totals(constant(result), group(["a"]))) == "[1.0]"


@pytest.mark.parametrize("result", ["1", [1.0], np.ones(2), {"reward": 1}], ids=repr)
def test_other_results_are_errors(result):
    with pytest.raises(UserError, match=r"'returns' returned .* must return a finite number"):
        totals(constant(result), group(["a"]))


@pytest.mark.parametrize(
    "result", [np.arange(2), torch.arange(2), (0, 1), [torch.tensor(0), torch.tensor(1)]], ids=repr
)
def test_a_batch_may_be_an_array(result):
    assert totals(ours("batch_returns", args={"result": result}), group("ab")) == [0, 1]


@pytest.mark.parametrize("result", [[1.0], [1.0] * 7, [1.0] * 9, ["1"] * 8], ids=repr)
def test_a_wrong_batch_is_an_error_with_the_name_and_both_counts(result):
    with pytest.raises(UserError, match=f"'batch_returns' returned {len(result)} values .* for 8 responses"):
        totals(ours("batch_returns", args={"result": result}), group("abcdefgh"))


@pytest.mark.parametrize("result", [1.0, None, "abcdefgh"])
def test_a_batch_reward_must_return_a_list(result):
    with pytest.raises(UserError, match=r"'batch_returns' returned .* for 8 responses"):
        totals(ours("batch_returns", args={"result": result}), group("abcdefgh"))


def test_a_mapping_gives_its_score_and_logs_its_other_numbers():
    result = {"score": 0.5, "acc": True, "pred": "7", "vector": np.ones(3), "bad": math.nan}
    with running(constant(result, name="mine")) as scorer:
        (score,) = scores(scorer, group(["a"]))
    assert (score.total, score.extras) == (0.5, {"mine/acc": 1.0})


@pytest.mark.parametrize(
    ("name", "workers"), [("value", 0), ("value", 1), ("async_value", 0), ("async_value", 1), ("batch_values", 0)]
)
def test_a_reward_that_raises_stops_with_its_traceback_and_the_response(name, workers):
    with pytest.raises(UserError, match=f"The reward '{name}' raised") as caught:
        totals(ours(name), group(["not a number", "1"]), workers=workers)
    for part in ("example_rewards.py", "float(completion)", "ValueError", "Response: 'not a number'"):
        assert part in str(caught.value)
    assert "gspo_trainer" not in str(caught.value)


def require_mostly_scored(scorer, groups):
    Scoring(
        {"": scorer}, {}, scorer.config.max_unscored, 1, StopRequest(), start_phase=None, warn=None
    ).require_mostly_scored(groups)


def test_mostly_unscored_stops_with_the_cause():
    with running(ours("value")) as scorer:
        require_mostly_scored(scorer, scorer.score([group(["1", "0", "none", "none"])], CONTEXT, training=True))
        with pytest.raises(UserError, match=r"(?s)3 of 4 responses.*3 x 'value' returned None"):
            require_mostly_scored(scorer, scorer.score([group(["1", "nan", "none", "none"])], CONTEXT, training=True))


@pytest.mark.parametrize("name", ["value", "batch_values"])
def test_truncated_responses_are_skipped_only_on_request_and_only_in_training(name):
    long = "2".zfill(CONTEXT.max_new_tokens)
    sampled = group([long, "1", long], cut_off=[long])
    assert totals(ours(name), sampled) == [2, 1, 2]
    with running(ours(name), skip_truncated=True) as scorer:
        (trained,), (evaluated,) = (scorer.score([sampled], CONTEXT, training) for training in (True, False))
        require_mostly_scored(scorer, [trained])  # skipping is no failure
        assert [score.total for score in scores(scorer, group([long], cut_off=[long]))] == [None]
    assert [score.total for score in trained.scores] == [None, 1, None]
    assert [score.total for score in evaluated.scores] == [2, 1, 2]


def with_hangs(*responses, training=True, weight=1):
    """Score one group, in which "wait" hangs the first reward. The second prefers long responses, as "wait" is."""
    rewards = [ours("async_trouble", weight=weight), ours("size", weight=0.01)]
    with running(rewards, timeout=0.2) as scorer:
        return scorer, scorer.score([group(responses)], CONTEXT, training)


@pytest.mark.parametrize("weight", [1, -1])
def test_a_hang_ranks_with_the_worst_under_every_advantage_and_none_stays_neutral(weight):
    scorer, groups = with_hangs("3", "2", "wait", "none", weight=weight)
    for function in (ADVANTAGES[name] for name in ADVANTAGES.keys() - {"none"}):  # which ranks nothing
        ((high, low, hung, unscored),) = Advantages(function, {"": scorer.weights}).of(groups)
        assert hung == min(high, low) < unscored == 0


@pytest.mark.parametrize(
    ("responses", "training", "expected"),
    [
        (["1", "1", "wait"], True, [1.01, 1.01, 0]),
        (["-1", "wait"], True, [-0.98, -0.98]),
        (["none", "wait"], True, [None, None]),
        (["1", "0", "wait"], False, [1.01, 0.01, None]),
    ],
)
def test_a_hang_never_counts_as_right(responses, training, expected):
    _, (scored,) = with_hangs(*responses, training=training)
    assert [score.total for score in scored.scores] == pytest.approx(expected)


def test_a_reward_that_hangs_on_most_responses_stops_with_the_cause():
    scorer, groups = with_hangs("1", "wait", "wait")
    with pytest.raises(UserError, match=r"(?s)2 of 3 responses.*no result within"):
        require_mostly_scored(scorer, groups)
