"""Times gspo-train and TRL to a held-out score on the `quickstart` recipe, in turn and in separate processes.

python scripts/time_to_score.py
python scripts/time_to_score.py --target 0.4 --seeds 0 --rates 1e-5 2e-5 4e-5 --trl 8

gspo-train has its default settings. TRL has those of scripts/benchmark, its fastest size of pass and its best rate, and
neither search is counted. Both get the same prompts in the same order. Only the steps count: evaluation is left out,
and loading is shown apart.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "scripts" / "benchmark")]
SIZING_STEPS = 2  # only the last is compared, since the first is slow


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--target", type=float, default=0.5, help="the held-out score to reach")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--rates", type=float, nargs="+", default=[3e-6, 1e-5, 3e-5], help="learning rates to try TRL with")
    add("--steps", type=int, default=30, help="the most that a run may take")
    add("--every", type=int, default=1, help="steps between evaluations")
    add("--model", help="in place of the recipe's")
    add("--precision", default="auto", choices=("auto", "fp32", "bf16", "fp16"), help="auto is what gspo-train takes")
    add("--trl", type=int, nargs="+", default=[4, 8, 16], metavar="N", help="responses a pass to try TRL with")
    add("--as-installed", action="store_true", help="run TRL without our allocator setting")
    add("--output", type=Path, help="a JSONL file to add each run's evaluations to")
    chosen = parser.parse_args()
    if min(chosen.steps, chosen.every, *chosen.trl, *chosen.rates) <= 0:
        parser.error("--steps, --every, --trl and --rates must be above 0")
    return chosen


class Curve:
    """One run's held-out scores, against the time that its steps took."""

    def __init__(self, task: dict) -> None:
        self.task = task
        self.started = time.perf_counter()
        self.step_seconds: list[float] = []
        self.points: list[dict] = []

    def begin(self, evaluate: Callable[[int], float]) -> None:
        self.loading = time.perf_counter() - self.started
        self.evaluate = evaluate
        self._add_point()

    def add_step(self, seconds: float) -> None:
        self.step_seconds.append(seconds)
        step = len(self.step_seconds)
        if step % self.task["every"] == 0 or step == self.task["steps"]:
            self._add_point()

    def _add_point(self) -> None:
        if self.task["target"] is None:  # the run only times a size of pass
            return
        step, seconds = len(self.step_seconds), sum(self.step_seconds)
        self.points.append({"step": step, "seconds": seconds, "score": self.evaluate(step)})
        print(f"Step {step}: {self.points[-1]['score']:.3f} after {seconds:.1f} s", file=sys.stderr, flush=True)

    @property
    def reached(self) -> bool:
        return bool(self.points) and self.points[-1]["score"] >= self.task["target"]

    def result(self) -> dict:
        return {name: getattr(self, name) for name in ("reached", "points", "step_seconds", "loading")}


def our_side(task: dict) -> dict:
    """Also writes the prompts of every step and the held-out ones, for TRL."""
    import torch
    from workloads import GROUP_SIZE, MINIBATCHES

    from gspo_trainer.cli.compose import compose
    from gspo_trainer.cli.files import find_config
    from gspo_trainer.jobs import build
    from gspo_trainer.jobs.build import as_rank
    from gspo_trainer.rollout.schedule import Rollout
    from gspo_trainer.train import take_step

    model = {"precision": task["precision"]} | ({"name": task["model"]} if task["model"] else {})
    settings = {"seed": task["seed"], "steps": task["steps"], "model": model}
    (config,) = compose([find_config("quickstart"), settings], [], [])
    if (config.rollout.group_size, config.gspo.minibatches, config.rewards) != (GROUP_SIZE, MINIBATCHES, "last_number"):
        sys.exit("The recipe's group size, minibatches or reward are not those that scripts/benchmark gives TRL.")
    minibatch = config.rollout.prompts * GROUP_SIZE // MINIBATCHES
    if any(minibatch % size for size in task["trl"]):
        sys.exit(f"Each --trl must divide {minibatch}, or TRL's updates would be smaller than ours.")
    curve = Curve(task)
    with as_rank(config, stderr=True) as context:
        inputs = build.load_inputs(config, context)
        loaded = build.load_policy(config, inputs, context)
        stages = build.build_stages(config, inputs, loaded, context)
        evaluator = build.build_evaluator(config, inputs, stages.sampler, stages.scoring)

        def evaluate(step: int) -> float:
            score = evaluator.evaluate(step).metrics["eval/reward"]
            stages.sampler.unload()  # or the next step would find its weights loaded, for free
            return score

        curve.begin(evaluate)
        for number in range(1, config.steps + 1):
            if curve.reached:
                break
            curve.add_step(take_step(number, stages).metrics["time/step"])

        requests = [stages.schedule.next_request(number, Rollout()) for number in range(1, config.steps + SIZING_STEPS)]
        with open(task["data"], "w", encoding="utf-8") as file:
            for prompt in (group.read_prompt() for request in requests for group in request.groups):
                is_chat = prompt.text != prompt.content
                content = [{"role": "user", "content": prompt.content}] if is_chat else prompt.content
                print(json.dumps({"prompt": content, "answer": prompt.row["answer"]}), file=file)
        (prompts,) = inputs.held_out
        held_out = [(prompts[index].ids, prompts[index].row["answer"]) for index in range(len(prompts))]
        Path(task["held_out"]).write_text(json.dumps([held_out, sorted(inputs.tokens.stop_ids)]), encoding="utf-8")
    job = {
        "model": config.model.name,
        "prompts": config.rollout.prompts,
        "new_tokens": config.rollout.max_new_tokens,
        "precision": loaded.precision,
    }
    cpu = f"{torch.get_num_threads()} of {os.cpu_count()} CPU threads ({torch.backends.cpu.get_cpu_capability()})"
    return curve.result() | {"job": job, "device": torch.cuda.get_device_name() if torch.cuda.is_available() else cpu}


def trl_side(task: dict) -> dict:
    """The benchmark's own run of TRL, with another rate and seed, and with evaluations between its steps."""
    import torch
    import trl_side as benchmark
    from workloads import MINIBATCHES, Job

    from gspo_trainer.rewards.builtin.text import last_number

    sizes = {"steps": task["steps"], "micro_batch": task["micro_batch"]}
    job = Job(data=task["data"], reward="correct", keep_freed_memory=not task["as_installed"], **sizes, **task["job"])
    held_out, stop_ids = json.loads(Path(task["held_out"]).read_text(encoding="utf-8"))
    curve = Curve(task)

    def score(text: str, ids: list[int], answer: str) -> float:
        """The recipe's reward, which must know whether a response was cut off."""
        return last_number(text, answer, truncated=set(stop_ids).isdisjoint(ids))

    @torch.no_grad()
    def evaluate(model: Any, tokenizer: Any, step: int) -> float:
        batch = tokenizer.pad({"input_ids": [ids for ids, _ in held_out]}, padding_side="left", return_tensors="pt")
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "use_cache": True}
        ends = {"max_new_tokens": job.new_tokens, "eos_token_id": stop_ids, "pad_token_id": tokenizer.pad_token_id}
        was_training = model.training
        ids = model.eval().generate(**batch.to(model.device), **greedy, **ends)
        model.train(was_training)
        responses = ids[:, batch["input_ids"].shape[1] :].tolist()
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        return fmean(map(score, texts, responses, (answer for _, answer in held_out)))

    class Timer(benchmark.StepTimer):
        def batch_reward(self, _: Callable) -> Callable:
            return super().batch_reward(score)

        def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            curve.begin(partial(evaluate, given["model"], given["processing_class"]))
            super().on_train_begin()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            super().on_step_end(args, state, control)
            if state.global_step % MINIBATCHES == 0:
                curve.add_step(self.rows[-1]["time/step"])
                control.should_training_stop |= curve.reached
                super().on_train_begin()  # a new clock, which leaves the evaluation out

    seeded = partial(benchmark.GRPOConfig, seed=task["seed"])
    with patch.multiple(benchmark, LEARNING_RATE=task["rate"], GRPOConfig=seeded, StepTimer=Timer):
        benchmark.run(job)
    return curve.result()


def in_new_process(side: Callable[[dict], dict], task: dict) -> dict | None:
    """None if it fails, as TRL does when a pass is too large for the device or a rate makes it diverge."""
    result = Path(task["data"]).with_name("result.json")
    command = [sys.executable, __file__, "--side", side.__name__, json.dumps(task), result]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        return None
    return json.loads(result.read_text(encoding="utf-8"))


def fastest_size(task: dict, sizes: list[int]) -> int:
    if len(sizes) == 1:
        return sizes[0]
    seconds = {}
    for size in sizes:
        if result := in_new_process(trl_side, task | {"micro_batch": size, "steps": SIZING_STEPS, "target": None}):
            seconds[size] = result["step_seconds"][-1]
            print(f"A step of TRL at {size} a pass: {seconds[size]:.1f} s", file=sys.stderr)
    if not seconds:
        sys.exit("TRL failed at every size. Its error is above.")
    return min(seconds, key=seconds.__getitem__)


def median_seconds(runs: list[dict | None]) -> float:
    """A run that fails or stops short of the target takes for ever."""
    return median(run["points"][-1]["seconds"] if run and run["reached"] else math.inf for run in runs)


def report(name: str, seed: int, run: dict | None, output: Path | None) -> None:
    cells = ["Failed", *[""] * 5]
    if run:
        first, last = run["points"][0], run["points"][-1]
        scores = f"{first['score']:.3f}", f"{last['score']:.3f}", "Yes" if run["reached"] else "No"
        cells = [*scores, str(last["step"]), f"{last['seconds']:.1f}", f"{run['loading']:.1f}"]
    print(f"| {name} | {seed} | {' | '.join(cells)} |", flush=True)
    if output and run:
        with output.open("a", encoding="utf-8") as file:
            print(json.dumps({"trainer": name, "seed": seed, **run}), file=file)


def print_setting(ours: dict, target: float) -> None:
    print(f"quickstart to {target}: {ours['job']['model']} in {ours['job']['precision']}")
    print(f"{ours['device']}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers', 'trl'))}\n")
    print("| Trainer | Seed | First score | Last score | Reached | Steps | Steps, s | Loading, s |")
    print("|---" * 8 + "|")


def print_medians(ours: list[dict], theirs: dict[float, list[dict | None]], steps: int) -> None:
    def shown(seconds: float) -> str:
        return f"{seconds:.1f} s" if math.isfinite(seconds) else f"not reached in {steps} steps"

    rate = min(theirs, key=lambda rate: median_seconds(theirs[rate]))
    our_seconds, their_seconds = median_seconds(ours), median_seconds(theirs[rate])
    print(f"\nMedian over the seeds\ngspo-train: {shown(our_seconds)}")
    which = f"its best rate, {rate:g}" if math.isfinite(their_seconds) else "any rate"
    print(f"TRL at {which}: {shown(their_seconds)}")
    if math.isfinite(our_seconds + their_seconds):
        print(f"Ratio: {their_seconds / our_seconds:.2f}")
    if math.isfinite(their_seconds) and len(theirs) > 1 and rate in (min(theirs), max(theirs)):
        print("TRL's best rate is at an end of --rates, so one beyond it may be better.")


def main() -> None:
    chosen = options()
    if chosen.output:
        chosen.output.touch()  # so that a wrong path shows before the first run
    ours: list[dict] = []
    theirs: dict[float, list[dict | None]] = {rate: [] for rate in chosen.rates}
    shared = {name: value for name, value in vars(chosen).items() if name != "output"}
    with tempfile.TemporaryDirectory() as scratch:
        shared |= {"data": f"{scratch}/prompts.jsonl", "held_out": f"{scratch}/held_out.json"}
        for seed in chosen.seeds:
            run = in_new_process(our_side, shared | {"seed": seed})
            if not run:
                sys.exit("gspo-train failed. Its error is above.")
            if not run["step_seconds"]:
                sys.exit(f"The model starts at {run['points'][0]['score']:.3f}. Give a higher --target.")
            task = shared | {"seed": seed, "job": run["job"]}
            if not ours:
                size = fastest_size(task | {"rate": chosen.rates[0]}, chosen.trl)
                print_setting(run, chosen.target)
            ours.append(run)
            report("gspo-train", seed, run, chosen.output)
            for rate, runs in theirs.items():
                runs.append(in_new_process(trl_side, task | {"rate": rate, "micro_batch": size}))
                report(f"TRL, {size} a pass, rate {rate:g}", seed, runs[-1], chosen.output)
    if not any(run for runs in theirs.values() for run in runs):
        sys.exit("TRL failed in every run. Its error is above.")
    print_medians(ours, theirs, chosen.steps)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        side, task, result = sys.argv[2:]
        Path(result).write_text(json.dumps(globals()[side](json.loads(task))), encoding="utf-8")
    else:
        main()
