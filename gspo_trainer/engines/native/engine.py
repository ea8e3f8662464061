"""`rollout.engine=native`: samples from a snapshot of the policy, by the path that fits the model."""

from collections.abc import Callable, Sequence

import torch

from gspo_trainer.engines.base import BaseEngine, Budget, Parking, SequenceState
from gspo_trainer.engines.native.decoder import FEWEST_ROWS, Burst, Decoder, Plan, Shape, rounded
from gspo_trainer.engines.native.scheduler import BlockManager, Prefill, Row, Scheduler
from gspo_trainer.engines.plain import PlainEngine
from gspo_trainer.engines.sampling import extend_sequences
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.runtime.gpus import free_bytes
from gspo_trainer.runtime.out_of_memory import on_this_rank_alone
from gspo_trainer.types import Request, Response, SamplingParams, Sequences


class NativeEngine:
    """The `Engine` that needs nothing but the model's own modules."""

    _engine: Sequences  # from `load` to `unload`

    def __init__(
        self, snapshot: Snapshot, budget: Budget, update_bytes: int = 0, outlives_updates: bool = False
    ) -> None:
        """`update_bytes` must stay free for the updates, if the cache and its CUDA graphs are to be kept."""
        self.snapshot = snapshot
        self.budget = budget
        self.decoder: Decoder | None = None
        self._update_bytes = update_bytes
        self._outlives_updates = outlives_updates  # with a lag, it samples while the weights move
        self._may_keep = True
        self._addresses: list[int] = []
        self._parking: tuple[int, Callable[[], None]] | None = None
        self._has_parked = False

    def allow_parking(self, parking: Parking, park_moments: Callable[[], None]) -> None:
        """Enlarge the cache's limit. Only a rollout that outgrows the earlier one pays for moving the moments."""
        self.budget = self.budget._replace(cache_bytes=parking.cache_bytes)
        self._parking = parking.above, park_moments

    @torch.no_grad()
    def load(self, weights_step: int) -> None:
        self._park_if_needed(cache_bytes=0)
        self.snapshot.fill(outlives_updates=self._outlives_updates)
        self.snapshot.freeze()
        if self._addresses != self.snapshot.addresses():
            self._addresses = self.snapshot.addresses()
            self.decoder = None
        policy = self.snapshot.old_policy
        if policy.fast_paths.shared_cache:
            self.decoder = self.decoder or Decoder(policy, self.budget.block_size, self._park_if_needed)
            self._engine = PagedEngine(self.decoder, self.budget, weights_step)
        else:
            self._engine = PlainEngine(policy, self.budget, weights_step)

    def submit(self, request: Request, sampling: SamplingParams) -> list[int]:
        return self._engine.submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self._engine.extend(sequence, supplied)

    @torch.no_grad()
    def poll(self) -> dict[int, Response] | None:
        with on_this_rank_alone():
            return self._engine.poll()

    def release(self, sequence: int) -> None:
        self._engine.release(sequence)

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return expects_work

    def unload(self) -> None:
        del self._engine
        policy = self.snapshot.old_policy
        # Graphs read the cache and the weights where they lie. Keeping those changes no result, so it may depend on
        # what is free just now.
        has_graphs = Kernel.CUDA_GRAPHS in policy.kernels
        may_keep = self._may_keep and has_graphs and not self._has_parked
        if not (may_keep and free_bytes(policy.device) >= self._update_bytes):
            self._free()

    def release_kept_memory(self) -> bool:
        had_kept = self.decoder is not None
        self._may_keep = False
        self._free()
        return had_kept

    def _park_if_needed(self, cache_bytes: int) -> None:
        if self._parking:
            above, park_moments = self._parking
            if cache_bytes > above:
                self._has_parked = True
                park_moments()

    def _free(self) -> None:
        self._has_parked = False
        self.decoder = None
        self.snapshot.free()


class PagedEngine(BaseEngine):
    """The fast path, for one version of the weights. A step of it reads: schedule, run, update."""

    def __init__(self, decoder: Decoder, budget: Budget, weights_step: int = 0) -> None:
        super().__init__(weights_step)
        cache = decoder.cache
        self.decoder = decoder
        slot_bytes = cache.states.slot_bytes
        if slot_bytes:  # the states may take half of the cache
            budget = budget._replace(rows=min(budget.rows, max(budget.cache_bytes // 2 // slot_bytes - 1, 1)))
        left = budget.cache_bytes - (budget.rows + 1) * slot_bytes
        limit = left // cache.block_bytes - 1  # the scratch block counts too
        self.scheduler = Scheduler(BlockManager(cache.block_size, limit), budget, has_states=slot_bytes > 0)
        self._budget = budget
        self._launched: tuple[Plan, Burst] | None = None
        self._launches_ahead = budget.burst > 1

    def enqueue(self, group: list[SequenceState]) -> None:
        # A burst that is launched ahead holds up work that comes late, and is wasted if stop strings end its rows.
        if self._launched or group[0].sampling.ends_turn:
            self._launches_ahead = False
        self.scheduler.enqueue(group)

    def withdraw(self, seq: SequenceState) -> None:
        self.scheduler.withdraw(seq)

    def step(self) -> list[SequenceState] | None:
        if not self._launched:
            work = self.scheduler.next_work()
            if work is None:
                return None
            if isinstance(work, Prefill):
                return self._prefill(work)
            self._launch(Plan(work, shape_for(work.rows, self._budget)))
        return self._finish_burst()

    def _prefill(self, work: Prefill) -> list[SequenceState]:
        self.decoder.make_room(self.scheduler.blocks, self.scheduler.slots)
        logits = self.decoder.cache.prefill([cohort[0] for cohort in work.cohorts])
        self.decoder.cache.copy_blocks(work.copies)
        self.decoder.cache.states.copy([(first.slot, row.slot) for first, *others in work.cohorts for row in others])
        for cohort in work.cohorts:
            shift = self.decoder.policy.position_shift(cohort[0].seq.tokens)
            for row in cohort:
                row.shift = shift
        seqs = [row.seq for cohort in work.cohorts for row in cohort]
        cohort_of_row = torch.repeat_interleave(torch.tensor([len(cohort) for cohort in work.cohorts]))
        extend_sequences(seqs, logits[cohort_of_row.to(logits.device)])
        self.scheduler.settle()
        return seqs

    def _launch(self, plan: Plan) -> None:
        self.decoder.make_room(self.scheduler.blocks, self.scheduler.slots)
        self._launched = plan, self.decoder.launch(plan)

    def _finish_burst(self) -> list[SequenceState]:
        """The host plans the next burst while the device runs this one, and accepts this one's tokens during the next.

        A row that has stopped meanwhile stands where padding would. If the shape would shrink, the plan is dropped.
        """
        assert self._launched
        (plan, burst), self._launched = self._launched, None
        rows = self.scheduler.running  # those of the plan that have neither stopped nor been withdrawn since
        work = self.scheduler.decode_after(plan.steps) if self._launches_ahead else None
        following = Plan(work, shape_for(rows, self._budget), plan.steps) if work else None
        drawn = burst.read(plan)
        if following:
            going_on = [row for row in rows if row.seq.sampling.stop_ids.isdisjoint(drawn[row][0])]
            if going_on and shape_for(going_on, self._budget) == following.shape:
                following.feeds[0, : len(rows)] = [drawn[row][0][-1] for row in rows]
                self._launch(following)
        for row in rows:
            row.seq.accept(*drawn[row])
        self.scheduler.settle()
        return [row.seq for row in rows]


def shape_for(rows: Sequence[Row], budget: Budget) -> Shape:
    """Bursts are for CUDA graphs, and a graph is for one shape, so their shapes are rounded up."""
    count = len(rows)
    blocks = max(len(row.table) for row in rows)
    if budget.burst > 1:
        count = min(rounded(count, FEWEST_ROWS), budget.rows)
        blocks = rounded(blocks, 1)
    return Shape(count, blocks, budget.burst, *rows[0].seq.sampling.distribution)
