"""Generates a large data file, and measures the first, uncached load of its prompts in a fresh process."""

import argparse
import csv
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

GOODS = ("apples", "notebooks", "train tickets", "candles", "bricks", "stamps", "loaves of bread", "tennis balls")
LAYOUTS = {"jsonl": "data.jsonl", "csv": "data.csv", "parquet": "data.parquet", "verl": "verl.parquet"}


def word_problems(count: int) -> Iterator[dict[str, Any]]:
    """Yield prompts of about 240 characters, as in GSM8K."""
    chance = random.Random(0)
    for _ in range(count):
        stock, morning, afternoon = chance.randrange(2000, 9000), chance.randrange(1000), chance.randrange(1000)
        goods = chance.choice(GOODS)
        prompt = (
            f"A shop starts the day with {stock} {goods}. It sells {morning} of them in the morning, and after a "
            f"quiet hour at noon it sells another {afternoon} in the afternoon. Nothing is delivered during the day. "
            f"How many {goods} are left when it closes?"
        )
        yield {"prompt": prompt, "answer": str(stock - morning - afternoon)}


def in_verl_layout(row: dict[str, Any]) -> dict[str, Any]:
    """Nest a row as verl's datasets do."""
    return {
        "data_source": "shop",
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"split": "train"},
    }


def write(path: Path, layout: str, count: int) -> None:
    """Write a file of `count` word problems in one of the layouts."""
    rows = map(in_verl_layout, word_problems(count)) if layout == "verl" else word_problems(count)
    if path.suffix == ".parquet":
        batches = iter(lambda: list(islice(rows, 10_000)), [])
        pyarrow.parquet.write_table(pyarrow.concat_tables(map(pyarrow.Table.from_pylist, batches)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if layout == "jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)


def peak_megabytes() -> float:
    """Give the most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(path: Path, tokenizer_name: str, token_limit: int) -> str:
    """Load a file's prompts with an empty cache, and describe the time and memory that took."""
    os.environ["HF_DATASETS_CACHE"] = str(path.parent / "cache")  # before `datasets` is imported
    import datasets
    from transformers import AutoTokenizer

    from gspo_trainer.config.rewards import RewardEntry
    from gspo_trainer.config.schema import DataConfig, ScoringConfig
    from gspo_trainer.data.prompts import load_prompts
    from gspo_trainer.data.rows import RowReader
    from gspo_trainer.rewards.scorer import Scorer

    datasets.disable_progress_bars()
    reader = RowReader(DataConfig(path=str(path)), AutoTokenizer.from_pretrained(tokenizer_name))
    scorer = Scorer([RewardEntry("exact_match", "exact_match")], ScoringConfig())
    memory, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    train, _ = load_prompts(reader, token_limit, scorer.check_scorable, print, reward_columns=scorer.columns())
    train[train.drawn_at(seed=0, stream=0, position=0)]
    return (
        f"{len(train):,} prompts ready in {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of "
        f"CPU); peak memory {peak_megabytes():,.0f} MB, {memory:,.0f} MB of it before the load"
    )


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    """Call a function in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    """Print one line of measurements per layout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--token-limit", type=int, default=512, help="as data.max_prompt_tokens (%(default)s)")
    options = parser.parse_args()
    for layout in options.layouts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, LAYOUTS[layout])
            in_fresh_process(write, path, layout, options.rows)
            result = in_fresh_process(measure, path, options.tokenizer, options.token_limit)
            print(f"{layout} ({path.stat().st_size / 1e6:,.0f} MB): {result}", flush=True)


if __name__ == "__main__":
    main()
