"""What slow resets add to a step, and whether many episodes at once fit a limited address space.

python scripts/many_episodes.py MODEL

Any chat model will do, and a tiny one shows the costs best.
"""

import argparse
import resource
import tempfile
import threading
import time

import psutil

import gspo_trainer
from gspo_trainer import Environment, Turn

peaks = {"threads": 0, "bytes": 0}


class Game(Environment):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def reset(self, seed: int) -> str:
        time.sleep(self.seconds)
        return f"Game {seed % 10}"

    def step(self, reply: str) -> Turn:
        if threading.active_count() > peaks["threads"]:
            peaks.update(threads=threading.active_count(), bytes=psutil.Process().memory_info().vms)
        return Turn(reward=len(reply) % 2, done=True)


def steps_with(model: str, prompts: int, seconds: float, steps: int) -> list[dict]:
    settings = {"model.name": model, "environment": Game, "env_args.seconds": seconds, "steps": steps}
    settings |= {"rollout.prompts": prompts, "rollout.max_new_tokens": 2, "data.holdout": 0, "log.report": False}
    with tempfile.TemporaryDirectory() as folder:
        return gspo_trainer.run(settings, {"output_dir": folder}).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--gb", type=int, default=16, help="the limit on the address space")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (options.gb << 30, options.gb << 30))
    quick, slow = (steps_with(options.model, 4, seconds, steps=3) for seconds in (0, 0.5))
    (many,) = steps_with(options.model, 250, 0, steps=1)
    added = ", ".join(
        f"{late['time/sample'] - soon['time/sample']:.2f}" for soon, late in zip(quick, slow, strict=True)
    )
    print(f"32 resets of 0.5 s add {added} s to the first three steps.")
    print(
        f"2,000 episodes at once took {many['time/sample']:.1f} s, and {many['episodes/failed_share']:.0%} failed. "
        f"They had {peaks['threads']:,} threads, in {peaks['bytes'] / 2**30:.1f} GB of address space."
    )


if __name__ == "__main__":
    main()
