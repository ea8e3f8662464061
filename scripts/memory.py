"""The memory that a rank needs.

python scripts/memory.py              the table for 0.5B, 7B and 30B models
python scripts/memory.py --measure    the formula beside real runs of the quickstart's model, on a Linux CPU
"""

import argparse
import ctypes
import importlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from typing import NamedTuple

import psutil

from gspo_trainer.cli.commands import train_command

GB = 2**30
HEAP_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
HEAD_CHUNKS = 3 * 4 * 2**24  # logits, probabilities and their gradient; a GPU takes chunks eight times as large


class Shape(NamedTuple):
    name: str
    layers: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # that one token passes through
    mlp_copies: int  # experts over experts a token
    embeddings: int  # weights, the head's included
    vocabulary: int

    @property
    def matrices(self) -> int:
        attention = 2 * self.width * (self.query_width + self.key_width)
        return self.layers * (attention + 3 * self.width * self.mlp_width * self.mlp_copies)


class Setting(NamedTuple):
    ranks: int = 1  # above 1 means FSDP: under DDP each rank needs what one does
    lora: bool = False
    compute_bytes: int = 2
    checkpointing: bool = True
    pass_tokens: int = 2048
    cache_tokens: int = 256 * 512
    on_cpu: bool = False


SMOL = Shape("SmolLM2-135M", 30, 576, 576, 192, 1536, 1, 49152 * 576, 49152)
SMALL = Shape("Qwen2.5-0.5B", 24, 896, 896, 128, 4864, 1, 151936 * 896, 151936)
MEDIUM = Shape("Qwen2.5-7B", 28, 3584, 3584, 512, 18944, 1, 2 * 152064 * 3584, 152064)
LARGE = Shape("Qwen3-30B-A3B", 48, 2048, 4096, 512, 8 * 768, 16, 2 * 151936 * 2048, 151936)


def needed(shape: Shape, setting: Setting) -> tuple[float, float]:
    """Bytes while sampling, and while updating. An adapter is counted as 1% of the matrices."""
    c, ranks, matrices, embeddings = setting.compute_bytes, setting.ranks, shape.matrices, shape.embeddings
    trained = matrices / 100 if setting.lora else matrices + embeddings
    snapshot = c * matrices + 4 * embeddings
    held = (12 * trained + (snapshot if setting.lora else 0)) / ranks
    copied = snapshot if ranks > 1 else 0 if setting.lora or c == 4 else c * matrices
    if setting.on_cpu:
        copied += snapshot  # repacked for oneDNN
    cache = setting.cache_tokens * 2 * c * shape.layers * shape.key_width
    a_layer = 16 * shape.width + c * (5 * shape.width + 5 * shape.query_width + 4 * shape.mlp_width)
    a_token = 4 * shape.width * shape.layers + a_layer if setting.checkpointing else a_layer * shape.layers
    gathered = (4 if setting.lora else 8) * (embeddings + 2 * matrices / shape.layers) if ranks > 1 else 0
    chunks = HEAD_CHUNKS * (1 if setting.on_cpu else 8)
    kept = 0 if setting.checkpointing else c * setting.pass_tokens * shape.vocabulary
    rounded = c * trained if c < 4 and ranks == 1 else 0
    updating = held + 4 * trained / ranks + rounded + gathered + setting.pass_tokens * a_token + chunks + kept
    return held + copied + cache, updating


def print_table() -> None:
    print("| Model | Trains | Ranks | Sampling, GB | Updating, GB |\n|---|---|---|---|---|")
    for shape, sharded in [(SMALL, []), (MEDIUM, [4, 8]), (LARGE, [16, 64])]:
        for setting in [*(Setting(ranks) for ranks in [1, *sharded]), Setting(lora=True)]:
            ranks = f"{setting.ranks}, FSDP" if setting.ranks > 1 else "1, or DDP"
            cells = " | ".join(f"{size / GB:.0f}" for size in needed(shape, setting))
            print(f"| {shape.name} | {'LoRA' if setting.lora else 'All weights'} | {ranks} | {cells} |")


class HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [(name, ctypes.c_size_t) for name in HEAP_FIELDS.split()]


def train_and_watch(arguments: list[str]) -> None:
    """As one rank. Prints the peak bytes in use, and the peak private memory, above those of the libraries."""
    importlib.import_module("gspo_trainer.jobs.training")
    heap, process, finished = ctypes.PyDLL(None).mallinfo2, psutil.Process(), threading.Event()
    heap.restype = HeapInfo
    readings = []

    def watch() -> None:
        while not readings or not finished.wait(0.02):
            info, memory = heap(), process.memory_info()
            readings.append((info.uordblks + info.hblkhd, memory.rss - memory.shared))

    threading.Thread(target=watch, daemon=True).start()
    train_command(arguments)
    finished.set()
    print("\npeaks", *(max(column) - column[0] for column in zip(*readings, strict=True)))


def measure() -> None:
    print("| Run | Formula, GB | In use, GB | Process, GB |\n|---|---|---|---|")
    # Few groups are flat under the `length` reward, so the passes are full.
    run = "quickstart steps=1 eval.max_prompts=0 rollout.prompts=4 gspo.minibatches=2 rollout.max_new_tokens=48"
    run += " optim.micro_batch_tokens=256 rewards={fn:length,args:{soft_limit:1}}"
    base = Setting(compute_bytes=4, checkpointing=False, pass_tokens=256, cache_tokens=4 * (40 + 8 * 48), on_cpu=True)
    for name, settings, setting in [
        ("All weights", "", base),
        ("All weights, checkpointing", "model.activation_checkpointing=true", base._replace(checkpointing=True)),
        ("LoRA", "lora.rank=4", base._replace(lora=True)),
        ("All weights, 2 ranks, FSDP", "distributed.strategy=fsdp", base._replace(ranks=2)),
    ]:
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={setting.ranks}", "--master-addr=127.0.0.1"]
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, *torchrun, __file__, *run.split(), *settings.split(), f"output_dir={scratch}"]
            printed = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, text=True)
        peaks = [max(map(int, column)) for column in zip(*re.findall(r"peaks (\d+) (\d+)", printed), strict=True)]
        print(f"| {name} |", *(f"{size / GB:.2f} |" for size in [max(needed(SMOL, setting)), *peaks]), flush=True)


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train_and_watch(sys.argv[1:])
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("--measure", action="store_true")
        measure() if parser.parse_args().measure else print_table()
