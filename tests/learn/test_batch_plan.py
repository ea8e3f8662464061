"""Whatever the ranks and the budget, each response is trained once, in the minibatch that its position gives."""

import runpy
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import group, made_up

from gspo_trainer.learn.batching import Batcher

RESPONSE = st.tuples(st.integers(1, 30), st.sampled_from([0.0, 0.0, 1.5, -0.5]))
GROUP = st.tuples(st.integers(1, 30), st.lists(RESPONSE, min_size=2, max_size=5))


def prefixes(sequences):
    return {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}


def tokens_in(batch, shared_prompt):
    if shared_prompt:
        sequences = [prompt + response.ids for (prompt, response), _ in rows_in(batch)]
        return len(prefixes(sequences) - prefixes(opening.ids for opening in batch.trunk))
    lengths = [
        len(subgroup.prompt.ids) + len(response.ids) for subgroup in batch.subgroups for response in subgroup.responses
    ]
    return max(lengths) * len(lengths)


def rows_in(batch):
    pairs = [(subgroup.prompt.ids, response) for subgroup in batch.subgroups for response in subgroup.responses]
    return list(zip(pairs, batch.advantages, strict=True))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(GROUP, min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 150), st.integers(1, 4), st.data())
def test_every_response_is_planned_once_within_the_budget(shapes, minibatches, budget, ranks, data):
    shared_prompt, skip, in_lockstep = (data.draw(st.booleans()) for _ in range(3))
    opening = data.draw(st.sampled_from([0, 3, 50]))
    minibatches = min(minibatches, len(shapes))
    groups = [
        group([99] * opening + [index] * prompt, [made_up([sample] * length) for sample, (length, _) in enumerate(own)])
        for index, (prompt, own) in enumerate(shapes)
    ]
    advantages = [[advantage for _, advantage in own] for _, own in shapes]

    plan = Batcher(minibatches, budget, shared_prompt, skip, ranks, in_lockstep, attention_span=20).plan(
        groups, advantages
    )

    for members, shares in zip(np.array_split(range(len(groups)), minibatches), plan, strict=True):
        everything = [
            ((groups[index].prompt.ids, response), advantage)
            for index in members
            for response, advantage in zip(groups[index].responses, advantages[index], strict=True)
        ]
        real = [batch for share in shares for batch in share.micro_batches if not batch.filler]
        planned = [row for batch in real for row in rows_in(batch)]
        if ranks > 1 or shared_prompt:
            planned.sort(key=everything.index)
        assert planned == [row for row in everything if row[1] or not skip]
        assert all(share.size == len(everything) for share in shares)
        longest = max((len(prompt) + len(response.ids) for (prompt, response), _ in planned), default=0)
        allowed = max(budget, longest) if in_lockstep else budget
        assert all(tokens_in(batch, shared_prompt) <= allowed or len(batch.responses) == 1 for batch in real)
        for trunk in {batch.trunk for batch in real} - {()}:
            assert shared_prompt and not in_lockstep
            assert len(prefixes(each.ids for each in trunk)) <= max(budget // 2, longest + budget // 4)
        passes = [len(share.micro_batches) for share in shares]
        assert len(set(passes)) == 1 if in_lockstep else sum(passes) == len(real)


def lengths_by_rank(batcher, *shapes, opening=0):
    groups = [
        group([0] * opening + [number] * prompt, [made_up([own] * length) for own, length in enumerate(lengths)])
        for number, (prompt, lengths) in enumerate(shapes)
    ]
    (shares,) = batcher.plan(groups, [[1.0] * len(lengths) for _, lengths in shapes])
    return sorted([sorted(len(each.ids) for each in batch.responses) for batch in own.micro_batches] for own in shares)


def test_ranks_get_about_equal_tokens():
    shapes = [(4, [length] * 4) for length in (5, 5, 5, 5, 32)]
    # Ten responses each could leave 170 tokens to one rank.
    assert lengths_by_rank(Batcher(1, 10**6, True, True, 2), *shapes) == [[[5] * 8 + [32] * 2]] * 2


def test_a_long_response_counts_for_its_attention():
    shapes = (1, [100]), (1, [10] * 14)
    assert lengths_by_rank(Batcher(1, 999, True, True, 2), *shapes)[1] == [[10, 10, 100]]
    assert lengths_by_rank(Batcher(1, 999, True, True, 2, attention_span=50), *shapes)[1] == [[100]]


def test_in_lockstep_long_passes_run_at_the_same_time():
    by_rank = lengths_by_rank(Batcher(1, 1001, True, True, 2, in_lockstep=True), (1, [1000, 100]), (1, [100, 1000]))
    assert by_rank == [[[1000], [100]]] * 2


def test_a_group_with_a_long_prompt_stays_together():
    by_rank = lengths_by_rank(Batcher(1, 10**6, True, True, 2), (500, [5] * 4), (500, [6] * 4))
    assert by_rank == [[[5] * 4], [[6] * 4]]


def test_an_opening_that_all_share_leaves_the_ranks_even():
    by_rank = lengths_by_rank(Batcher(1, 10**6, True, True, 3), *[(4, [5, 6])] * 6, opening=500)
    assert by_rank == [[[5, 5, 6, 6]]] * 3


def test_prompts_that_open_alike_go_to_the_same_rank():
    groups = [group([number % 2] * 300 + [number], [made_up([0] * 9), made_up([1] * 9)]) for number in range(8)]
    (shares,) = Batcher(1, 10**6, True, True, 2).plan(groups, [[1.0, -1.0]] * 8)
    openings = [{subgroup.prompt.ids[0] for subgroup in own.micro_batches[0].subgroups} for own in shares]
    assert openings == [{0}, {1}]


def test_sixty_four_ranks_are_nearly_as_busy_as_any_plan_could_keep_them():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "rank_balance.py"))
    groups, advantages = script["long_tailed_groups"](128, 8192)
    span = script["ATTENTION_SPANS"]["Qwen2.5-7B"]
    plans = Batcher(4, 16_384, True, True, 64, in_lockstep=True, attention_span=span).plan(groups, advantages)
    assert script["busy_share"](plans, span) > 0.95 * script["highest_possible"](groups, 64, span)
