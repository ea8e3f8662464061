"""Times whole steps of gspo-train and of TRL, in turn and in separate processes, on whichever device is there.

python scripts/benchmark short --gsm8k train.jsonl --ablate
python scripts/benchmark labels --banking77 train.csv --model ibm-granite/granite-4.0-350m
python scripts/benchmark long --model random-0.5b --precision bf16 --steps 10 --set model.compile=true

docs/performance.md explains the workloads and the results.
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import tables
import torch
import workloads
from ablations import SAVINGS
from workloads import GROUP_SIZE, MINIBATCHES, RANDOM_MODELS, WORKLOADS, Job

CHECKOUT = Path(__file__).resolve().parents[2]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workload", choices=WORKLOADS)
    add("--gsm8k", type=Path, help="GSM8K's training set as JSONL; a random model needs none")
    add("--banking77", type=Path, help="Banking77's train.csv, for the labels workload")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"also: {', '.join(RANDOM_MODELS)}")
    add("--precision", default="fp32", choices=("fp32", "bf16", "fp16"))
    add("--prompts", type=int, help="a step, in place of the workload's")
    add("--new-tokens", type=int, help="in place of the workload's")
    add("--steps", type=int, default=3, help="the results are their medians")
    add("--against", metavar="COMMIT", help="also time gspo-train as it was at this commit")
    add("--trl", type=int, nargs="*", metavar="N", help="responses a pass to try TRL with; none leaves TRL out")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for gspo-train")
    add("--as-installed", action="store_true", help="leave out TRL's run with our allocator setting")
    savings = [*(saving.name for saving in SAVINGS), "allocator"]
    add("--ablate", nargs="*", choices=savings, metavar="SAVING", help=f"undo all, or some of: {', '.join(savings)}")
    chosen = parser.parse_args()
    chosen.ablate = savings if chosen.ablate == [] else chosen.ablate or []
    if chosen.workload == "labels":
        if not (chosen.banking77 and chosen.banking77.is_file()):
            parser.error("the labels workload needs --banking77, the path of Banking77's train.csv")
    elif chosen.workload == "images":
        chosen.model = workloads.SEEING_MODEL
    elif chosen.workload == "documents" and chosen.model not in RANDOM_MODELS:
        parser.error("the documents workload needs a random model, such as --model random-hybrid")
    elif chosen.model not in RANDOM_MODELS and not (chosen.gsm8k and chosen.gsm8k.is_file()):
        parser.error("a real model needs --gsm8k, the path of GSM8K's train.jsonl")
    if chosen.workload in ("tools", "labels") and chosen.model in RANDOM_MODELS:
        parser.error(f"the {chosen.workload} workload needs a model with a real tokenizer")
    chosen.prompts = chosen.prompts or WORKLOADS[chosen.workload][0]
    minibatch = chosen.prompts * GROUP_SIZE // MINIBATCHES
    if chosen.trl is None:
        chosen.trl = [minibatch // 4, minibatch // 2, minibatch]
    if chosen.prompts % MINIBATCHES or any(size < 1 or minibatch % size for size in chosen.trl):
        parser.error(f"--prompts must be a multiple of {MINIBATCHES}, and each --trl must divide {minibatch}")
    return chosen


def prepare(chosen: argparse.Namespace, scratch: Path) -> Job:
    _, new_tokens, reward = WORKLOADS[chosen.workload]
    model, data = chosen.model, scratch / "prompts.jsonl"
    if model in RANDOM_MODELS:
        model = str(scratch / "model")
        workloads.write_random_model(Path(model), chosen.model)
        tokens = workloads.DOCUMENT_TOKENS if chosen.workload == "documents" else workloads.RANDOM_PROMPT_TOKENS
        workloads.write_random_prompts(data, chosen.prompts, tokens)
    elif chosen.workload == "images":
        model = str(scratch / "model")
        workloads.write_seeing_model(Path(model))
        workloads.write_image_prompts(data, chosen.prompts * chosen.steps)
    elif chosen.workload == "labels":
        workloads.write_banking77_prompts(data, chosen.banking77, chosen.prompts)
    else:
        workloads.write_gsm8k_prompts(data, chosen.gsm8k, chosen.prompts, chosen.workload == "fewshot")
    with_tool = chosen.workload == "tools"
    if with_tool:
        import tool_workload  # it needs TRL, for a chat template that both trainers know

        tool_workload.write_calling_model(scratch / "caller", like=model)
        model = str(scratch / "caller")
    sizes = chosen.prompts, chosen.new_tokens or new_tokens
    rate_size = 256 if chosen.model == "random-tiny" else 0
    job = Job(model, str(data), reward, *sizes, chosen.precision, chosen.steps, rate_size, with_tool)
    from_this_commit = [f"rewards={Path(__file__).with_name('by_turns.py')}:by_turns"] if reward == "by_turns" else []
    return replace(job, overrides=(*from_this_commit, *chosen.set))


def in_new_process(side: str, job: Job, checkout: Path = CHECKOUT) -> dict | None:
    """None if it fails, as TRL does when a pass is too large for the device."""
    result = Path(job.data).with_name("result.json")
    # An older benchmark may not know the newer fields.
    changed = {name: value for name, value in asdict(job).items() if value != getattr(Job, name, None)}
    command = [sys.executable, checkout / "scripts/benchmark/__main__.py", "--side", side, json.dumps(changed), result]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    if subprocess.run(command, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": path}).returncode:
        return None
    return json.loads(result.read_text(encoding="utf-8"))


def earlier_run(commit: str | None, job: Job, scratch: Path) -> Iterator[tuple[str, dict]]:
    """That commit's trainer, through its own benchmark."""
    if not commit:
        return
    archive = scratch / "earlier.zip"
    subprocess.run(["git", "-C", CHECKOUT, "archive", "--output", archive, commit], check=True)
    shutil.unpack_archive(archive, scratch / "earlier")
    result = in_new_process("our_side", replace(job, rate_size=0), scratch / "earlier")
    if not result:
        sys.exit(f"The benchmark of {commit} failed. Its error is above.")
    yield f"gspo-train at {commit}", result


def trl_runs(job: Job, sizes: list[int], with_allocator: bool) -> Iterator[tuple[str, dict]]:
    """As installed at each size, and then at the fastest with our allocator setting."""
    seconds = {}
    for size in sizes:
        if result := in_new_process("trl_side", replace(job, micro_batch=size, keep_freed_memory=False)):
            seconds[size] = tables.timed(result)["time/step"]
            yield f"TRL, {size} a pass", result
    if seconds and with_allocator:
        best = min(seconds, key=seconds.__getitem__)
        if result := in_new_process("trl_side", replace(job, micro_batch=best)):
            yield f"TRL, {best} a pass, our allocator setting", result


def main() -> None:
    chosen, on_cpu = options(), not torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        job = prepare(chosen, Path(scratch))
        rates, ours = in_new_process("floor", job), in_new_process("our_side", replace(job, ablate=chosen.ablate))
        if not (rates and ours):
            sys.exit(1)
        tables.print_setting(chosen.workload, chosen.model, job, rates)
        if job.with_tool:
            tables.print_turns(ours)
        else:
            tables.print_floor(ours, rates)
        trl = trl_runs(job, chosen.trl, on_cpu and not chosen.as_installed)
        runs = tables.print_runs(ours, chain(earlier_run(chosen.against, job, Path(scratch)), trl))
        if chosen.ablate:
            wanted = on_cpu and "allocator" in chosen.ablate
            stock = in_new_process("our_side", replace(job, keep_freed_memory=False)) if wanted else None
            tables.print_ablations(ours, stock)
        if chosen.trl and not any(name.startswith("TRL") for name in runs):
            sys.exit("TRL failed at every size. Its error is above.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        side, job, result = sys.argv[2:]
        Path(result).write_text(json.dumps(importlib.import_module(side).run(Job(**json.loads(job)))), encoding="utf-8")
    else:
        main()
