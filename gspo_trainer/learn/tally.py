"""The figures of a step. docs/metrics.md defines each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gspo_trainer.config.schema import GspoConfig
from gspo_trainer.gspo import Terms, bounded_exp, token_mean
from gspo_trainer.model.packing import sampler_logprobs
from gspo_trainer.model.routers import Routing, changed_choices
from gspo_trainer.types import Group, Metrics, MicroBatch, mean


class UpdateTally:
    """Sums and maxima over passes, which combine across micro-batches and ranks however the work was split."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.maxima: dict[str, float] = {}

    def add(self, **amounts: Tensor | float) -> None:
        for name, amount in amounts.items():
            self.sums[name] += amount.item() if isinstance(amount, Tensor) else amount

    def _raise_to(self, **values: float) -> None:
        for name, value in values.items():
            self.maxima[name] = max(self.maxima.get(name, -math.inf), value)

    @torch.no_grad()
    def add_pass(self, loss: Tensor, terms: Terms, token_log_ratios: Tensor, mask: Tensor) -> None:
        log_ratios = token_mean(token_log_ratios, mask).double()
        ratios = bounded_exp(log_ratios)
        self.add(
            loss=loss,
            responses=len(mask),
            tokens=mask.sum(),
            clipped_low=token_mean(terms.clipped_low.double(), mask).sum(),
            clipped_high=token_mean(terms.clipped_high.double(), mask).sum(),
            clipped_tokens=(terms.clipped_low | terms.clipped_high).sum(),
            ratio=ratios.sum(),
            log_ratio_squared=log_ratios.square().sum(),
        )
        self._raise_to(ratio=ratios.max().item(), negated_ratio=-ratios.min().item())

    def add_sampler_gap(self, batch: MicroBatch) -> None:
        if batch.old_logprobs is not None and not batch.filler:
            gaps = batch.old_logprobs - sampler_logprobs(batch.responses, batch.old_logprobs.device)
            lengths = gaps.new_tensor([len(response.ids) for response in batch.responses])
            self.add(gap=gaps.abs().sum(), gap_tokens=lengths.sum())
            self.add(sequence_gap_squared=(gaps.sum(1) / lengths).square().sum(), gap_responses=len(lengths))
            self._raise_to(gap=gaps.abs().max().item())

    def add_churn(self, routings: Sequence[Routing], old_choices: Sequence[Tensor]) -> None:
        pairs = zip(routings, old_choices, strict=True)
        changed = torch.cat([changed_choices(routing.choices, old).flatten() for routing, old in pairs])
        self.add(changed_choices=changed.sum(), choices=len(changed))

    def merge(self, other: "UpdateTally") -> None:
        self.add(**other.sums)
        self._raise_to(**other.maxima)

    @classmethod
    def total(cls, tallies: Iterable["UpdateTally"]) -> "UpdateTally":
        combined = cls()
        for tally in tallies:
            combined.merge(tally)
        return combined

    def _per(self, amount: str, count: str) -> float | None:
        return self.sums[amount] / self.sums[count] if self.sums[count] else None

    def _root_mean(self, squares: str, count: str) -> float | None:
        mean_square = self._per(squares, count)
        return None if mean_square is None else math.sqrt(mean_square)

    def sampler_gaps(self) -> Metrics:
        return {
            "sampler/gap": self._per("gap", "gap_tokens"),
            "sampler/gap_max": self.maxima.get("gap"),
            "sampler/sequence_gap": self._root_mean("sequence_gap_squared", "gap_responses"),
        }

    def metrics(
        self, groups: Sequence[Group], config: GspoConfig, norms: Sequence[float | None], has_experts: bool
    ) -> Metrics:
        lengths = [len(response.ids) for group in groups for response in group.responses] * config.epochs
        metrics: Metrics = {
            "loss": self.sums["loss"] / len(lengths),
            "clip/low": self.sums["clipped_low"] / len(lengths),
            "clip/high": self.sums["clipped_high"] / len(lengths),
            "clip/tokens": self.sums["clipped_tokens"] / sum(lengths),
            "ratio/mean": self._per("ratio", "responses"),
            "ratio/min": -self.maxima["negated_ratio"] if "ratio" in self.maxima else None,
            "ratio/max": self.maxima.get("ratio"),
            "ratio/log_rms": self._root_mean("log_ratio_squared", "responses"),
            **self.sampler_gaps(),
            "optim/grad_norm": mean(norms),
            "optim/skipped": norms.count(None),
            "tokens/trained": int(self.sums["tokens"]),
        }
        if config.kl_coef:
            metrics["policy/kl"] = self.sums["kl"] / len(lengths)
        if config.importance_cap:
            metrics["sampler/capped_share"] = self._per("capped_tokens", "tokens")
        if config.router_coef:
            metrics["moe/router_loss"] = self.sums["router_loss"] / len(lengths)
        if has_experts:
            metrics["moe/expert_churn"] = self._per("changed_choices", "choices")
        return metrics
