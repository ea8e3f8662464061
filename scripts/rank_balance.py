"""How evenly the trainer's planner spreads an update over many ranks, and what a rank holds of a rollout.

    python scripts/rank_balance.py

Lengths are made up, and a pass takes as long as its tokens and their attention cost. docs/scaling.md has the results.
"""

import math
import pickle
import random
import tracemalloc
from collections.abc import Sequence
from itertools import product
from unittest.mock import patch

from gspo_trainer.learn.batching import Batcher, Minibatch
from gspo_trainer.rollout.sampler import _outline
from gspo_trainer.types import Episode, Group, MicroBatch, ModelInput, Prompt, Response, Score, ScoredGroup

GROUP_SIZE, PROMPT_TOKENS, MINIBATCHES, PASS_TOKENS = 8, 128, 4, 16_384
ATTENTION_SPANS = {"Qwen2.5-7B": 35_200, "Qwen3-30B-A3B": 7_700}  # as `balance.attention_span` gives them
CASES = [(16, 128, 8192), (64, 128, 8192), (64, 128, 32_768), (64, 512, 8192), (64, 512, 32_768)]
SEEDS = range(5)


def long_tailed_groups(prompts: int, limit: int, seed: int = 0) -> tuple[list[Group], list[list[float]]]:
    """Log-normal lengths with a mean of a quarter of the limit. Half of their variance is the prompt's."""
    chance = random.Random(seed)
    spread = 0.8
    groups = []
    for number in range(prompts):
        typical = math.log(limit / 4) - spread**2 / 2 + chance.gauss(0, spread / 2**0.5)
        lengths = [min(math.ceil(chance.lognormvariate(typical, spread / 2**0.5)), limit) for _ in range(GROUP_SIZE)]
        prompt = Prompt(ModelInput([number] * PROMPT_TOKENS), "", "", None, {})  # with no opening in common
        responses = [Response.all_sampled([own] * length, [0.0] * length) for own, length in enumerate(lengths)]
        groups.append(Group(prompt, [Episode.of_one_turn(prompt.input, response) for response in responses]))
    return groups, [[1.0] * GROUP_SIZE] * prompts


def cost(span: float, batch: MicroBatch) -> float:
    """Worked out here again, and not taken from the planner."""
    total = 0.0
    for subgroup in [] if batch.filler else batch.subgroups:
        prompt = len(subgroup.prompt.ids)
        total += prompt + prompt**2 / 2 / span
        for response in subgroup.responses:
            total += len(response.ids) * (1 + (prompt + len(response.ids) / 2) / span)
    return total


def busy_share(plans: Sequence[Sequence[Minibatch]], span: float) -> float:
    """In lockstep: each round of passes lasts as long as its slowest."""
    busy = elapsed = 0.0
    for by_rank in plans:
        for round_ in zip(*(own.micro_batches for own in by_rank), strict=True):
            costs = [cost(span, batch) for batch in round_]
            busy += sum(costs)
            elapsed += len(costs) * max(costs)
    return busy / elapsed


def highest_possible(groups: Sequence[Group], ranks: int, span: float) -> float:
    """No plan ends a minibatch before its costliest response."""
    plans = Batcher(MINIBATCHES, 1, True, False).plan(groups, [[1.0] * GROUP_SIZE] * len(groups))
    costs = [[cost(span, batch) for batch in own.micro_batches] for (own,) in plans]
    return sum(map(sum, costs)) / sum(max(sum(each), ranks * max(each)) for each in costs)


def print_balance() -> None:
    print("| Model | Ranks | Prompts | Limit | Equal runs of tokens | Our plan | No plan can beat |")
    print("|---|---|---|---|---|---|---|")
    for (model, span), (ranks, prompts, limit) in product(ATTENTION_SPANS.items(), CASES):
        batcher = Batcher(MINIBATCHES, PASS_TOKENS, True, True, ranks, True, attention_span=span)
        shares = []
        for seed in SEEDS:
            groups, advantages = long_tailed_groups(prompts, limit, seed)
            with patch.object(Batcher, "_balanced_plans", lambda *_: []):
                consecutive = busy_share(batcher.plan(groups, advantages), span)
            ours = busy_share(batcher.plan(groups, advantages), span)
            shares.append((consecutive, ours, highest_possible(groups, ranks, span)))
        means = " | ".join(f"{sum(column) / len(SEEDS):.0%}" for column in zip(*shares, strict=True))
        print(f"| {model} | {ranks} | {prompts} | {limit:,} | {means} |", flush=True)


def print_host_memory(ranks: int = 64, prompts: int = 128, length: int = 32_768) -> None:
    """What a rank other than the first holds: its own groups, everyone's scores, and its part of each minibatch."""
    chance = random.Random(0)
    ids = [chance.randrange(1000, 150_000) for _ in range(length)]
    logprobs = [-chance.random() for _ in range(length)]
    scores = [Score(1.0, {"math": 1.0}) for _ in range(GROUP_SIZE)]
    groups = []
    for number in range(prompts):  # with no tokens in common
        prompt = Prompt(ModelInput([number] * PROMPT_TOKENS), "", "", None, {})
        responses = [Response.all_sampled([own, *ids[1:]], logprobs[:]) for own in range(GROUP_SIZE)]
        episodes = [Episode.of_one_turn(prompt.input, response, "word " * length) for response in responses]
        groups.append(ScoredGroup(prompt, episodes, scores))
    group = groups[0]
    plans = Batcher(MINIBATCHES, PASS_TOKENS, True, True, ranks, True).plan(groups, [[1.0] * GROUP_SIZE] * prompts)
    messages = [max(map(pickle.dumps, by_rank), key=len) for by_rank in plans]
    episode = pickle.dumps(group.episodes[0])

    tracemalloc.start()
    held = [pickle.loads(episode) for _ in range(prompts * GROUP_SIZE // ranks)]
    pickle.dumps(held)  # as they are sent to rank 0
    held += [pickle.loads(pickle.dumps(_outline(group))) for _ in range(prompts)]
    held += list(map(pickle.loads, messages))
    peak = tracemalloc.get_traced_memory()[1] + sum(map(len, messages))
    print(f"\n{prompts * GROUP_SIZE:,} responses of {length:,} tokens on {ranks} ranks: {peak / 1e6:.0f} MB on a rank")


if __name__ == "__main__":
    print_balance()
    print_host_memory()
