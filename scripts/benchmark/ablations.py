"""What each saving is worth: one phase of a step again, with that saving undone."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from gspo_trainer.engines import sampling, snapshot
from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.native import cache
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.learn.advantages import advantages_of
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.loss import PassLoss, pass_loss
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.rollout.draws import Rollout
from gspo_trainer.runtime import cpu
from gspo_trainer.runtime.stopwatch import Stopwatch
from gspo_trainer.train import Stages
from gspo_trainer.types import Request, Response, Sampling

ANY = "Any device"


class Saving(NamedTuple):
    name: str
    title: str
    holds_on: str
    phase: str
    undo: Callable[[Learner, NativeEngine], AbstractContextManager]


@contextmanager
def all_of(*contexts: AbstractContextManager) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def no_shared_opening(*_: Any) -> AbstractContextManager:
    return patch.object(cache, "SHORTEST_SHARED_OPENING", 1 << 30)


def no_shared_prefill(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    generate = engine.generate

    def one_by_one(requests: Sequence[Request], *rest: Any) -> list[list[Response]]:
        singles = iter(generate([Request(each.prompt_ids, [seed]) for each in requests for seed in each.seeds], *rest))
        return [[next(singles)[0] for _ in each.seeds] for each in requests]

    roomy = engine.budget._replace(cache_bytes=8 * engine.budget.cache_bytes)
    return all_of(patch.multiple(engine, generate=one_by_one, budget=roomy), no_shared_opening())


def no_leaving(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    generate = engine.generate

    def to_the_limit(requests: Sequence[Request], settings: Sampling, *rest: Any) -> list[list[Response]]:
        return generate(requests, replace(settings, stop_ids=frozenset()), *rest)

    return patch.object(engine, "generate", to_the_limit)


def multinomial(*_: Any) -> AbstractContextManager:
    return patch.object(sampling, "inverse_cdf", lambda probabilities, _: probabilities.multinomial(1)[:, 0])


def no_prepacking(*_: Any) -> AbstractContextManager:
    return patch.object(snapshot, "frozen_product", lambda weight: lambda rows: cpu.product(rows, weight.T))


@contextmanager
def shortcuts(learner: Learner, **changes: bool) -> Iterator[None]:
    before = learner.policy.shortcuts
    learner.policy.use(replace(before, **changes))
    batcher = replace(learner.passes.batcher, shared_prompt=learner.policy.shortcuts.shared_prompt)
    with patch.object(learner.passes, "batcher", batcher):
        yield
    learner.policy.use(before)


def no_flat_skip(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    """Flat groups get their forward pass. Their backward pass is still skipped, as a clipped response's is."""
    return patch.object(learner.passes, "batcher", replace(learner.passes.batcher, skip_zero_advantage=False))


def no_clip_skip(*_: Any) -> AbstractContextManager:
    def always_backward(*arguments: Any) -> PassLoss:
        return replace(pass_loss(*arguments), has_gradient=True)

    return patch("gspo_trainer.learn.learner.pass_loss", always_backward)


def without_kernel(kernel: Kernel) -> Callable[[Learner, NativeEngine], AbstractContextManager]:
    def undo(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
        return patch.object(learner.policy.kernels, "enabled", learner.policy.kernels.enabled - {kernel})

    return undo


def no_bursts(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    eager = without_kernel(Kernel.CUDA_GRAPHS)(learner, engine)
    return all_of(eager, patch.object(engine, "budget", Budget(*engine.budget[:3])))


SAVINGS = [
    Saving("prefill", "One prefill and one cached copy per prompt", ANY, "sample", no_shared_prefill),
    Saving("opening", "One prefill of the prompts' common prefix", ANY, "sample", no_shared_opening),
    Saving("leaving", "Finished rows leave the batch", ANY, "sample", no_leaving),
    Saving("cdf", "Inverse-CDF sampling", ANY, "sample", multinomial),
    Saving("pass", "Shared-prompt pass, unpadded", ANY, "update", lambda run, _: shortcuts(run, shared_prompt=False)),
    Saving("head", "Chunked head, responses only", ANY, "update", lambda run, _: shortcuts(run, chunked_head=False)),
    Saving("flat", "No pass for flat groups", ANY, "update", no_flat_skip),
    Saving("clip", "No backward pass when all its responses are clipped", ANY, "update", no_clip_skip),
    Saving(
        "old",
        "No pass for old log-probs in fp32",
        ANY,
        "update",
        lambda learner, _: patch.object(learner, "recompute_old_logprobs", True),
    ),
    Saving("prepack", "Prepacked oneDNN weights", "CPU", "sample", no_prepacking),
    Saving(
        "onednn",
        "oneDNN for training (AMD with AVX-512)",
        "CPU",
        "update",
        lambda *_: patch.object(cpu, "onednn_beats_mkl", lambda: False),
    ),
    Saving("graphs", "CUDA graphs", "GPU", "sample", without_kernel(Kernel.CUDA_GRAPHS)),
    Saving("bursts", "CUDA graphs and bursts", "GPU", "sample", no_bursts),
    Saving("scores", "Scores without widening the keys", "GPU", "sample", without_kernel(Kernel.WIDE_SCORES)),
    Saving("flash", "Flash attention", "GPU", "update", without_kernel(Kernel.FLASH_ATTENTION)),
    Saving("split", "The head on half-precision units", "GPU", "update", without_kernel(Kernel.WIDE_HEAD)),
]


def ablate(names: Sequence[str], stages: Stages) -> list[tuple]:
    """Each update starts from the same weights and optimizer state, so the same responses are clipped."""
    learner, engine = stages.learner, stages.sampler.engine
    device, optimizer = learner.policy.device, learner.optimizer
    draw = stages.schedule.next_draw(1, Rollout())
    state = [*optimizer.weights.values(), *(each for kind in optimizer.moments.values() for each in kind.values())]
    saved, counters = [each.detach().to("cpu", copy=True) for each in state], copy.copy(optimizer.counters)
    groups = []

    def seconds(phase: str, context: AbstractContextManager) -> float:
        with torch.no_grad():
            for tensor, value in zip(state, saved, strict=True):
                tensor.copy_(value)
        optimizer.counters = copy.copy(counters)
        engine.kept = None  # its graphs were recorded with another saving undone
        with context:
            for _ in range(2 if device.type == "cuda" else 1):  # a GPU's first round records graphs
                clock = Stopwatch(stages.ranks)
                if phase == "sample":
                    with clock.phase(phase):
                        sampled = stages.sampler.sample(draw)
                        stages.sampler.unload()
                    groups[:] = groups or stages.scoring.score(draw, sampled)
            if phase == "update":
                with clock.phase(phase):
                    learner.update(1, groups, [advantages_of(group) for group in groups])
        return clock.seconds[phase]

    base = {phase: seconds(phase, nullcontext()) for phase in ("sample", "update")}
    here = ANY, "GPU" if device.type == "cuda" else "CPU"
    idle = [] if cpu.onednn_beats_mkl() else ["onednn"]
    return [
        (each.holds_on, each.title, each.phase, base[each.phase], seconds(each.phase, each.undo(learner, engine)))
        for each in SAVINGS
        if each.name in names and each.holds_on in here and each.name not in idle
    ]
