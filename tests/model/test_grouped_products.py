"""The ways to multiply rows by their experts' matrices, against one product for each row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import DEVICE

from gspo_trainer.model.experts import Assignment, Looped, TileForEachExpert, TilesByLoad
from gspo_trainer.model.kernels import Kernels

WAYS = {
    "looped": lambda assignment, ends, choices: Looped(ends),
    "a tile for each expert": lambda assignment, ends, choices: TileForEachExpert(
        assignment.expert, assignment.order // choices.shape[1], len(ends), len(choices)
    ),
    "tiles by load": lambda assignment, ends, choices: TilesByLoad(assignment.expert, ends),
}


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 3), st.sampled_from([0, 1, 100]), st.booleans())
def test_any_load_gives_each_rows_own_product_and_gradients(way, tokens, experts, chosen, skew, transpose):
    torch.manual_seed(tokens)
    choices = (torch.randn(tokens, experts) + skew * torch.randn(experts)).topk(min(chosen, experts)).indices.to(DEVICE)
    assignment = Assignment(choices, experts, Kernels())
    ends = choices.flatten().bincount(minlength=experts).cumsum(0)
    assignment._without_kernel = WAYS[way](assignment, ends, choices)
    rows = torch.randn(choices.numel(), 5, dtype=torch.float64).to(DEVICE).requires_grad_()
    weight = torch.randn(experts, *((3, 5) if transpose else (5, 3)), dtype=torch.float64).to(DEVICE).requires_grad_()
    grad = torch.randn(len(rows), 3, dtype=torch.float64).to(DEVICE)

    actual = assignment.project(rows, weight, transpose)

    expected = (rows[:, None] @ (weight.mT if transpose else weight)[choices.flatten().sort().values]).squeeze(1)
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, (rows, weight), grad)),
        (expected, *torch.autograd.grad(expected, (rows, weight), grad)),
    )
