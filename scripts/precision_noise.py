"""Measures how far half-precision rounding moves log s, against the change that one real update makes.

    python scripts/precision_noise.py GSM8K_TRAIN.jsonl --tokens 64

It samples responses, takes one AdamW step of 1e-6 in fp32 on another prompt's, as an earlier minibatch would, and
computes log s across that step in each precision. The noise is the difference from fp32's log s.
"""

import argparse
import copy
import json
import time
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from gspo_trainer.config.schema import (
    Config,
    DataConfig,
    DistributedConfig,
    GspoConfig,
    LoraConfig,
    ModelConfig,
    OptimConfig,
)
from gspo_trainer.data.rows import RowReader
from gspo_trainer.distributed.ranks import Ranks
from gspo_trainer.engines.base import Budget, default_block_size, generate
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.snapshot import LoadedModel
from gspo_trainer.gspo import Clip, clipped_surrogate
from gspo_trainer.jobs.build import build_learner, quiet_libraries
from gspo_trainer.jobs.loading import load_in
from gspo_trainer.model.linear import head_product
from gspo_trainer.model.loading import DTYPES
from gspo_trainer.model.policy import Policy
from gspo_trainer.model.rounding import dithered
from gspo_trainer.model.source import ModelSource
from gspo_trainer.runtime.cpu import keep_freed_memory
from gspo_trainer.types import Episode, Group, Request, SamplingParams, Subgroup

Variant = tuple[str, str, str, str]  # the type of the products, the residual stream, the head's factors and the logits
CLIP = Clip(*GspoConfig().clip_range())


def sample(loaded: LoadedModel, source: ModelSource, data: str, rows: range, sampling: SamplingParams) -> list[Group]:
    reader = RowReader(DataConfig(prompt_column="question"), source.tokenizer)
    with open(data, encoding="utf-8") as file:
        prompts = [reader.prompt(json.loads(line)) for line in islice(file, rows.start, rows.stop)]
    requests = [Request(each.input, list(range(8 * row, 8 * row + 8))) for row, each in zip(rows, prompts, strict=True)]
    engine = NativeEngine(
        loaded.snapshot, Budget(256, 4 << 30, 2048, block_size=default_block_size(loaded.policy.device))
    )
    engine.load(0)
    sampled = generate(engine, requests, sampling)
    engine.unload()
    engine.release_kept_memory()
    return [
        Group(prompt, [Episode.of_one_turn(prompt.input, response) for response in responses])
        for prompt, responses in zip(prompts, sampled, strict=True)
    ]


def update(loaded: LoadedModel, groups: list[Group], ranks: Ranks) -> None:
    config = Config(steps=1, gspo=GspoConfig(minibatches=1), optim=OptimConfig(lr=1e-6, micro_batch_tokens=2048))
    engine = NativeEngine(loaded.snapshot, Budget(1, 0, 0))
    learner = build_learner(config, loaded, ranks, engine, lambda name, total: lambda count: None)
    learner.update(1, groups, [[1.0, -1.0] * 4])


@torch.no_grad()
def move_off_grid(policy: Policy) -> None:
    """Spread the matrices' weights between bf16's values, as long training does."""
    torch.manual_seed(0)
    for weight in policy.parameters():
        if weight.ndim > 1:
            weight *= 1 + torch.empty_like(weight).uniform_(-(2**-8), 2**-8)


@torch.no_grad()
def mean_logprobs(exact: Policy, groups: list[Group]) -> Iterator[tuple[Variant, Tensor, float]]:
    """For each variant, every response's mean log-prob and the seconds taken. Heads share a pass through the layers."""
    for products, stream in [("fp32", "fp32"), *((half, each) for half in ("bf16", "fp16") for each in (half, "fp32"))]:
        policy = copy.deepcopy(exact)
        policy.compute_dtype = DTYPES[products]
        for weight in policy.parameters():
            weight.data = dithered(weight, DTYPES[stream])
        start = time.perf_counter()
        layouts = [policy.layout([Subgroup(group.prompt.input, group.responses)]) for group in groups]
        hidden = torch.cat([policy.hidden_states(**layout.inputs)[layout.predictors] for layout in layouts]).float()
        hidden.sum().item()  # waits for a GPU
        body_seconds = time.perf_counter() - start
        responses = [response for group in groups for response in group.responses]
        for factors, logits in dict.fromkeys([(products, products), (products, "fp32"), ("fp32", "fp32")]):
            start = time.perf_counter()
            to_logits, means = head_product(dithered(exact.head.weight, DTYPES[factors]).T, exact.kernels), []
            for rows, response in zip(hidden.split([len(each.ids) for each in responses]), responses, strict=True):
                rounded = to_logits(rows.to(DTYPES[factors])).to(DTYPES[logits]).float()
                means.append(exact.transform.apply_(rounded).log_softmax(-1)[range(len(rows)), response.ids].mean())
            seconds = body_seconds + time.perf_counter() - start
            yield (products, stream, factors, logits), torch.stack(means).cpu(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="JSONL with a 'question' column")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=4, help="each gets 8 responses")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--never-stop", action="store_true", help="make every response --tokens long")
    parser.add_argument("--off-grid", action="store_true", help="start as late in a run, not on bf16's values")
    options = parser.parse_args()
    ranks, settings = Ranks(DistributedConfig()), ModelConfig(name=options.model)
    keep_freed_memory(ranks.device)
    source = ModelSource(settings)
    loaded = load_in(source, settings, LoraConfig(), 0, ranks.trainers, "fp32")
    if options.off_grid:
        move_off_grid(loaded.policy)
    sampling = SamplingParams(options.tokens, 1.0, frozenset() if options.never_stop else source.stop_ids)
    groups = sample(loaded, source, options.data, range(options.prompts), sampling)
    other_row = range(options.prompts, options.prompts + 1)
    earlier = sample(loaded, source, options.data, other_row, SamplingParams(64, 1.0, source.stop_ids))
    matrices = [(weight, weight.detach().clone()) for weight in loaded.policy.compute_weights()]
    before = {variant: values for variant, values, _ in mean_logprobs(loaded.policy, groups)}
    update(loaded, earlier, ranks)
    after = {
        variant: (values - before[variant], seconds)
        for variant, values, seconds in mean_logprobs(loaded.policy, groups)
    }

    truth, _ = after["fp32", "fp32", "fp32", "fp32"]
    lengths = [len(response.ids) for group in groups for response in group.responses]
    print(f"{len(lengths)} responses of {sum(lengths) / len(lengths):.0f} tokens on {ranks.device.type}.", end=" ")
    print(f"The true log s has an rms of {rms(truth):.1e}.")
    for half in ("bf16", "fp16"):
        changed = torch.cat(
            [(dithered(new, DTYPES[half]) != dithered(old, DTYPES[half])).flatten() for new, old in matrices]
        )
        print(f"Rounded to {half}, {int(changed.count_nonzero()) / len(changed):.2%} of the matrices' weights changed.")
    print()
    print("| Products | Stream | Head | Logits | Noise in log s (rms) | Clip decisions as in fp32 | Seconds a pass |")
    print("|---|---|---|---|---|---|---|")
    for variant, (log_s, seconds) in after.items():
        agreement = (clipped(log_s) == clipped(truth)).float().mean()
        print(f"| {' | '.join(variant)} | {rms(log_s - truth):.2e} | {agreement:.0%} | {seconds:.1f} |")


def rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()


def clipped(log_s: Tensor) -> Tensor:
    """For a positive and for a negative advantage."""
    _, low, high = clipped_surrogate(log_s.double().exp(), torch.tensor([[1.0], [-1.0]]), CLIP)
    return low | high


if __name__ == "__main__":
    with quiet_libraries():
        main()
