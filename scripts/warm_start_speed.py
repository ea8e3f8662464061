"""Times supervised steps on Banking77's prompts, for gspo-train's warm start and for TRL's SFTTrainer.

python scripts/warm_start_speed.py train.csv
"""

import argparse
import csv
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import yaml

import gspo_trainer

RECIPE = Path(__file__).parents[1] / "configs" / "banking77.yaml"
BATCH, LEARNING_RATE = 16, 1e-5


def ours(model: str, data: Path) -> list[float]:
    settings = {"model.name": model, "model.precision": "fp32", "steps": 0, "output_dir": data.with_name("run")}
    warm_start = {"path": data, "batch_size": BATCH, "lr": LEARNING_RATE}
    return [row["time/warm_start"] for row in gspo_trainer.run(settings, {"warm_start": warm_start}).metrics]


def trls(model: str, data: Path, per_pass: int) -> list[float]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    marks = []
    clock = TrainerCallback()
    clock.on_train_begin = clock.on_step_end = lambda *_, **__: marks.append(time.perf_counter())
    settings = SFTConfig(
        output_dir=str(data.with_name("trl")),
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=BATCH // per_pass,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32, "use_kernels": False},
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = Dataset.from_json(str(data), cache_dir=str(data.parent))
    SFTTrainer(model, settings, train_dataset=rows, callbacks=[clock]).train()
    return [end - start for start, end in pairwise(marks)]


def write_rows(target: Path, banking77: Path, count: int) -> None:
    template = yaml.safe_load(RECIPE.read_text(encoding="utf-8"))["data"]["prompt_template"]
    with banking77.open(newline="", encoding="utf-8") as file, target.open("w", encoding="utf-8") as lines:
        for row in random.Random(0).sample(list(csv.DictReader(file)), count):
            prompt = [{"role": "user", "content": template.format(**row)}]
            completion = [{"role": "assistant", "content": row["category"]}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("banking77", type=Path, help="Banking77's train.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="the results are their medians")
    parser.add_argument("--trl", type=int, nargs="+", default=[2, 4], help="rows a pass to try TRL with")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.jsonl")
        write_rows(data, options.banking77, BATCH * options.steps)
        sides = {"gspo-train": (ours,), **{f"TRL, {size} a pass": (trls, size) for size in options.trl}}
        seconds = {}
        for name, (side, *more) in sides.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[name] = median(process.submit(side, options.model, data, *more).result())
    for name, value in seconds.items():
        print(f"{name}: {value:.1f} s per step of {BATCH} rows, a ratio of {value / seconds['gspo-train']:.1f}")


if __name__ == "__main__":
    main()
