"""Runs a minibatch's passes on this rank, in smaller ones if memory runs out."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

from gspo_trainer.distributed.data_parallel import DataParallelGroup
from gspo_trainer.learn.batching import Batcher, Minibatch
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.device_lock import DeviceLock
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone
from gspo_trainer.types import Engine, Group, MicroBatch

T = TypeVar("T")


@dataclass
class PassRunner:
    """Owns the pass size, which it halves for the rest of the run whenever a pass does not fit."""

    batcher: Batcher
    ranks: DataParallelGroup
    policy: Policy
    engine: Engine | None  # which may keep memory that the passes need
    lock: DeviceLock | None  # of a device that a sampler shares

    def planned(self, groups: Sequence[Group], advantages: Sequence[Sequence[float]]) -> list[Minibatch]:
        """This rank's part of each minibatch. All ranks call this together, and only the first one's groups count."""
        plan: list[list[Minibatch]] = [[]] * self.batcher.minibatches
        if self.ranks.is_main:
            plan = self.batcher.plan(groups, advantages)
        return [self.ranks.scatter_objects(parts) for parts in plan]

    def planned_as_one(self, groups: Sequence[Group]) -> Minibatch:
        """This rank's part of passes over every response of the groups, for a measurement.

        In place of an advantage, each response has the number of its group.
        """
        batcher = replace(self.batcher, minibatches=1, skip_zero_advantage=False)
        numbers = [[float(number)] * len(group.episodes) for number, group in enumerate(groups)]
        return replace(self, batcher=batcher).planned(groups, numbers)[0]

    def run(
        self, minibatch: Minibatch, run_pass: Callable[[MicroBatch], T], start_over: Callable[[], None] = lambda: None
    ) -> list[T]:
        """The result of each pass. All ranks call this together, and all raise `OutOfMemory` if one cannot go on.

        `start_over` undoes what the passes before a failed one did.
        """
        if self.ranks.sharded:  # the ranks share each pass, so one that fails cannot go back
            return [self._in_turn(run_pass, batch) for batch in minibatch.micro_batches]
        while True:
            results, failed = self._attempt(minibatch, run_pass)
            if failed is None:
                break
            start_over()
            gc.collect()  # the failed pass's activations
            if not self._make_room(failed):
                break
        if tokens := max(self.ranks.all_gather(self.batcher.tokens_in(failed) if failed else 0)):
            raise OutOfMemory(
                f"Out of memory while updating, on a single prompt and response of {tokens:,} tokens, so a smaller "
                "pass cannot help. Set model.activation_checkpointing=true, lower rollout.max_new_tokens or "
                "data.max_prompt_tokens, set lora.rank=16, or use distributed.strategy=fsdp on several GPUs."
            )
        return results

    def _in_turn(self, run_pass: Callable[[MicroBatch], T], batch: MicroBatch) -> T:
        if self.lock:
            self.lock.give_way()
        return run_pass(batch)

    def _attempt(self, minibatch: Minibatch, run_pass: Callable[[MicroBatch], T]) -> tuple[list[T], MicroBatch | None]:
        """Every result, or else the pass that ran out of memory."""
        results = []
        batches = [batch for planned in minibatch.micro_batches for batch in self.batcher.split(planned)]
        for openings, sharers in groupby(batches, key=lambda batch: batch.trunk):
            first, *others = sharers
            batch = first
            try:
                with on_this_rank_alone():
                    self.policy.hold_trunk(openings)
                    for batch in (first, *others):
                        results.append(self._in_turn(run_pass, batch))
                    if self.policy.trunk:
                        self.policy.trunk.backward()
            except OutOfMemory:
                return [], batch
            finally:
                self.policy.hold_trunk(())
        return results, None

    def _make_room(self, failed: MicroBatch) -> bool:
        """Returns whether another attempt could go better."""
        released = self.engine is not None and self.engine.release_kept_memory()
        if released:
            self.ranks.tell("The updates need the sampler's memory, so each rollout now records its CUDA graphs anew.")
        if failed.trunk:
            self.batcher = replace(self.batcher, trunks=False)
            self.ranks.tell(
                "Out of memory while passes shared an opening, so each pass now computes its own. They might share it "
                f"with optim.micro_batch_tokens={self.batcher.micro_batch_tokens // 2}."
            )
            return True
        if len(failed.responses) == 1:
            if released or not self.policy.rounded.stop_holding():
                return released
            self.ranks.tell("The updates have no room for a half-precision copy of the weights, so they do without.")
            return True
        tokens = self.batcher.tokens_in(failed)
        half = tokens // 2
        self.batcher = replace(self.batcher, micro_batch_tokens=half)
        self.ranks.tell(
            f"Out of memory in a training pass of {tokens:,} tokens. Going on with passes of {half:,}, which give "
            f"the same gradient. To start with those, set optim.micro_batch_tokens={half}."
        )
        return True
