"""The native engine's fast path. A step of it reads: schedule, run, update."""

from collections.abc import Sequence

import torch

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.drafts import Draft, DraftKeeper
from gspo_trainer.engines.native.blocks import Blocks
from gspo_trainer.engines.native.decoder import FEWEST_ROWS, Decoder, Shape, rounded
from gspo_trainer.engines.native.scheduler import Decode, Prefill, Row, Scheduler
from gspo_trainer.engines.sampling import extend_drafts


class PagedSampler(DraftKeeper):
    """Samples from one version of the weights, over the decoder's cache."""

    def __init__(self, decoder: Decoder, budget: Budget, weights_step: int = 0) -> None:
        super().__init__(weights_step)
        cache = decoder.cache
        self.decoder = decoder
        limit = budget.cache_bytes // cache.block_bytes - 1  # the scratch block counts too
        self.scheduler = Scheduler(Blocks(cache.block_size, limit), budget)
        self._budget = budget

    def enqueue(self, group: list[Draft]) -> None:
        self.scheduler.enqueue(group)

    def withdraw(self, draft: Draft) -> None:
        self.scheduler.withdraw(draft)

    def step(self) -> list[Draft] | None:
        work = self.scheduler.next_work()
        if work is None:
            return None
        blocks = self.scheduler.blocks
        self.decoder.make_room(blocks.highest, blocks.limit)
        drafts = self._prefill(work) if isinstance(work, Prefill) else self._decode(work)
        self.scheduler.settle()
        return drafts

    def _prefill(self, work: Prefill) -> list[Draft]:
        cache = self.decoder.cache
        logits = cache.prefill([cohort[0] for cohort in work.cohorts])
        cache.copy_blocks(work.copies)
        drafts = [row.draft for cohort in work.cohorts for row in cohort]
        cohort_of_row = torch.repeat_interleave(torch.tensor([len(cohort) for cohort in work.cohorts]))
        extend_drafts(drafts, logits[cohort_of_row.to(logits.device)])
        return drafts

    def _decode(self, work: Decode) -> list[Draft]:
        tokens, logprobs = self.decoder.run(work.rows, work.steps, shape_for(work.rows, self._budget))
        drafts = [row.draft for row in work.rows]
        for draft, own_tokens, own_logprobs in zip(drafts, tokens, logprobs, strict=True):
            draft.accept(own_tokens, own_logprobs)
        return drafts


def shape_for(rows: Sequence[Row], budget: Budget) -> Shape:
    """Bursts are for CUDA graphs, and a graph is for one shape, so their shapes are rounded up."""
    count = len(rows)
    blocks = max(len(row.table) for row in rows)
    if budget.burst > 1:
        count = min(rounded(count, FEWEST_ROWS), budget.rows)
        blocks = rounded(blocks, 1)
    return Shape(count, blocks, budget.burst, *rows[0].draft.sampling.distribution)
