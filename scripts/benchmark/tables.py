"""The benchmark's output, in Markdown."""

import os
from collections.abc import Iterable
from importlib.metadata import version
from itertools import chain
from statistics import median_low

import torch
from workloads import GROUP_SIZE, Job


def timed(result: dict) -> dict[str, float]:
    """The median of each metric over the steps, which leaves a slow first step out."""
    steps = result["steps"]
    complete = [name for name in steps[0] if all(step[name] is not None for step in steps)]
    return {name: median_low(step[name] for step in steps) for name in complete}


def print_setting(workload: str, model: str, job: Job, rates: dict) -> None:
    cpu = f"{torch.get_num_threads()} of {os.cpu_count()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    print(f"{workload}: {model} in {job.precision}, {job.prompts} x {GROUP_SIZE} responses of up to {job.new_tokens}")
    print(f"{device}; torch {version('torch')}, transformers {version('transformers')}")
    print(f"Measured: {rates['flop_per_second'] / 1e9:,.0f} GFLOP/s, {rates['bytes_per_second'] / 1e9:,.0f} GB/s\n")


def print_floor(ours: dict, rates: dict) -> None:
    usual = timed(ours)
    sample, update = (usual[f"flop/{phase}"] / rates["flop_per_second"] for phase in ("sample", "update"))
    reading = usual["bytes/sample"] / rates["bytes_per_second"]
    print(f"Arithmetic floor: {sample + update:.2f} s, {(sample + update) / usual['time/step']:.0%} of our step")
    print(f"Updates run at {update / usual['time/update']:.0%} of the matrix rate")
    print(f"Sampling takes {usual['time/sample'] / reading:.1f} times its memory-bandwidth floor of {reading:.2f} s")
    peaks = [step["memory/peak_gb"] for step in ours["steps"]]
    marks = sorted({1, min(10, len(peaks)), len(peaks)})
    print("Peak memory:", ", ".join(f"{peaks[step - 1]:.2f} GB by step {step}" for step in marks), end="\n\n")


def print_turns(ours: dict) -> None:
    usual = timed(ours)
    print(f"{usual['turns/mean']:.2f} turns and {usual['tools/calls']:.2f} calls of {usual['time/tools/wait']:.2f} s\n")


def print_runs(ours: dict, others: Iterable[tuple[str, dict]]) -> list[str]:
    """Each as it ends. Returns their names."""
    runs = []
    print(
        "| Trainer | Step, s | Sample | Score | Update | Tokens | Sampled per s | Flat | Clipped | Peak, GB | Ratio |"
    )
    print("|---" * 11 + "|")
    for name, result in chain([("gspo-train", ours)], others):
        usual = timed(result)
        cells = [
            name,
            *(f"{usual[f'time/{phase}']:.1f}" for phase in ("step", "sample", "score", "update")),
            f"{usual['tokens/sampled']:,.0f}",
            f"{usual['speed/sampling_tokens_per_second']:,.0f}",
            f"{usual['reward/flat_share']:.0%}",
            f"{usual['clip/tokens']:.0%}" if "clip/tokens" in usual else "",
            f"{result['steps'][-1]['memory/peak_gb']:.2f}",
            f"{usual['time/step'] / timed(ours)['time/step']:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        runs.append(name)
    return runs


def print_ablations(ours: dict, stock_allocator: dict | None) -> None:
    rows = list(ours["ablations"])
    if stock_allocator:
        seconds = timed(ours)["time/step"], timed(stock_allocator)["time/step"]
        rows.append(("CPU", "Keeping freed memory", "step", *seconds))
    print("\n| Holds on | Saving | Phase | With it, s | Without it, s |\n|---|---|---|---|---|")
    for device, saving, phase, on, off in sorted(rows, key=lambda row: row[0] != "Any device"):
        print(f"| {device} | {saving} | {phase} | {on:.1f} | {off:.1f} |")
    if stock_allocator:
        print(f"\nPeak memory without keeping freed memory: {stock_allocator['steps'][-1]['memory/peak_gb']:.1f} GB")
