"""The objective in float64, against the closed form."""

import math
import statistics

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gspo_trainer.gspo import (
    OBJECTIVES,
    Clip,
    clipped_surrogate,
    group_advantages,
    grpo,
    gspo,
    gspo_token,
    kl_penalty,
    sequence_ratio,
)

PAPER = Clip(3e-4, 4e-4)
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def batch(log_ratios, lengths):
    """Log-probs, old log-probs and mask. Tokens' log-ratios vary, with the given mean in each response."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    old, spread = -torch.rand(2, *mask.shape, dtype=torch.float64, generator=generator)
    spread -= (spread * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
    return (old + spread + doubles(log_ratios)[:, None]).requires_grad_(), old, mask


def value_and_gradient(objective, logprobs, old, advantages, mask, clip):
    value = objective(logprobs, old, advantages, mask, clip).objective.mean()
    return value, torch.autograd.grad(value, logprobs)[0]


@pytest.mark.parametrize("objective", [gspo, gspo_token])
@pytest.mark.parametrize(
    ("advantage", "place", "indicator"),
    [
        (advantage, place, indicator)
        for advantage, indicators in [(1.3, [1, 1, 1, 1, 1, 0, 0]), (-0.7, [0, 0, 1, 1, 1, 1, 1]), (0.0, [0] * 7)]
        for place, indicator in zip(
            ["below", "just below", "on low", "inside", "on high", "just above", "above"], indicators, strict=True
        )
    ],
)
def test_gradient_equals_the_closed_form(objective, advantage, place, indicator):
    log_ratio = {"below": -0.1, "just below": -3e-4, "on low": -3e-4, "inside": 1e-4, "above": 0.1}.get(place, 4e-4)
    logprobs, old, mask = batch([log_ratio], [5])
    ratio = sequence_ratio(logprobs, old, mask).item()
    assert ratio == pytest.approx(math.exp(log_ratio), rel=1e-14)
    # The boundary is moved onto the ratio, or one float short of it: these subtractions are exact.
    clip = {
        "just below": Clip(1 - math.nextafter(ratio, 1), PAPER.high),
        "on low": Clip(1 - ratio, PAPER.high),
        "on high": Clip(PAPER.low, ratio - 1),
        "just above": Clip(PAPER.low, math.nextafter(ratio, 1) - 1),
    }.get(place, PAPER)
    assert (ratio in (1 - clip.low, 1 + clip.high)) == place.startswith("on")
    assert oracle.indicator(ratio, advantage, *clip) == indicator

    value, gradient = value_and_gradient(objective, logprobs, old, doubles([advantage]), mask, clip)

    held = min(max(ratio, 1 - clip.low), 1 + clip.high)
    assert value.item() == pytest.approx(min(ratio * advantage, held * advantage), rel=1e-14, abs=0)
    torch.testing.assert_close(gradient, doubles([[indicator * advantage * ratio / 5] * 5]), rtol=1e-14, atol=0)


@pytest.mark.parametrize(("objective", "clip"), [(gspo, PAPER), (grpo, Clip(0.2, 0.27))])
def test_gradient_equals_finite_differences_away_from_the_boundaries(objective, clip):
    logprobs, old, mask = batch([-0.1, 1e-4, 0.1] * 3, [1, 4, 6, 3, 2, 6, 5, 5, 2])
    advantages = doubles([1.3] * 3 + [-0.7] * 3 + [0.0] * 3)
    terms = objective(logprobs, old, advantages, mask, clip)
    assert terms.clipped_low.any() and terms.clipped_high.any()
    assert torch.autograd.gradcheck(
        lambda logprobs: objective(logprobs, old, advantages, mask, clip).objective, logprobs, atol=1e-8, rtol=1e-6
    )


@quick
@given(st.floats(1e-3, 10), st.floats(-10, 10), st.floats(0, 0.9), st.floats(0, 2), st.floats(1e-3, 10), st.data())
def test_subgradient_is_bounded_by_the_advantage(ratio, advantage, low, high, other, data):
    def surrogate(s):
        return min(s * advantage, min(max(s, 1 - low), 1 + high) * advantage)

    ratio = data.draw(st.sampled_from([ratio, 1 - low, 1 + high]))
    variable = doubles(ratio).requires_grad_()
    value = clipped_surrogate(variable, doubles(advantage), Clip(low, high))[0]
    gradient = torch.autograd.grad(value, variable)[0].item()
    assert value.item() == surrogate(ratio)
    assert abs(gradient) <= abs(advantage)
    # The surrogate is concave, so a valid gradient gives a line that lies nowhere below it.
    assert surrogate(other) <= surrogate(ratio) + gradient * (other - ratio) + 1e-12


@quick
@given(st.lists(st.tuples(st.floats(-1e-3, 1e-3), st.integers(1, 9), st.floats(-3, 3)), min_size=1, max_size=6))
def test_gspo_token_equals_gspo_under_equal_advantages(rows):
    log_ratios, lengths, advantages = zip(*rows, strict=True)
    logprobs, old, mask = batch(log_ratios, lengths)
    advantages = doubles(advantages)
    torch.testing.assert_close(
        value_and_gradient(gspo_token, logprobs, old, advantages[:, None].expand(mask.shape), mask, PAPER),
        value_and_gradient(gspo, logprobs, old, advantages, mask, PAPER),
        rtol=1e-12,
        atol=1e-14,
    )


def test_gspo_token_weighs_each_token_by_its_own_advantage():
    logprobs, old, mask = batch([0.1], [3])
    _, gradient = value_and_gradient(gspo_token, logprobs, old, doubles([[2.0, -1.0, 0.0]]), mask, PAPER)
    torch.testing.assert_close(gradient, doubles([[0.0, -math.exp(0.1) / 3, 0.0]]))


def test_grpo_clips_each_token_by_its_own_ratio():
    logprobs = doubles([[0.5, 1.1, 1.5]] * 2).log().requires_grad_()
    arguments = logprobs, torch.zeros_like(logprobs), doubles([1.0, -1.0]), torch.ones(2, 3).bool(), Clip(0.2, 0.27)
    value, gradient = value_and_gradient(grpo, *arguments)
    assert value.item() == pytest.approx(((0.5 + 1.1 + 1.27) - (0.8 + 1.1 + 1.5)) / 6)
    torch.testing.assert_close(gradient, doubles([[0.5, 1.1, 0], [0, -1.1, -1.5]]) / 6)
    assert grpo(*arguments).clipped_high.nonzero().tolist() == [[0, 2]]
    assert grpo(*arguments).clipped_low.nonzero().tolist() == [[1, 0]]


def test_kl_estimate_is_unbiased_non_negative_and_flat_at_the_reference():
    logits = torch.randn(2, 12, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    policy, reference = logits.log_softmax(1)
    mask = torch.ones(12, 1).bool()
    estimates = kl_penalty(policy.requires_grad_(), reference, mask)
    assert (estimates >= 0).all()
    torch.testing.assert_close(estimates @ policy.exp()[:, 0], (policy.exp() * (policy - reference)).sum())
    torch.testing.assert_close(torch.autograd.grad(estimates.sum(), policy)[0], 1 - (reference - policy).exp())
    at_reference = kl_penalty(policy, policy.detach(), mask).sum()
    assert at_reference == 0 and not torch.autograd.grad(at_reference, policy)[0].any()


@pytest.mark.parametrize("objective", OBJECTIVES.values())
def test_length_gives_no_weight(objective):
    _, old, mask = batch([0, 0], [2, 20])
    value, gradient = value_and_gradient(objective, old.clone().requires_grad_(), old, doubles([1, -1]), mask, PAPER)
    assert value == 0
    torch.testing.assert_close(gradient.sum(1), doubles([0.5, -0.5]))


@pytest.mark.parametrize("objective", OBJECTIVES.values())
@pytest.mark.parametrize("log_ratio", [200.0, -200.0])
@pytest.mark.parametrize("position", [0, 1], ids=["real", "masked"])
def test_a_huge_log_ratio_leaves_loss_and_gradient_finite(objective, log_ratio, position):
    old, mask = torch.zeros(3, 2), torch.tensor([[True, False]] * 3)
    logprobs = old.index_fill(1, torch.tensor(position), log_ratio).requires_grad_()
    terms = objective(logprobs, old, torch.tensor([1.0, -1.0, 0.0]), mask, PAPER)
    loss = kl_penalty(logprobs, old, mask).sum() - terms.objective.sum()
    (gradient,) = torch.autograd.grad(loss, logprobs)
    assert loss.isfinite() and gradient.square().sum().isfinite()
    assert not gradient[:, 1].any()


@quick
@given(st.lists(st.integers(-50, 50).map(lambda tenths: tenths / 10), min_size=2, max_size=9))
def test_advantages_are_standardised_with_n_minus_one(rewards):
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    expected = [(reward - mean) / (spread + 1e-6) for reward in rewards]
    assert group_advantages(doubles(rewards)).tolist() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [3, 7, 8])
@pytest.mark.parametrize("reward", [0.2, 0.35])
def test_a_flat_group_has_advantages_of_exactly_zero(reward, size, dtype):
    assert group_advantages(torch.full((size,), reward, dtype=dtype)).tolist() == [0] * size


def test_an_unscored_response_stays_out_of_its_group():
    size = 0.5 / (math.sqrt(0.5) + 1e-6)
    assert group_advantages(doubles([1, math.nan, 0, math.nan])).tolist() == pytest.approx([size, 0, -size, 0])
    assert group_advantages(doubles([1, math.nan])).tolist() == [0, 0]
    assert group_advantages(doubles([math.nan, math.nan])).tolist() == [0, 0]
