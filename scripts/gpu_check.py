"""Tries everything that needs a GPU, offline and within 9 minutes, and writes one report.

    scripts/gpu-check
    scripts/gpu-check --only learning --model FOLDER
    scripts/simulate-gpu scripts/gpu-check --tiny       a rehearsal, with no GPU

It runs gspo-check and three steps of a random 0.5B model, the benchmark (beside TRL and vLLM where they are installed),
the GPU tests, and a run that must learn. A stage that fails or runs late is reported, and the next one still runs.
"""

# Libraries are imported where they are used, so that the preflight can name those that are missing.
import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from string import ascii_letters, digits
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

SCRIPT = Path(__file__).resolve()
ROOT = SCRIPT.parents[1]
MINUTES = 9
GRACE_SECONDS = 10  # for a late stage to say how far it got
STANDARD_ERRORS = 3
STAGE_NAMES = ["check", "benchmark", "vllm", "tests", "learning"]
PRECISION = "fp16"  # what model.precision=auto gives on a GPU. The benchmark has no `auto`, since TRL has none
RUN_MODULES = [f"gspo_trainer.{name}" for name in ("cli.commands", "jobs.training", "jobs.checking", "tracking.report")]
TEST_MODULES = ["pytest", "hypothesis", "peft"]
LISTED = ["torch", "transformers", "accelerate", "datasets", "pyarrow", "peft", "bitsandbytes", "trl", "vllm"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
TOPICS = [
    "rain",
    "ships",
    "bread",
    "music",
    "owls",
    "glass",
    "trains",
    "chess",
    "tea",
    "maps",
    "snow",
    "bees",
    "clocks",
]


class Size(NamedTuple):
    model: str
    prompts: int
    new_tokens: int
    steps: int
    trl_responses: int  # in one of its passes
    learner: tuple[int, int]  # the layers and the width of the random model that has to learn
    learning: list[str]  # the settings of its run


FULL = Size("random-0.5b", 32, 512, 3, 16, (4, 256), ["steps=30", "rollout.max_new_tokens=16", "data.holdout=64"])
TINY = Size("random-tiny", 4, 4, 2, 8, (1, 64), ["steps=4", "rollout.max_new_tokens=4", "data.holdout=64"])
SIZES = {"full": FULL, "tiny": TINY}


class Stage(NamedTuple):
    name: str
    title: str
    arguments: list[str]  # for Python
    kept_seconds: int  # of the default time, which the earlier stages must leave to this one
    folder: Path = ROOT


class Outcome(NamedTuple):
    title: str
    verdict: str
    seconds: float
    output: str


def preflight(*modules: str) -> None:
    """Imports what the stages import, which also finds the libraries that those libraries need."""
    errors = []
    for module in modules:
        try:
            import_module(module)
        except Exception as error:  # a library of the wrong version can raise anything
            errors.append(f"Cannot import {module}: {type(error).__name__}: {error}")
    if errors:
        advice = f"Run scripts/setup dev, or bring what {sys.executable} lacks with scripts/gpu-wheels."
        sys.exit("\n".join([*errors, advice]))

    import torch

    from gspo_trainer.errors import UserError
    from gspo_trainer.runtime.gpus import usable_gpus

    try:
        count = usable_gpus() or sys.exit("There is no GPU. To rehearse: scripts/simulate-gpu scripts/gpu-check --tiny")
    except UserError as error:
        sys.exit(str(error))
    gpu = torch.cuda.get_device_properties(0)
    print(f"{count} x {gpu.name}, {gpu.total_memory / 2**30:.0f} GB, capability {gpu.major}.{gpu.minor}")
    print(f"torch's CUDA: {torch.version.cuda}")


def check_and_train(size_name: str) -> None:
    import workloads

    from gspo_trainer.cli.commands import check_command, train_command

    size = SIZES[size_name]
    workloads.write_random_model(Path("model"), size.model)
    workloads.write_random_prompts(Path("prompts.jsonl"), size.prompts + 2)
    settings = ["model.name=model", "data.path=prompts.jsonl", "data.holdout=2", f"steps={size.steps}"]
    settings += [f"rollout.prompts={size.prompts}", f"rollout.max_new_tokens={min(size.new_tokens, 128)}"]
    settings += [f"rewards={workloads.__file__}:crc_parity", "scoring.workers=0", "distributed.processes=1"]
    check_command(settings)
    train_command([*settings, "output_dir=run"])


def vowel_share(completion: str) -> float:
    """Any model can learn this, whatever its tokenizer and however little it knows."""
    return sum(letter in "aeiou" for letter in completion.lower()) / max(len(completion), 1)


def write_learner(folder: Path, layers: int, width: int) -> None:
    """With one token a character. A short run would see too few of the benchmark models' tokens to learn from."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2Tokenizer

    tokens = ["<|endoftext|>", "Ġ", *ascii_letters, *digits]  # the second is a space
    config = Qwen2Config(
        vocab_size=len(tokens),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    Qwen2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)


def learn(size_name: str, model: str = "") -> None:
    from gspo_trainer.cli.commands import train_command

    size = SIZES[size_name]
    if not model:
        write_learner(Path("learner"), *size.learner)
    rows = [{"prompt": f"On {first} and {second}"} for first, second in permutations(TOPICS, 2)]
    Path("topics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    settings = [f"model.name={model or 'learner'}", "data.path=topics.jsonl", f"rewards={SCRIPT}:vowel_share"]
    # A random model's greedy responses are much alike, so their standard error would mean little.
    settings += ["eval.samples=4", "distributed.processes=1", *size.learning]
    train_command([*settings, "output_dir=learning", "log.report=false"])
    require_rise(Path("learning/metrics.jsonl"))


def require_rise(metrics: Path) -> None:
    rows = [json.loads(line) for line in metrics.read_text(encoding="utf-8").splitlines()]
    for name in ("optim/lr", "update/kl"):
        print(f"{name}:", *(f"{row[name]:.2g}" for row in rows if row.get(name) is not None))
    evaluations = [row for row in rows if row.get("eval/reward/stderr") is not None]
    if len(evaluations) < 2:
        sys.exit("The run has no held-out reward from both before and after training.")
    before, after = evaluations[0], evaluations[-1]
    # As if the two were independent. They share their prompts and seeds, which tends to make the true error smaller.
    error = math.hypot(before["eval/reward/stderr"], after["eval/reward/stderr"])
    rise = after["eval/reward"] - before["eval/reward"]
    print(f"Held-out reward: {before['eval/reward']:.3f} to {after['eval/reward']:.3f}, {rise:+.3f} +- {error:.3f}")
    if not rise > STANDARD_ERRORS * error:
        sys.exit(f"It did not rise by more than {STANDARD_ERRORS} standard errors.")


def gpu_tests(size: Size) -> list[str]:
    """pytest's arguments. It imports each file that it is given, and those with no GPU test need more libraries."""
    if size is TINY:
        return ["-m", "gpu", "tests/gpu/test_kernels.py", "-k", "waits_for_the_host or uneven"]
    files = [
        str(file.relative_to(ROOT))
        for file in sorted(ROOT.glob("tests/**/test_*.py"))
        if file.name != "test_gpu_scripts.py"  # which runs this script
        and (file.parent.name == "gpu" or "mark.gpu" in file.read_text(encoding="utf-8"))
    ]
    workers = ["--numprocesses=auto", "--maxprocesses=8"] if find_spec("xdist") else []
    # Ranks that share the cores with eight test workers are slow to start.
    return ["-m", "gpu", *files, "-k", "not two_ranks", *workers]


def stages(size_name: str, only: list[str] | None, model: str, scratch: Path) -> list[Stage]:
    size, inside = SIZES[size_name], [str(SCRIPT), "--inside"]
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    pytest.append("--continue-on-collection-errors")
    benchmark = ["scripts/benchmark", "long", f"--model={size.model}", f"--precision={PRECISION}"]
    benchmark += [f"--steps={size.steps}", f"--prompts={size.prompts}", f"--new-tokens={size.new_tokens}", "--trl"]
    planned = [Stage("check", "Parity checks and a short run", [*inside, "check_and_train", size_name], 60, scratch)]
    if find_spec("trl"):
        planned.append(Stage("benchmark", "Benchmark, beside TRL", [*benchmark, str(size.trl_responses)], 120))
    else:
        planned.append(Stage("benchmark", "Benchmark", benchmark, 70))
    if find_spec("vllm") or "vllm" in (only or []):
        planned.append(Stage("vllm", "Benchmark with vLLM", [*benchmark, "--set", "rollout.engine=vllm"], 80))
    planned.append(Stage("tests", "Tests", [*pytest, *gpu_tests(size)], 110))
    planned.append(Stage("learning", "Learning", [*inside, "learn", size_name, model], 100, scratch))
    planned = [stage for stage in planned if not only or stage.name in only]
    own_modules = {"tests": TEST_MODULES, "vllm": ["vllm"] if only else []}
    modules = RUN_MODULES + [module for stage in planned for module in own_modules.get(stage.name, [])]
    return [Stage("preflight", "The libraries and the GPU", [*inside, "preflight", *modules], 30), *planned]


def run_stage(stage: Stage, seconds: float, scratch: Path) -> Outcome:
    folders = {"HF_DATASETS_CACHE": str(scratch / "cache"), "TMPDIR": str(scratch)}
    environment = os.environ | OFFLINE | QUIET | folders
    start, log = time.monotonic(), scratch / "output.txt"
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        command = [sys.executable, *stage.arguments]
        process = subprocess.Popen(command, cwd=stage.folder, env=environment, start_new_session=True, **streams)
    try:
        verdict = "FAILED" if process.wait(max(seconds - GRACE_SECONDS, seconds / 2)) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints its failures so far
        with suppress(subprocess.TimeoutExpired):
            process.wait(min(GRACE_SECONDS, seconds / 2))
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


def unpack_wheels(folder: Path, site: Path) -> list[str]:
    """Unpacks those that the environment lacks or has in an older version. Returns lines for the report."""
    wheels = list(folder.glob("*.whl"))
    if not wheels:
        return []
    from packaging.tags import sys_tags
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename
    from packaging.version import Version

    lines, supported = [], set(sys_tags())
    for wheel in sorted(wheels):
        try:
            name, offered, _, tags = parse_wheel_filename(wheel.name)
            if (present := installed(name)) and Version(present) >= offered:
                continue
            if supported.isdisjoint(tags):
                lines.append(f"- Left out, as it is for another Python or platform: {wheel.name}")
                continue
            with ZipFile(wheel) as archive:
                archive.extractall(site)
        except (InvalidWheelFilename, BadZipFile) as error:
            sys.exit(f"{wheel} is damaged: {error}. Run scripts/gpu-wheels again.")
        lines.append(f"- From a wheel: {name} {offered}")
    return lines


def machine() -> list[str]:
    lines = [f"- Python: {sys.version.split()[0]}"]
    lines += [f"- {package}: {installed(package) or 'not installed'}" for package in LISTED]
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


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--tiny", action="store_true", help="tiny models, a few tokens and a few tests")
    add("--only", nargs="+", choices=STAGE_NAMES, metavar="STAGE", help=f"one or more of: {', '.join(STAGE_NAMES)}")
    add("--model", default="", help="for the learning run: a model's folder, or a Hub id that is in the cache")
    add("--minutes", type=float, default=MINUTES, help=f"for all the stages together. Default: {MINUTES}")
    add("--wheels", type=Path, help="the folder that scripts/gpu-wheels filled. Default: .wheels in the checkout")
    add("--report", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    chosen = parser.parse_args()
    if not 0 < chosen.minutes < math.inf:
        parser.error("--minutes must be a positive number")
    if chosen.wheels and not any(chosen.wheels.glob("*.whl")):
        parser.error(f"{chosen.wheels} holds no wheels")
    if chosen.model and chosen.only and "learning" not in chosen.only:
        parser.error("--model is for the learning stage, which --only leaves out")
    if chosen.model:
        # Now, since the stage that needs it comes last.
        chosen.model = on_disk(chosen.model) or parser.error(f"{chosen.model} is not a model on this machine's disk")
    return chosen


def on_disk(model: str) -> str | None:
    if (Path(model) / "config.json").is_file():
        return str(Path(model).resolve())
    with suppress(ImportError, ValueError):  # a path is no valid id
        from huggingface_hub import try_to_load_from_cache

        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            return str(Path(config).parent)
    return None


def main() -> None:
    chosen, outcomes = options(), []
    deadline = time.monotonic() + 60 * chosen.minutes
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # or the stage would go on holding the GPU
    with tempfile.TemporaryDirectory() as folder:
        scratch, site = Path(folder), Path(folder, "site")
        wheels = unpack_wheels(chosen.wheels or ROOT / ".wheels", site)
        if site.exists():
            sys.path.insert(0, str(site))
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        about = machine() + wheels
        chosen.report.parent.mkdir(parents=True, exist_ok=True)
        chosen.report.write_text(report(about, outcomes), encoding="utf-8")
        planned = stages("tiny" if chosen.tiny else "full", chosen.only, chosen.model, scratch)
        for number, stage in enumerate(planned):
            kept = sum(later.kept_seconds for later in planned[number + 1 :]) * chosen.minutes / MINUTES
            print(f"{stage.title}: ", end="", flush=True)
            outcome = run_stage(stage, deadline - time.monotonic() - kept, scratch)
            outcomes.append(outcome)
            print(f"{outcome.verdict} in {outcome.seconds:.0f} s", flush=True)
            chosen.report.write_text(report(about, outcomes), encoding="utf-8")
            if outcome.verdict != "passed":
                print(*(f"    {line}" for line in outcome.output.splitlines()[-15:]), sep="\n", flush=True)
            if outcomes[0].verdict == "FAILED":
                break
    print(f"Report: {chosen.report}")
    sys.exit(any(each.verdict != "passed" for each in outcomes))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        {each.__name__: each for each in (preflight, check_and_train, learn)}[sys.argv[2]](*sys.argv[3:])
    else:
        main()
