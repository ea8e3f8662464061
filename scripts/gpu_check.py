"""Tries everything that needs a GPU, offline and within 8 minutes, and writes one report.

    scripts/gpu-check
    scripts/simulate-gpu scripts/gpu-check --tiny    a rehearsal, with no GPU

It runs the GPU tests, gspo-check and a short run of a random 0.5B model, and the benchmark, beside TRL and vLLM where
they are installed. A stage that fails or runs late is reported, and the next one still runs.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
MOST_SECONDS = 460
NEEDED = [
    "torch",
    "transformers",
    "accelerate",
    "datasets",
    "peft",
    "hydra-core",
    "rich",
    "matplotlib",
    "pytest",
    "hypothesis",
]
OPTIONAL = ["bitsandbytes", "trl", "vllm", "pytest-xdist"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
DESCRIBE_GPU = """
import sys, torch
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.gpus import usable_gpus
try:
    count = usable_gpus() or sys.exit("There is no GPU. To rehearse: scripts/simulate-gpu scripts/gpu-check --tiny")
except UserError as error:
    sys.exit(str(error))
gpu = torch.cuda.get_device_properties(0)
print(f"{count} x {gpu.name}, {gpu.total_memory / 2**30:.0f} GB, capability {gpu.major}.{gpu.minor}")
print(f"torch's CUDA: {torch.version.cuda}")
"""
CHECK_AND_TRAIN = """
import sys, workloads
from pathlib import Path
from gspo_trainer.cli.commands import check_command, train_command
shape, prompts, *settings = sys.argv[1:]
workloads.write_random_model(Path("model"), shape)
workloads.write_random_prompts(Path("prompts.jsonl"), int(prompts) + 2)
settings += ["model.name=model", "data.path=prompts.jsonl", "data.holdout=2", f"rollout.prompts={prompts}"]
settings += [f"rewards={workloads.__file__}:crc_parity", "scoring.workers=0", "distributed.processes=1"]
check_command(settings)
train_command([*settings, "output_dir=run"])
"""


class Size(NamedTuple):
    model: str
    tests: list[str]
    prompts: int
    new_tokens: int
    steps: int
    trl_responses: int  # in one of its passes


DEVICE_TESTS = "tests/gpu", "tests/model", "tests/engines", "tests/learn"
# Compiling takes minutes, and ranks that share the cores with eight test workers are slow to start.
FULL = Size("random-0.5b", [*DEVICE_TESTS, "-k", "not compiled_layers and not two_ranks"], 32, 512, 3, 16)
TINY = Size("random-tiny", ["tests/gpu/test_kernels.py", "-k", "waits_for_the_host or uneven"], 4, 4, 2, 8)


class Stage(NamedTuple):
    title: str
    arguments: list[str]  # for Python
    share: int  # of the time. What an earlier stage leaves goes to the later ones
    folder: Path = ROOT


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def stages(size: Size, scratch: Path) -> list[Stage]:
    workers = ["--numprocesses=auto", "--maxprocesses=8"] if find_spec("xdist") and size is FULL else []
    tests = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", *workers]
    run = [size.model, str(size.prompts), f"steps={size.steps}", f"rollout.max_new_tokens={min(size.new_tokens, 128)}"]
    benchmark = ["scripts/benchmark", "long", f"--model={size.model}", "--precision=bf16", f"--steps={size.steps}"]
    benchmark += [f"--prompts={size.prompts}", f"--new-tokens={size.new_tokens}"]
    planned = [
        Stage("The GPU", ["-c", DESCRIBE_GPU], 1),
        Stage("Parity checks and a short run", ["-c", CHECK_AND_TRAIN, *run], 4, scratch),
        Stage("Tests", [*tests, *size.tests], 4),
    ]
    if find_spec("trl"):
        planned.append(Stage("Benchmark, beside TRL", [*benchmark, "--trl", str(size.trl_responses)], 5))
    else:
        planned.append(Stage("Benchmark", [*benchmark, "--trl"], 2))
    if find_spec("vllm"):
        planned.append(Stage("Benchmark with vLLM", [*benchmark, "--trl", "--set", "rollout.engine=vllm"], 3))
    return planned


def run_stage(stage: Stage, seconds: float, scratch: Path) -> Outcome:
    folders = {"HF_DATASETS_CACHE": str(scratch / "cache"), "TMPDIR": str(scratch)}
    environment = os.environ | OFFLINE | QUIET | folders
    start, log = time.monotonic(), scratch / "output.txt"
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        command = [sys.executable, *stage.arguments]
        process = subprocess.Popen(command, cwd=stage.folder, env=environment, start_new_session=True, **streams)
    try:
        verdict = "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return Outcome(stage.title, verdict, time.monotonic() - start, log.read_text(errors="replace").strip())


def installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def machine() -> list[str]:
    lines = [f"- {package}: {installed(package) or 'not installed'}" for package in NEEDED + OPTIONAL]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        lines.append(f"- NVIDIA's driver: {subprocess.run(query, capture_output=True, text=True).stdout.strip()}")
    return lines


def report(about: list[str], outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", *about, "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.title} | {each.verdict} | {each.seconds:.0f} |" for each in outcomes]
    for each in outcomes:
        # Indented, so that no response in it can end a code block.
        lines += ["", f"## {each.title}", "", *(f"    {line}" for line in each.output.splitlines())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a two-layer model, a few tokens and a few tests")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    chosen = parser.parse_args()
    if missing := [package for package in NEEDED if not installed(package)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run scripts/setup dev, or install them.")
    deadline, about, outcomes = time.monotonic() + MOST_SECONDS, machine(), []
    chosen.report.write_text(report(about, outcomes), encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        planned = stages(TINY if chosen.tiny else FULL, Path(scratch))
        for number, stage in enumerate(planned):
            shares = sum(each.share for each in planned[number:])
            # Up to half as much again as its share, since most stages finish early.
            seconds = (deadline - time.monotonic()) * min(1.0, 1.5 * stage.share / shares)
            print(f"{stage.title}: ", end="", flush=True)
            outcomes.append(run_stage(stage, seconds, Path(scratch)))
            print(f"{outcomes[-1].verdict} in {outcomes[-1].seconds:.0f} s", flush=True)
            chosen.report.write_text(report(about, outcomes), encoding="utf-8")
            if outcomes[0].verdict == "FAILED":
                sys.exit(outcomes[0].output)
    print(f"Report: {chosen.report}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    main()
