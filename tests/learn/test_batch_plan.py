"""Whatever the ranks and the budget, each response is trained once, in the minibatch that its position gives."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import group, made_up

from gspo_trainer.learn.batching import Batcher

RESPONSE = st.tuples(st.integers(1, 30), st.sampled_from([0.0, 0.0, 1.5, -0.5]))
GROUP = st.tuples(st.integers(1, 30), st.lists(RESPONSE, min_size=2, max_size=5))


def tokens_in(batch, shared_prompt):
    if shared_prompt:
        return sum(len(subgroup.prompt_ids) for subgroup in batch.subgroups) + sum(len(r.ids) for r in batch.responses)
    lengths = [
        len(subgroup.prompt_ids) + len(response.ids) for subgroup in batch.subgroups for response in subgroup.responses
    ]
    return max(lengths) * len(lengths)


def rows_in(batch):
    pairs = [(subgroup.prompt_ids, response) for subgroup in batch.subgroups for response in subgroup.responses]
    return list(zip(pairs, batch.advantages, strict=True))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(GROUP, min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 150), st.integers(1, 4), st.data())
def test_every_response_is_planned_once_within_the_budget(shapes, minibatches, budget, ranks, data):
    shared_prompt, skip, in_lockstep = (data.draw(st.booleans()) for _ in range(3))
    minibatches = min(minibatches, len(shapes))
    groups = [
        group([index] * prompt, [made_up([sample] * length) for sample, (length, _) in enumerate(own)])
        for index, (prompt, own) in enumerate(shapes)
    ]
    advantages = [[advantage for _, advantage in own] for _, own in shapes]

    plans = [
        Batcher(minibatches, budget, shared_prompt, skip, rank, ranks, in_lockstep).plan(groups, advantages)
        for rank in range(ranks)
    ]

    for members, *shares in zip(np.array_split(range(len(groups)), minibatches), *plans, strict=True):
        everything = [
            ((groups[index].prompt.ids, response), advantage)
            for index in members
            for response, advantage in zip(groups[index].responses, advantages[index], strict=True)
        ]
        real = [batch for share in shares for batch in share.micro_batches if not batch.filler]
        assert [row for batch in real for row in rows_in(batch)] == [row for row in everything if row[1] or not skip]
        assert all(share.size == len(everything) for share in shares)
        assert all(tokens_in(batch, shared_prompt) <= budget or len(batch.responses) == 1 for batch in real)
        passes = [len(share.micro_batches) for share in shares]
        assert len(set(passes)) == 1 if in_lockstep else sum(passes) == len(real)


def test_ranks_get_about_equal_tokens():
    groups = [group([1] * 4, [made_up([2] * length)] * 4) for length in (5, 5, 5, 5, 32)]
    shares = [Batcher(1, 10**6, True, True, rank, 2).plan(groups, [[1.0] * 4] * 5)[0] for rank in range(2)]
    # Ten responses each would leave 170 tokens to one rank.
    assert max(tokens_in(share.micro_batches[0], True) for share in shares) == 4 + 4 * 32
