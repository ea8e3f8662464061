"""The metrics of a step's updates. docs/metrics.md defines each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Terms, bounded_exp, token_mean
from gspo_trainer.learn.batching import Minibatch
from gspo_trainer.model.packing import by_response, sampler_logprobs
from gspo_trainer.model.routers import Routing
from gspo_trainer.types import Metrics, MicroBatch, mean


@dataclass(frozen=True)
class MetricSums:
    """Sums and maxima over passes. They add up to the same metrics however the work was split."""

    totals: Mapping[str, float] = field(default_factory=dict)
    maxima: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, **amounts: Tensor | float) -> "MetricSums":
        """Sums alone, with no maxima."""
        return cls({name: each.item() if isinstance(each, Tensor) else each for name, each in amounts.items()})

    def __add__(self, other: "MetricSums") -> "MetricSums":
        totals = dict(self.totals)
        for name, amount in other.totals.items():
            totals[name] = totals.get(name, 0.0) + amount
        maxima = dict(self.maxima)
        for name, value in other.maxima.items():
            maxima[name] = max(maxima.get(name, -math.inf), value)
        return MetricSums(totals, maxima)

    def __getitem__(self, name: str) -> float:
        return self.totals.get(name, 0.0)

    def per(self, amount: str, count: str) -> float | None:
        """One sum divided by another, or None if nothing was counted."""
        return self[amount] / self[count] if self[count] else None

    def root_mean(self, squares: str, count: str) -> float | None:
        """The square root of `per`."""
        mean_square = self.per(squares, count)
        return None if mean_square is None else math.sqrt(mean_square)


def total(parts: Iterable[MetricSums]) -> MetricSums:
    """All the parts as one."""
    return sum(parts, MetricSums())


@torch.no_grad()
def objective_sums(loss: Tensor, terms: Terms, token_log_ratios: Tensor, mask: Tensor, shares: Tensor) -> MetricSums:
    """The loss, the ratios and the clipping of one pass."""
    log_ratios = token_mean(token_log_ratios, mask).double()
    ratios = bounded_exp(log_ratios)
    totals = MetricSums.of(
        loss=loss,
        responses=len(mask),
        tokens=mask.sum(),
        clipped_low=(shares * token_mean(terms.clipped_low.double(), mask)).sum(),
        clipped_high=(shares * token_mean(terms.clipped_high.double(), mask)).sum(),
        clipped_tokens=(terms.clipped_low | terms.clipped_high).sum(),
        ratio=ratios.sum(),
        log_ratio_squared=log_ratios.square().sum(),
    )
    return totals + MetricSums(maxima={"ratio": ratios.max().item(), "negated_ratio": -ratios.min().item()})


def gap_sums(batch: MicroBatch) -> MetricSums:
    """How far the sampler's log-probs are from the trainer's old ones."""
    old_logprobs = batch.per_token.get("old_logprobs")
    if old_logprobs is None or batch.filler:
        return MetricSums()
    gaps = old_logprobs - sampler_logprobs(batch.responses, old_logprobs.device)
    lengths = gaps.new_tensor([response.sampled_count for response in batch.responses])
    totals = MetricSums.of(
        gap=gaps.abs().sum(),
        gap_tokens=lengths.sum(),
        sequence_gap_squared=(gaps.sum(1) / lengths).square().sum(),
        gap_responses=len(lengths),
    )
    return totals + MetricSums(maxima={"gap": gaps.abs().max().item()})


def churn_sums(routings: Sequence[Routing], batch: MicroBatch) -> MetricSums:
    """How many of a pass's choices of experts the old policy did not make."""
    changed = []
    for router, routing in enumerate(routings):
        new, old = by_response(routing.choices, batch.responses), batch.per_token[f"old_experts/{router}"]
        changed.append((new[..., :, None] != old[..., None, :]).all(-1).sum())  # a token's choices are in any order
    return MetricSums.of(changed_choices=sum(changed), choices=sum(routing.choices.numel() for routing in routings))


def gap_metrics(sums: MetricSums) -> Metrics:
    """The metrics of `gap_sums`."""
    return {
        "sampler/gap": sums.per("gap", "gap_tokens"),
        "sampler/gap_max": sums.maxima.get("gap"),
        "sampler/sequence_gap": sums.root_mean("sequence_gap_squared", "gap_responses"),
    }


def update_metrics(
    sums: MetricSums,
    minibatches: Sequence[Minibatch],
    config: GspoConfig,
    norms: Sequence[float | None],
    has_experts: bool,
) -> Metrics:
    """The metrics of a step's updates. Shares are of all responses, whether or not they needed a pass."""
    responses = sum(minibatch.size for minibatch in minibatches) * config.epochs
    tokens = sum(minibatch.tokens for minibatch in minibatches) * config.epochs
    negated_ratio = sums.maxima.get("negated_ratio")
    metrics: Metrics = {
        "loss": sums["loss"] / responses,
        "clip/low": sums["clipped_low"] / responses,
        "clip/high": sums["clipped_high"] / responses,
        "clip/tokens": sums["clipped_tokens"] / tokens,
        "ratio/mean": sums.per("ratio", "responses"),
        "ratio/min": None if negated_ratio is None else -negated_ratio,
        "ratio/max": sums.maxima.get("ratio"),
        "ratio/log_rms": sums.root_mean("log_ratio_squared", "responses"),
        **gap_metrics(sums),
        "optim/grad_norm": mean(norms),
        "optim/skipped": norms.count(None),
        "tokens/trained": int(sums["tokens"]),
    }
    if config.kl_coef:
        metrics["policy/kl"] = sums["kl"] / responses
    if sums["teacher_tokens"]:
        metrics["teacher/kl"] = sums.per("teacher_kl", "teacher_tokens")
    if config.importance_cap:
        metrics["sampler/capped_share"] = sums.per("capped_tokens", "tokens")
    if config.router_coef:
        metrics["moe/router_loss"] = sums["router_loss"] / responses
    if has_experts:
        metrics["moe/expert_churn"] = sums.per("changed_choices", "choices")
    return metrics
