"""Compares gspo with grpo on the quickstart and on a small mixture of experts, and fp32 with bf16.

    python scripts/paper_claims.py runs/claims --plot claims.png

Each objective gets the learning rate with the best training reward over the last third of seed 0, so held-out scores
play no part in the choice. The same command again goes on from the runs that are in the folder.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from gspo_trainer.storage.run_folder import METRICS, RunFolder

SEEDS = (0, 1, 2)
RATES = {"moe": (1e-5, 3e-5, 1e-4, 3e-4), "quickstart": (3e-6, 1e-5, 3e-5)}
COLOURS = {("gspo", "fp32"): "tab:blue", ("grpo", "fp32"): "tab:orange", ("gspo", "bf16"): "tab:green"}


class Arm(NamedTuple):
    task: str
    objective: str
    precision: str
    lr: float


class Study(NamedTuple):
    folder: Path
    jobs: int

    def path(self, arm: Arm, seed: int) -> Path:
        return self.folder / f"{arm.task}-{arm.objective}-{arm.precision}-{arm.lr:g}-{seed}"

    def series(self, arm: Arm, seed: int, metric: str) -> list[float]:
        return [row[metric] for row in RunFolder(self.path(arm, seed)).rows(METRICS) if row.get(metric) is not None]

    def late_reward(self, arm: Arm, seed: int = SEEDS[0]) -> float:
        rewards = self.series(arm, seed, "reward/mean")
        return fmean(rewards[-len(rewards) // 3 :])

    def train(self, runs: Iterable[tuple[Arm, int]]) -> None:
        with ThreadPoolExecutor(self.jobs) as pool:
            list(pool.map(lambda run: self._train(*run), runs))

    def _train(self, arm: Arm, seed: int) -> None:
        print(self.path(arm, seed).name, file=sys.stderr, flush=True)
        config = self.folder / "toy" / "config.yaml" if arm.task == "moe" else arm.task
        settings = f"gspo.objective={arm.objective} model.precision={arm.precision} optim.lr={arm.lr} seed={seed}"
        settings += " eval.every=0 checkpoint.every=0 distributed.processes=1"
        command = [sys.executable, "-m", "gspo_trainer", config, f"output_dir={self.path(arm, seed)}"]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // self.jobs))}
        subprocess.run([*command, *settings.split()], env=os.environ | threads, stdout=subprocess.DEVNULL, check=True)


def compare(study: Study, task: str) -> list[Arm]:
    """Runs the search and the further seeds, and returns the arms that have all seeds."""
    searches = [[Arm(task, objective, "fp32", lr) for lr in RATES[task]] for objective in ("gspo", "grpo")]
    study.train((arm, SEEDS[0]) for search in searches for arm in search)
    for search in searches:
        rewards = ", ".join(f"{study.late_reward(arm):.2f} at {arm.lr:g}" for arm in search)
        print(f"{task}, {search[0].objective}: late training reward {rewards}")
    best = [max(search, key=study.late_reward) for search in searches]
    arms = [*best, best[0]._replace(precision="bf16")]
    study.train((arm, seed) for arm in reversed(arms) for seed in SEEDS)  # the slowest first
    return arms


def table_row(study: Study, arm: Arm) -> str:
    def mean(metric: str, style: str) -> str:
        values = [value for seed in SEEDS for value in study.series(arm, seed, metric)]
        return format(fmean(values), style) if values else ""

    def by_seed(values: list[float]) -> str:
        return f"{fmean(values):.2f} ({', '.join(f'{value:.2f}' for value in values)})"

    held_out = [study.series(arm, seed, "eval/reward") for seed in SEEDS]
    late = by_seed([study.late_reward(arm, seed) for seed in SEEDS])
    scores = f"{fmean(each[0] for each in held_out):.2f} | {by_seed([each[-1] for each in held_out])} | {late}"
    metrics = [mean("clip/tokens", ".2%"), mean("moe/expert_churn", ".2%")]
    return f"| {' | '.join([*arm[:3], f'{arm.lr:g}', scores, *metrics])} |"


def plot(study: Study, arms: list[Arm], path: Path) -> None:
    """Lines are means over the seeds, and bands their range."""
    panels = {"reward/mean": "training reward", "clip/tokens": "share of tokens clipped"}
    panels["moe/expert_churn"] = "expert churn"
    figure, grid = plt.subplots(len(RATES), len(panels), figsize=(11, 6), layout="constrained")
    for row, task in zip(grid, reversed(RATES), strict=True):
        for axes, (metric, title) in zip(row, panels.items(), strict=True):
            for arm in (arm for arm in arms if arm.task == task):
                logs = [[r for r in RunFolder(study.path(arm, seed)).rows(METRICS) if r["step"]] for seed in SEEDS]
                values = np.array([[row.get(metric) for row in log] for log in logs], dtype=float)
                steps, colour = np.arange(values.shape[1]) + 1, COLOURS[arm.objective, arm.precision]
                axes.plot(steps, values.mean(0), color=colour, label=f"{arm.objective}, {arm.precision}")
                axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
            axes.locator_params(axis="x", integer=True)
            axes.set(title=f"{task}: {title}", xlabel="step", visible=task == "moe" or "moe" not in metric)
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="center", bbox_to_anchor=(0.85, 0.75))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the runs; each of the quickstart's takes 2 GB")
    parser.add_argument("--plot", type=Path, default=Path("claims.png"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    study = Study(options.folder.absolute(), options.jobs)
    if not (study.folder / "toy" / "config.yaml").exists():
        subprocess.run([sys.executable, Path(__file__).with_name("toy_moe.py"), study.folder / "toy"], check=True)
    arms = [arm for task in RATES for arm in compare(study, task)]
    print("\n| Task | Objective | Precision | Rate | Held-out before | After | Late reward | Clipped | Churn |")
    print("|---" * 9 + "|", *(table_row(study, arm) for arm in arms), sep="\n")
    plot(study, arms, options.plot)


if __name__ == "__main__":
    main()
