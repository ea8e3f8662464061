"""What a step costs rank 0 of a large FSDP job, counted on the simulated GPU and torch's fake process group.

    python scripts/cluster_costs.py traffic    the bytes that FSDP moves for a 7B model on 8 ranks
    python scripts/cluster_costs.py paper      the peak memory of the `paper` recipe on 64 ranks

Tensors have no values, and the other ranks do not exist. docs/performance.md has the results.
"""

import argparse
import gc
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import gpu_costs  # first, because it starts this script again on the simulated GPU
import simulated_gpu
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # which lets collectives take tensors of no values
from gpu_costs import GB, H100_BYTES, MODELS
from rank_balance import long_tailed_groups
from simulated_gpu import shapes_only
from torch.testing._internal.distributed.fake_pg import FakeStore

from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config
from gspo_trainer.config.schema import Config
from gspo_trainer.distributed import data_parallel, ranks
from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.engines.base import generate
from gspo_trainer.engines.native.engine import NativeEngine, PagedEngine
from gspo_trainer.engines.snapshot import LoadedModel
from gspo_trainer.jobs.build import build_learner, sizes_for
from gspo_trainer.learn.learner import Learner
from gspo_trainer.types import ModelInput, Request, SamplingParams

SEVEN_B = "qwen2", (152_064, 28, 3584, 18_944, 28, 4, 128), {}
PRECISION = "fp16"
FIXED_RATE = "optim.lr=1e-6"  # the search for a rate needs values, and adds passes to a run's first step only
PLAIN_PASS_TOKENS = 2139  # what fills a fifth of an H100 without checkpointing


@contextmanager
def first_rank_of(count: int) -> Iterator[None]:
    """Where ranks exchange Python objects, the others say what rank 0 does."""
    os.environ["WORLD_SIZE"] = str(count)
    dist.init_process_group("fake", FakeStore(), rank=0, world_size=count)
    with ExitStack() as patches:
        patches.enter_context(patch.object(ranks, "_join", lambda *_: 0))
        patches.enter_context(patch.object(Communicator, "all_gather", lambda group, value: [value] * group.count))
        patches.enter_context(patch.object(Communicator, "scatter_objects", lambda _, parts: max(parts, key=_size)))
        yield


def _size(part: Any) -> int:
    return len(pickle.dumps(part))


@contextmanager
def counting_traffic() -> Iterator[Counter[str]]:
    """The size of each collective's whole tensor, by its kind."""
    traffic: Counter[str] = Counter()
    run = shapes_only.run

    def counted(operation: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if operation.namespace == "c10d":
            tensors = [each for each in args[:2] if isinstance(each, torch.Tensor)] or args[0]
            traffic["gathered" if "gather" in operation.name() else "summed"] += max(each.nbytes for each in tensors)
        return run(operation, args, kwargs)

    with patch.object(shapes_only, "run", counted):
        yield traffic


def set_up(model: tuple, config: Config) -> tuple[NativeEngine, Learner]:
    memory = simulated_gpu.gpu.memory
    memory.total = sys.maxsize
    gc.collect()
    job = ranks.Ranks(config.distributed)
    policy, snapshot = gpu_costs.build(model, job, PRECISION, config.model.activation_checkpointing)
    policy.rounded.stop_holding()
    gc.collect()
    memory.total = H100_BYTES  # so that a step which does not fit fails
    engine = NativeEngine(snapshot, sizes_for(config, policy, job).budget, update_bytes=sys.maxsize)
    loaded = LoadedModel(policy, snapshot, PRECISION, plain_because=None)
    return engine, build_learner(config, loaded, job, engine, lambda *_: lambda _: None)


def update(learner: Learner, prompts: int, config: Config) -> int:
    """Returns the tokens that this rank trained on, prompts included."""
    groups, advantages = long_tailed_groups(prompts, config.rollout.max_new_tokens)
    learner.update(1, groups, advantages)
    passes = [batch for each in learner.passes.planned(groups, advantages) for batch in each.micro_batches]
    return sum(learner.passes.batcher.tokens_in(batch) for batch in passes if not batch.filler)


def peak_gb() -> str:
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / GB:.1f}"


def traffic() -> None:
    """An update on one minibatch of 1,536 responses of up to 512 tokens, with the passes that measure its KL."""
    print("| Set-up | Tokens per pass | Gradients summed | Gathered, MB | Summed, MB | Both, MB per token | Peak, GB |")
    print("|---|---|---|---|---|---|---|")
    plain = [f"optim.micro_batch_tokens={PLAIN_PASS_TOKENS}"]
    setups = {"Plain FSDP2 in fp32": plain, "Ours": [], "Ours, checkpointing": ["model.activation_checkpointing=true"]}
    with first_rank_of(8):
        for name, overrides in setups.items():
            common = ["distributed.strategy=fsdp", "optim.micro_batch_tokens=null", "gspo.minibatches=1"]
            (config,) = compose([find_config("gsm8k")], [*common, FIXED_RATE, *overrides], [])
            with ExitStack() as patches:
                if overrides is plain:
                    patches.enter_context(patch.object(data_parallel, "_send_rounded", lambda *_: None))
                learner = set_up(SEVEN_B, config)[1]
            if overrides is plain:
                learner.holds_whole_gradients = False
            peak_gb()
            with counting_traffic() as moved:
                tokens = update(learner, 192, config)
            per_token = [f"{size / tokens / 1e6:.1f}" for size in (moved["gathered"], moved["summed"], moved.total())]
            summed = "once" if learner.holds_whole_gradients else "in each pass"
            cells = [name, f"{learner.passes.batcher.micro_batch_tokens:,}", summed, *per_token, peak_gb()]
            print(f"| {' | '.join(cells)} |", flush=True)
            del learner


def paper(overrides: Sequence[str]) -> None:
    """The weights go to the sampler, it decodes a few tokens, its cache grows to the limit, and all updates run."""
    (config,) = compose([find_config("paper")], [FIXED_RATE, *overrides], [])
    count = 64
    with first_rank_of(count):
        engine, learner = set_up(MODELS["Qwen3-30B-A3B"], config)
        peak_gb()
        engine.load(0)
        prompts = config.rollout.prompts // count
        seeds = list(range(config.rollout.group_size))
        requests = [Request(ModelInput([number] * config.data.max_prompt_tokens), seeds) for number in range(prompts)]
        generate(engine, requests, SamplingParams(3, 1.0, frozenset()))
        blocks = PagedEngine(engine.decoder, engine.budget).scheduler.blocks
        blocks.highest = blocks.limit
        engine.decoder.make_room(blocks, None)
        generate(engine, requests, SamplingParams(3, 1.0, frozenset()))
        engine.unload()
        print(f"Sampling: a peak of {peak_gb()} GB, with a full cache of {engine.budget.cache_bytes / GB:.1f} GB")
        tokens = update(learner, config.rollout.prompts, config)
        print(f"Updating: a peak of {peak_gb()} GB, for {tokens:,} tokens on the rank that gets most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("traffic", "paper"))
    parser.add_argument("overrides", nargs="*", help="for the paper recipe, as in distributed.shard_size=32")
    options = parser.parse_args()
    simulated_gpu.gpu.has_values = False
    if options.what == "traffic":
        traffic()
    else:
        paper(options.overrides)


if __name__ == "__main__":
    main()
