"""What a decode step and a training pass would cost an H100, counted on the simulated GPU with tensors of no values.

    python scripts/gpu_costs.py
    python scripts/gpu_costs.py Qwen3-8B --precision bf16 --new-tokens 4096 --kernels 10
    python scripts/gpu_costs.py Qwen3-8B --new-tokens 8192 --mean-length 2000

It runs the trainer's own code at full size on one rank, with all weights trained.
docs/performance.md explains the columns.
"""

import argparse
import gc
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

if not find_spec("simulated_gpu"):
    simulate = Path(__file__).with_name("simulate-gpu")
    os.execv(simulate, [simulate, sys.executable, *sys.argv])

import simulated_gpu
import torch
from simulated_gpu.work import Launch, Tally
from transformers import AutoConfig, AutoModelForCausalLM

from gspo_trainer.config.schema import Config, DistributedConfig, GspoConfig, OptimConfig, RolloutConfig
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.base import Budget, SequenceState, default_block_size, default_burst, default_cache_bytes
from gspo_trainer.engines.native.decoder import Burst, Decoder
from gspo_trainer.engines.native.engine import NativeEngine, PagedEngine, shape_for
from gspo_trainer.engines.native.scheduler import BlockManager, Decode, Scheduler
from gspo_trainer.engines.snapshot import LoadedModel, Snapshot
from gspo_trainer.jobs.build import build_learner
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.memory import default_micro_batch_tokens
from gspo_trainer.model.experts import fused_experts
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.loading import DTYPES, checkpoint_activations, place
from gspo_trainer.model.policy import FastPaths, Policy
from gspo_trainer.probes.kernels import kernels_to_try
from gspo_trainer.types import Episode, Group, ModelInput, Prompt, Response, SamplingParams

HALF_FLOP_PER_SECOND, FP32_FLOP_PER_SECOND, BYTES_PER_SECOND = 800e12, 60e12, 3e12
STOP = 0
GB, H100_BYTES, GROUP_SIZE = 2**30, 80 * 2**30, 8
SHAPE_KEYS = (
    "vocab_size num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Qwen2.5-0.5B": ("qwen2", (151_936, 24, 896, 4864, 14, 2, 64), {"tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (151_936, 36, 4096, 12_288, 32, 8, 128), {}),
    "Qwen3-30B-A3B": ("qwen3_moe", (151_936, 48, 2048, 6144, 32, 4, 128), EXPERTS),
}


class Cost(NamedTuple):
    work: str
    tally: Tally
    peak_bytes: int
    least_flop: float
    launches_per_layer: int | None = None


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(MODELS)}")
    add("--precision", default="fp16", choices=DTYPES)
    add("--prompt-tokens", type=int, default=128)
    add("--new-tokens", type=int, default=512, help="of every response; the decode step is the middle one")
    add("--mean-length", type=int, help="count only the rows decoded at once, with --new-tokens as the limit")
    add("--pass-tokens", type=int, help="default: what the trainer takes on an H100")
    add("--checkpointing", action="store_true", help="as model.activation_checkpointing")
    add("--kernels", type=int, default=0, metavar="N", help="also list the N operations that take longest")
    add("--no-triton", action="store_true", help="as where Triton is not installed")
    chosen = parser.parse_args()
    if unknown := set(chosen.models) - MODELS.keys():
        parser.error(f"the models are {', '.join(MODELS)}, not {', '.join(unknown)}")
    return chosen


def build(
    description: tuple, ranks: Ranks, precision: str, checkpointing: bool, triton: bool = True
) -> tuple[Policy, Snapshot]:
    """As `load_in` does, without the probes, which need values."""
    model_type, shape, others = description
    config = AutoConfig.for_model(model_type, **dict(zip(SHAPE_KEYS.split(), shape, strict=True)), **others)
    with ranks.device:
        policy = Policy(AutoModelForCausalLM.from_config(config), DTYPES[precision], ranks.device)
    snapshot = Snapshot(policy)
    place(policy, ranks.data_parallel)
    if checkpointing:
        checkpoint_activations(policy)
    experts = bool(fused_experts(policy))
    snapshot.use(FastPaths(True, True, True, experts, fused_layers=True, joined_projections=True))
    policy.kernels.enabled = set(kernels_to_try(policy))
    if not triton:
        policy.kernels.enabled -= {kernel for kernel in Kernel if kernel.name.startswith("TRITON")}
    policy.kernels.on_failure = sys.exit
    return policy, snapshot


def counted(work: Callable[[], Any]) -> tuple[Tally, int]:
    """Of a second run, in which gradients add up as they do in most passes."""
    work()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with simulated_gpu.gpu.counting() as tally:
        work()
    return tally, torch.cuda.max_memory_allocated()


def forward_flop(policy: Policy, tokens: int, predictions: int, keys_seen: float) -> float:
    """The least: each token meets its own experts only, and each key that it may see. `keys_seen` is their total."""
    config = policy.model.config
    experts = sum(weight.numel() for module in fused_experts(policy) for weight in module.parameters())
    unused = experts * (1 - config.num_experts_per_tok / config.num_experts) if experts else 0
    layers = sum(weight.numel() for weight in policy.compute_weights()) - unused
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    return 2 * (layers * tokens + policy.head.weight.numel() * predictions + attention * keys_seen)


def scheduled(scheduler: Scheduler, prompt_tokens: int, limit: int, lengths: Sequence[int]) -> Iterator[Decode]:
    """The bursts of a rollout whose responses have these lengths, from the real scheduler and with no model."""
    sampling = SamplingParams(limit, 1.0, frozenset({STOP}))
    for first in range(0, len(lengths), GROUP_SIZE):
        prompt = ModelInput([first] * prompt_tokens)
        scheduler.enqueue([SequenceState(number, prompt, 0, sampling) for number in range(first, first + GROUP_SIZE)])
    while work := scheduler.next_work():
        if isinstance(work, Decode):
            yield work
        rows, steps = work if isinstance(work, Decode) else (list(chain(*work.cohorts)), 1)
        for seq in (row.seq for row in rows):
            tokens = [STOP + 1] * min(steps, lengths[seq.number] - len(seq.ids) - 1) + [STOP]
            seq.accept(tokens[:steps], [0.0] * len(tokens[:steps]))
        scheduler.settle()
        for row in rows:
            if row.seq.turn_over:
                scheduler.withdraw(row.seq)


def decode_cost(trained: Policy, snapshot: Snapshot, chosen: argparse.Namespace, budget: Budget) -> Cost:
    offset = chosen.new_tokens // 2
    with snapshot.taken() as policy:
        snapshot.freeze()
        decoder = Decoder(policy, budget.block_size)
        scheduler = PagedEngine(decoder, budget).scheduler
        bursts = scheduled(scheduler, chosen.prompt_tokens, chosen.new_tokens, [chosen.new_tokens] * budget.rows)
        rows = next(burst.rows for burst in bursts if len(burst.rows[0].seq.ids) >= offset)
        decoder.make_room(scheduler.blocks, scheduler.slots)
        burst = Burst(shape_for(rows, budget), policy.device)
        tally, peak = counted(lambda: decoder.step(burst))
        per_layer = launches_in(policy.layers[1], lambda: decoder.step(burst))
    least = forward_flop(trained, len(rows), len(rows), len(rows) * (chosen.prompt_tokens + offset))
    return Cost(f"Decode step, {len(rows)} rows", tally, peak, least, per_layer)


def launches_in(layer: torch.nn.Module, work: Callable[[], Any]) -> int:
    marks = []
    with (
        simulated_gpu.gpu.counting() as tally,
        layer.register_forward_pre_hook(lambda *_: marks.append(len(tally.launches))),
        layer.register_forward_hook(lambda *_: marks.append(len(tally.launches))),
    ):
        work()
    return marks[1] - marks[0]


def rows_at_once(snapshot: Snapshot, chosen: argparse.Namespace, budget: Budget) -> str:
    """For 1,024 responses with log-normal lengths, against a cache that reserves the limit for each row."""
    with snapshot.taken() as policy:
        blocks: BlockManager = PagedEngine(Decoder(policy, budget.block_size), budget).scheduler.blocks
    spread = 0.8
    draw = random.Random(0).lognormvariate
    lengths = [math.ceil(draw(math.log(chosen.mean_length) - spread**2 / 2, spread)) for _ in range(1024)]
    lengths = [min(length, chosen.new_tokens) for length in lengths]
    bursts = scheduled(Scheduler(blocks, budget), chosen.prompt_tokens, chosen.new_tokens, lengths)
    steps = sum(burst.steps for burst in bursts)
    reserved = blocks.limit * blocks.size // (chosen.new_tokens + chosen.prompt_tokens // GROUP_SIZE)
    return (
        f"responses of {sum(lengths) / len(lengths):,.0f} tokens on average take {steps:,} decode steps, so "
        f"{sum(lengths) / steps:.0f} rows advance per step. With the limit reserved for each row, {reserved} would fit."
    )


def pass_cost(learner: Learner, chosen: argparse.Namespace) -> Cost:
    prompt, length = chosen.prompt_tokens, chosen.new_tokens
    groups = []
    for number in range(64):  # prompts and responses that differ, or a pass would compute their openings once
        own = ModelInput([number] * prompt)
        responses = [Response.all_sampled([sample] * length, [0.0] * length) for sample in range(GROUP_SIZE)]
        groups.append(Group(Prompt(own, "", "", None, {}), [Episode.of_one_turn(own, each) for each in responses]))
    (minibatch,) = learner.passes.planned(groups, [[1.0] * GROUP_SIZE] * len(groups))
    batch = minibatch.micro_batches[0]
    with learner.policy.rounded.unchanged():  # as in every pass of a minibatch but its first
        tally, peak = counted(lambda: learner.train_on(batch, 1.0))
    prompts, count = len(batch.subgroups), len(batch.responses)
    tokens = prompts * prompt + count * (length - 1)
    keys_seen = prompts * prompt**2 / 2 + count * length * (prompt + length / 2)
    least = 3 * forward_flop(learner.policy, tokens, count * length, keys_seen)
    return Cost(f"Pass, {tokens:,} tokens", tally, peak, least)


def costs(name: str, chosen: argparse.Namespace) -> list[Cost]:
    memory, ranks = simulated_gpu.gpu.memory, Ranks(DistributedConfig())
    memory.total = sys.maxsize
    policy, snapshot = build(MODELS[name], ranks, chosen.precision, chosen.checkpointing, not chosen.no_triton)
    memory.total = H100_BYTES  # for the defaults alone: a model that does not fit is counted all the same
    pass_tokens = chosen.pass_tokens or default_micro_batch_tokens(policy)
    device = ranks.device
    budget = Budget(
        RolloutConfig.max_rows,
        default_cache_bytes(device),
        pass_tokens,
        default_burst(device),
        default_block_size(device),
    )
    memory.total = sys.maxsize
    if chosen.mean_length:
        print(f"{name}: {rows_at_once(snapshot, chosen, budget)}")
        return []
    config = Config(gspo=GspoConfig(minibatches=1), optim=OptimConfig(micro_batch_tokens=pass_tokens))
    loaded = LoadedModel(policy, snapshot, chosen.precision, plain_because=None)
    learner = build_learner(config, loaded, ranks, NativeEngine(snapshot, budget), lambda *_: lambda _: None)
    return [decode_cost(policy, snapshot, chosen, budget), pass_cost(learner, chosen)]


def matrix_seconds(launch: Launch) -> float:
    return launch.flop / (FP32_FLOP_PER_SECOND if launch.dtype == torch.float32 else HALF_FLOP_PER_SECOND)


def seconds(launch: Launch) -> float:
    return max(matrix_seconds(launch), (launch.read + launch.written) / BYTES_PER_SECOND)


def row(name: str, cost: Cost) -> str:
    launches, by_type = cost.tally.launches, cost.tally.flop_by_type()
    total, fp32 = by_type.total(), by_type[torch.float32]
    time = sum(map(seconds, launches))
    cells = [
        name,
        cost.work,
        f"{len(launches):,}",
        f"{cost.launches_per_layer or ''}",
        f"{len(cost.tally.syncs)}",
        f"{(total - fp32) / 1e9:,.0f}",
        f"{fp32 / 1e9:,.3f}",
        f"{total / cost.least_flop:.2f}",
        f"{sum(launch.read for launch in launches) / GB:,.1f}",
        f"{sum(launch.written for launch in launches) / GB:,.1f}",
        f"{cost.peak_bytes / GB:,.1f}",
        f"{1000 * time:,.1f}",
        f"{sum(map(matrix_seconds, launches)) / time:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def longest_kernels(name: str, cost: Cost, count: int) -> str:
    calls, times = Counter(), Counter()
    for launch in cost.tally.launches:
        calls[launch.name] += 1
        times[launch.name] += seconds(launch)
    lines = [f"{1000 * time:10.2f} ms {calls[kernel]:6} x {kernel}" for kernel, time in times.most_common(count)]
    return "\n".join([f"\n{name}: {cost.work}", *lines])


def main() -> None:
    chosen = options()
    if not simulated_gpu.gpu:
        sys.exit("The simulated GPU is hidden. Unset CUDA_VISIBLE_DEVICES.")
    simulated_gpu.gpu.has_values = False
    print(f"In {chosen.precision}. Everything is counted on the simulated GPU, and nothing is measured.")
    print(
        "The time is an estimate: each kernel's matrix work at 800 TFLOP/s (60 in fp32) or its bytes at 3 TB/s, "
        "whichever takes longer, and nothing for launching it.\n"
    )
    columns = ["Model", "Work", "Launches", "Per layer", "Syncs", "Half GFLOP", "fp32 GFLOP", "Matrix work / minimum"]
    columns += ["Read, GB", "Written, GB", "Peak, GB", "Estimated H100 ms", "Matrix share"]
    if not chosen.mean_length:
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    details = []
    for name in chosen.models or MODELS:
        for cost in costs(name, chosen):
            print(row(name, cost), flush=True)
            details.append(longest_kernels(name, cost, chosen.kernels))
    if chosen.kernels:
        print(*details, sep="\n")


if __name__ == "__main__":
    main()
