"""What is printed before and after the work: the batch plan, the result of a run, the table of an evaluation."""

import os
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from gspo_trainer.config.schema import Config
from gspo_trainer.learn.batching import minibatch_ranges
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.startup.assembly import Assembly
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.results import before_and_after, evaluations
from gspo_trainer.tracking.text import counted, figure, inert, one_line, with_error
from gspo_trainer.types import Metrics, prompt_text


def setup_lines(config: Config, assembly: Assembly, ranks: Ranks, training: int, held_out: int) -> Iterator[str]:
    policy = assembly.policy
    weights, trained = (
        sum(w.numel() for w in each) for each in (policy.parameters(), policy.trained_weights().values())
    )
    adapter = f", {trained / 1e6:,.1f}M trained by LoRA" if 0 < trained < weights else ""
    spread = f", {ranks.count} ranks with {'FSDP' if ranks.sharded else 'DDP'}" if ranks.count > 1 else ""
    size = "4-bit base" if config.lora.quantize else f"{weights / 1e6:,.1f}M weights"
    yield f"Model    {config.model.name}: {size}{adapter}; {assembly.precision} on {ranks.device.type}{spread}"
    chosen_for_the_user = config.model.precision == "auto" and assembly.precision != "fp32"
    if chosen_for_the_user and os.environ.get("ACCELERATE_MIXED_PRECISION") == "no":
        yield (
            f"Training in {assembly.precision}, although Accelerate's mixed_precision is 'no': it says that when it is "
            "unset too. For fp32, set model.precision=fp32."
        )
    if config.rollout.engine == "vllm":
        yield f"Engine   vLLM, each copy on {counted(config.vllm.tensor_parallel, 'rank')}"
    if assembly.plain_because:
        yield f"Taking the plain path, which is exact but slower: {assembly.plain_because}."
    if assembly.kernel_faults:
        yield f"Leaving out a GPU kernel, which costs only speed: {'; '.join(assembly.kernel_faults)}."
    yield f"Data     {counted(training, 'training prompt')}, {held_out:,} held out"


def batch_plan(config: Config, training_prompts: int, pass_tokens: int) -> Iterator[str]:
    rollout, gspo = config.rollout, config.gspo
    sizes = sorted(
        {len(members) * rollout.group_size for members in minibatch_ranges(rollout.prompts, gspo.minibatches)}
    )
    low, high = gspo.clip_range()
    passes = config.steps * rollout.prompts / training_prompts
    yield (
        f"Rollout  {counted(rollout.prompts, 'prompt')} x {rollout.group_size} responses "
        f"of up to {counted(rollout.max_new_tokens, 'token')}, for {counted(config.steps, 'step')} "
        f"({passes:{'.2g' if passes < 10 else ',.0f'}} passes over the prompts)"
    )
    yield (
        f"Updates  {gspo.minibatches * gspo.epochs} a step, each on {' or '.join(map(str, sizes))} responses, "
        f"{pass_tokens:,} tokens a pass; {gspo.objective}, clip {low:g} / {high:g}"
    )
    if gspo.minibatches * gspo.epochs == 1:
        yield "With one update a step the ratio is always 1, so the clip cannot act. Raise gspo.minibatches to use it."


def run_result(folder: RunFolder) -> Iterator[str]:
    scores = evaluations(folder)
    if len(scores) > 1:
        first, last = (with_error(row, "eval/reward") for row in (scores[0], scores[-1]))
        yield f"Held-out reward: {first} before, {last} after"
    for before, after in before_and_after(folder)[:1]:  # the first prompt, not a flattering one
        if after:
            yield f"Prompt: {one_line(prompt_text(after['prompt']), 300)}"
            for label, row in (("Before", before), ("After", after)):
                yield f"{label} (reward {figure(row['reward'], '.3g')}): {one_line(row['completion'], 400)}"
    yield f"Report: {folder.report}"
    yield f"Model: {folder.final}"


def evaluation_table(metrics: Metrics) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    table.add_column("mean", justify="right")
    table.add_column("standard error", justify="right")
    for name, value in metrics.items():
        if f"{name}/stderr" in metrics:
            table.add_row(Text(inert(name.removeprefix("eval/"))), figure(value), figure(metrics[f"{name}/stderr"]))
    return table
