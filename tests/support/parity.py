"""Comparisons of a fast path with the oracle, and inputs for them, that several test files share."""

import oracle
import pytest
import torch
from rig import DEVICE, TEMPERATURE, requests, subgroups

MANY = requests((9, 2, 14, 9, 1, 40, 5, 2), group_size=3)


def responses(groups):
    return [response for group in groups for response in group.responses]


def ids(groups):
    return [response.ids for response in responses(groups)]


@torch.no_grad()
def assert_logprobs_match(twin, groups, temperature=TEMPERATURE):
    for group in groups:
        for response in group.responses:
            expected = oracle.logprobs(twin, group.prompt.ids, response.ids, temperature)
            assert response.sampler_logprobs == pytest.approx(expected.tolist(), abs=2e-5)


# One-token prompts and responses, and sizes far enough apart to attend in separate blocks.
UNEVEN = subgroups((9, (1, 7, 45)), (1, (3, 1)), (60, (2, 12)))


def assert_matches_twin(rig, twin, batch, live=None):
    """Every live token gets its own weight in the loss, so that two misplaced ones cannot cancel."""
    pairs = [(subgroup.prompt.ids, response.ids) for subgroup in batch for response in subgroup.responses]
    live = live or [True] * len(pairs)
    expected = [oracle.logprobs(twin, *pair, TEMPERATURE) for pair in pairs]
    expected = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True).float()
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)) * torch.tensor(live)[:, None]
    (expected * grad.to(DEVICE)).sum().backward()

    logprobs = rig.policy(batch, TEMPERATURE)
    (logprobs * grad.to(DEVICE)).sum().backward()

    torch.testing.assert_close(logprobs, expected, atol=2e-5, rtol=0)
    assert oracle.relative_error(oracle.gradients(rig.model), oracle.gradients(twin)) < 2e-5
