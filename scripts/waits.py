"""Measures what training waits for, on the quickstart: a checkpoint, and a slow reward. Run nothing beside it.

    python scripts/waits.py save [key=value ...]
    python scripts/waits.py reward [key=value ...]

The learning rate is 0, so that all the runs sample the same tokens.
docs/runs.md and docs/scaling.md have the results.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

import yaml

import gspo_trainer


def timed(settings: dict[str, Any], wait: float = 0.0) -> tuple[list[float], list[dict[str, Any]]]:
    """The seconds from each step's scoring to the next one's, and the run's metrics."""
    starts = []

    def reward(completions: list[str]) -> list[int]:
        starts.append(time.perf_counter())
        time.sleep(wait)
        return [zlib.crc32(f"{index}{text}".encode()) % 5 for index, text in enumerate(completions)]

    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.redirect_stdout(io.StringIO()):
        fixed = {"optim.lr": 0, "eval.max_prompts": 0, "log.report": False, "output_dir": folder}
        rows = gspo_trainer.run("quickstart", fixed | settings, rewards=reward).metrics
    return [later - earlier for earlier, later in pairwise(starts)], rows


def timed_alone(settings: dict[str, Any], wait: float = 0.0) -> tuple[list[float], list[dict[str, Any]]]:
    """In a new process, as a command runs. An earlier run would leave its heaps behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(timed, settings, wait).result()


def save(settings: dict[str, Any]) -> None:
    periods, rows = timed(settings | {"steps": 11, "checkpoint.every": 3})
    usual = median(row["time/step"] for row in rows[1:] if row["step"] % 3 != 1)
    print(f"A step takes {usual:.2f} s.")
    for step in (3, 6, 9):
        saved, following = rows[step - 1 : step + 1]
        still = periods[step - 1] - (saved["time/step"] - saved["time/sample"]) - following["time/sample"]
        longer = following["time/step"] - usual
        print(f"Saving step {step}: training stands still for {still:.2f} s, and the next step takes {longer:+.2f} s.")


def reward(settings: dict[str, Any]) -> None:
    """The runs alternate, since a machine's speed drifts. Two periods of each hold its warm-up, and are left out."""
    settings = settings | {"steps": 8}
    wait = median(row["time/update"] for row in timed_alone(settings)[1][2:])
    whole: dict[int, list[float]] = {0: [], 1: []}
    less_sampling: dict[int, list[float]] = {0: [], 1: []}
    for lag in (0, 1, 1, 0):
        periods, rows = timed_alone(settings | {"rollout.lag": lag}, wait)
        whole[lag] += periods[2:]
        less_sampling[lag] += [period - row["time/sample"] for period, row in zip(periods[2:], rows[3:], strict=True)]
    print(f"The reward waits {wait:.2f} s, as long as the update.")
    for label, seconds in (("A whole step", whole), ("A step less its sampling", less_sampling)):
        without, with_lag = median(seconds[0]), median(seconds[1])
        spread = max(max(each) - min(each) for each in seconds.values())
        print(f"{label} takes {without:.2f} s, or {with_lag:.2f} s with a lag, and varies by {spread:.2f} s.")
        print(f"  By that, {(without - with_lag) / wait:.0%} of the wait is hidden.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("save", "reward"))
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    settings = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in options.settings)}
    {"save": save, "reward": reward}[options.what](settings)


if __name__ == "__main__":
    main()
