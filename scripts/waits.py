"""Measures what training waits for, on the quickstart: a checkpoint, and a slow reward. Run nothing beside it.

    python scripts/waits.py save [key=value ...]
    python scripts/waits.py reward [key=value ...]

The learning rate is 0, so that all the runs sample the same tokens.
docs/runs.md and docs/overlap.md have the figures.
"""

import argparse
import contextlib
import io
import tempfile
import time
import zlib
from statistics import fmean
from typing import Any, NamedTuple

import yaml

import gspo_trainer

STEPS = 6


class Times(NamedTuple):
    """Mean seconds."""

    period: float  # from one step's scoring to the next one's
    between_steps: float  # the part of it that lies outside the steps
    update: float


def timed(settings: dict[str, Any], wait: float = 0.0) -> Times:
    starts = []

    def reward(completions: list[str]) -> list[int]:
        starts.append(time.perf_counter())
        time.sleep(wait)
        return [zlib.crc32(f"{index}{text}".encode()) % 5 for index, text in enumerate(completions)]

    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stdout(io.StringIO()):
        fixed = {"steps": STEPS, "optim.lr": 0, "eval.max_prompts": 0, "log.report": False, "output_dir": folder}
        rows = gspo_trainer.run("quickstart", fixed | settings, rewards=reward).metrics
    # From the second step's scoring to the last one's. The first step warms up.
    period = (starts[-1] - starts[1]) / (STEPS - 2)
    inside = fmean(row["time/step"] for row in rows[1:-1])
    inside += (rows[-1]["time/sample"] - rows[1]["time/sample"]) / (STEPS - 2)
    return Times(period, period - inside, fmean(row["time/update"] for row in rows[1:-1]))


def save(settings: dict[str, Any]) -> None:
    never = timed(settings | {"checkpoint.every": 0})
    always = timed(settings | {"checkpoint.every": 1})
    print(f"A step takes {never.period:.2f} s, and {always.period:.2f} s with a checkpoint.")
    print(f"Training stands still for {always.between_steps - never.between_steps:.2f} s of that.")


def reward(settings: dict[str, Any]) -> None:
    settings = settings | {"checkpoint.every": 0}
    instant = timed(settings)
    wait = instant.update
    without, with_lag = (timed(settings | {"rollout.lag": lag}, wait).period for lag in (0, 1))
    print(f"A step takes {instant.period:.2f} s. With a reward that waits {wait:.2f} s, as long as the update,")
    print(f"it takes {without:.2f} s, and {with_lag:.2f} s with a lag: {(without - with_lag) / wait:.0%} is hidden.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("save", "reward"))
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    settings = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in options.settings)}
    {"save": save, "reward": reward}[options.what](settings)


if __name__ == "__main__":
    main()
