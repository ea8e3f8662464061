"""What each saving is worth: one phase of a step again, with that saving undone."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from gspo_trainer.distributed.timer import Timer
from gspo_trainer.engines import sampling
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.engines.native.scheduler import BlockManager
from gspo_trainer.learn.learner import Learner
from gspo_trainer.learn.loss import PassLoss, pass_loss
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.rollout.schedule import Rollout
from gspo_trainer.runtime import cpu
from gspo_trainer.train import Stages
from gspo_trainer.types import Request, SamplingParams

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
    return patch.object(BlockManager, "find", lambda blocks, tokens: [])


def no_shared_prefill(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    submit = engine.submit

    def one_by_one(request: Request, settings: SamplingParams) -> list[int]:
        return [submit(Request(request.prompt, [seed]), settings)[0] for seed in request.seeds]

    roomy = engine.budget._replace(cache_bytes=8 * engine.budget.cache_bytes)
    return all_of(patch.multiple(engine, submit=one_by_one, budget=roomy), no_shared_opening())


def no_leaving(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    submit = engine.submit

    def to_the_limit(request: Request, settings: SamplingParams) -> list[int]:
        return submit(request, replace(settings, stop_ids=frozenset()))

    return patch.object(engine, "submit", to_the_limit)


def multinomial(*_: Any) -> AbstractContextManager:
    return patch.object(sampling, "inverse_cdf", lambda probabilities, _: probabilities.multinomial(1)[:, 0])


def no_prepacking(*_: Any) -> AbstractContextManager:
    return patch.object(cpu, "_has_onednn", lambda: False)


def without_fast_path(name: str) -> Callable[[Learner, NativeEngine], AbstractContextManager]:
    @contextmanager
    def undo(learner: Learner, engine: NativeEngine) -> Iterator[None]:
        before = learner.policy.fast_paths
        engine.snapshot.use(replace(before, **{name: False}))
        batcher = replace(learner.passes.batcher, shared_prompt=learner.policy.fast_paths.shared_prompt)
        with patch.object(learner.passes, "batcher", batcher):
            yield
        engine.snapshot.use(before)

    return undo


def no_kept_gradients(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    return patch.object(learner.policy, "kept_logits", 0)


def no_row_skip(*_: Any) -> AbstractContextManager:
    return patch("gspo_trainer.model.linear.rows_that_count", lambda grad: None)


def no_flat_skip(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    """Flat groups get their forward pass. Their backward pass is still skipped, as a clipped response's is."""
    return patch.object(learner.passes, "batcher", replace(learner.passes.batcher, skip_zero_advantage=False))


def no_trunks(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    return patch.object(learner.passes, "batcher", replace(learner.passes.batcher, trunks=False))


def no_clip_skip(*_: Any) -> AbstractContextManager:
    def always_backward(*arguments: Any) -> PassLoss:
        return pass_loss(*arguments)._replace(has_gradient=True)

    return patch("gspo_trainer.learn.learner.pass_loss", always_backward)


def without_kernel(kernel: Kernel) -> Callable[[Learner, NativeEngine], AbstractContextManager]:
    def undo(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
        return patch.object(learner.policy.kernels, "enabled", learner.policy.kernels.enabled - {kernel})

    return undo


def no_bursts(learner: Learner, engine: NativeEngine) -> AbstractContextManager:
    eager = without_kernel(Kernel.CUDA_GRAPHS)(learner, engine)
    return all_of(eager, patch.object(engine, "budget", engine.budget._replace(burst=1)))


SAVINGS = [
    Saving("prefill", "One prefill and one cached copy per prompt", ANY, "sample", no_shared_prefill),
    Saving("opening", "One prefill of the prompts' common prefix", ANY, "sample", no_shared_opening),
    Saving("leaving", "Finished rows leave the batch", ANY, "sample", no_leaving),
    Saving("cdf", "Inverse-CDF sampling", ANY, "sample", multinomial),
    Saving("fused", "Fused norms and rotations", ANY, "sample", without_fast_path("fused_layers")),
    Saving("joined", "Joined projections", ANY, "sample", without_fast_path("joined_projections")),
    Saving("pass", "Passes as prefix trees, unpadded", ANY, "update", without_fast_path("shared_prompt")),
    Saving("trunk", "Openings that passes share", ANY, "update", no_trunks),
    Saving("head", "Chunked head, responses only", ANY, "update", without_fast_path("chunked_head")),
    Saving("kept", "The head in three products", ANY, "update", no_kept_gradients),
    Saving("fused-pass", "Fused norms and rotations", ANY, "update", without_fast_path("fused_layers")),
    Saving("flat", "No pass for flat groups", ANY, "update", no_flat_skip),
    Saving("clip", "No backward pass when all its responses are clipped", ANY, "update", no_clip_skip),
    Saving(
        "old",
        "No pass for old log-probs in fp32",
        ANY,
        "update",
        lambda learner, _: patch.object(learner, "recompute_old_logprobs", True),
    ),
    Saving("rows", "No backward products for clipped responses", "CPU", "update", no_row_skip),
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
    Saving("paged", "Paged attention", "GPU", "sample", without_kernel(Kernel.PAGED_ATTENTION)),
    Saving("flash", "Flash attention", "GPU", "update", without_kernel(Kernel.FLASH_ATTENTION)),
    Saving("split", "The head on half-precision units", "GPU", "update", without_kernel(Kernel.WIDE_HEAD)),
]


def ablate(names: Sequence[str], stages: Stages) -> list[tuple]:
    """Each update starts from the same weights and optimizer state, so the same responses are clipped."""
    learner, engine = stages.learner, stages.sampler.engine
    device, optimizer = learner.policy.device, learner.optimizer
    request = stages.schedule.next_request(1, Rollout())
    state = [*optimizer.weights.values(), *(each for kind in optimizer.moments.values() for each in kind.values())]
    saved, counters = [each.detach().to("cpu", copy=True) for each in state], copy.copy(optimizer.counters)
    groups = []

    def seconds(phase: str, context: AbstractContextManager) -> float:
        with torch.no_grad():
            for tensor, value in zip(state, saved, strict=True):
                tensor.copy_(value)
        optimizer.counters = copy.copy(counters)
        engine.decoder = None  # its graphs were recorded with another saving undone
        engine.snapshot.free()
        with context:
            for _ in range(2 if device.type == "cuda" else 1):  # a GPU's first round records graphs
                timer = Timer(stages.ranks)
                if phase == "sample":
                    with timer.phase(phase):
                        sampled = stages.sampler.sample(request)
                        stages.sampler.unload()
                    groups[:] = groups or stages.scoring.score(request, sampled)
            if phase == "update":
                with timer.phase(phase):
                    learner.update(1, groups, stages.advantages.of(groups))
        return timer.seconds[phase]

    base = {phase: seconds(phase, nullcontext()) for phase in ("sample", "update")}
    here = ANY, "GPU" if device.type == "cuda" else "CPU"
    idle = [] if cpu.onednn_beats_mkl() else ["onednn"]
    return [
        (each.holds_on, each.title, each.phase, base[each.phase], seconds(each.phase, each.undo(learner, engine)))
        for each in SAVINGS
        if each.name in names and each.holds_on in here and each.name not in idle
    ]
