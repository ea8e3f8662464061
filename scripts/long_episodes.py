"""Times the update on episodes whose history is rewritten at every turn, as a template that drops thinking does.

python scripts/long_episodes.py --turns 4 40

The tokens are made up. Each turn adds 40 to the history, and the model replies with 24 that the next turn never sees.
"""

import argparse
import random
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config
from gspo_trainer.jobs import build
from gspo_trainer.types import Episode, Group, ModelInput, Prompt, Response, Segment

KEPT_TOKENS, REPLY_TOKENS = 40, 24


def episode(turns: int, chance: random.Random) -> Episode:
    history, segments = ModelInput([]), []
    for _ in range(turns):
        history = history.followed_by(chance.choices(range(100, 2000), k=KEPT_TOKENS))
        reply = chance.choices(range(100, 2000), k=REPLY_TOKENS)
        segments.append(Segment(history, Response.all_sampled(reply, [0.0] * REPLY_TOKENS)))
    return Episode(segments, "", False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings beside quickstart's")
    chosen = parser.parse_args()
    settings = {"optim": {"lr": 0.0}, "gspo": {"minibatches": 1}}
    (config,) = compose([find_config("quickstart"), settings], chosen.set, [])
    with build.as_rank(config, stderr=True) as context:
        inputs = build.load_inputs(config, context)
        learner = build.build_stages(config, inputs, build.load_policy(config, inputs, context), context).learner
        fed: list[int] = []
        embedding = learner.policy.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, given: fed.append(given[0].numel()))
        print("| Turns | Tokens in the sequences | Tokens computed | Update, s |\n|---|---|---|---|")
        for index, turns in enumerate([chosen.turns[0], *chosen.turns]):  # the first warms up
            chance = random.Random(0)
            group = Group(Prompt(ModelInput([0]), "", "", None, {}), [episode(turns, chance) for _ in range(2)])
            fed.clear()
            started = time.perf_counter()
            learner.update(1, [group], [[1.0, -1.0]])
            seconds = time.perf_counter() - started
            whole = sum(len(each.prompt.ids) + REPLY_TOKENS for own in group.episodes for each in own.segments)
            if index:
                print(f"| {turns} | {whole:,} | {sum(fed):,} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
