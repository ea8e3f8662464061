"""Runs a minibatch's passes on this rank, in smaller ones if memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace

from gspo_trainer.learn.batching import Batcher, Minibatch
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.types import MicroBatch

RunPass = Callable[[MicroBatch], None]


@dataclass
class PassRunner:
    batcher: Batcher  # its pass size shrinks for the rest of the run
    ranks: Ranks
    # Frees what the sampler keeps between rollouts, and says whether there was any.
    release_sampler: Callable[[], bool] = lambda: False

    def run(self, minibatch: Minibatch, run_pass: RunPass, start_over: Callable[[], None] = lambda: None) -> None:
        """All ranks call this together, and all raise `OutOfMemory` if one cannot make its passes fit.

        `start_over` undoes what the passes before a failed one did.
        """
        if self.ranks.sharded:  # the ranks share each pass, so one that fails cannot go back
            for batch in minibatch.micro_batches:
                run_pass(batch)
            return
        while failed := self._first_failure(minibatch, run_pass):
            start_over()
            gc.collect()  # the failed pass's activations
            if not self._make_room(failed):
                break
        if tokens := max(self.ranks.gather(self.batcher.tokens_in(failed) if failed else 0)):
            raise OutOfMemory(
                f"Out of memory while updating, on a single prompt and response of {tokens:,} tokens, so a smaller "
                "pass cannot help. Set model.activation_checkpointing=true, lower rollout.max_new_tokens or "
                "data.max_prompt_tokens, set lora.rank=16, or use distributed.strategy=fsdp on several GPUs."
            )

    def _first_failure(self, minibatch: Minibatch, run_pass: RunPass) -> MicroBatch | None:
        minibatch.micro_batches[:] = [part for batch in minibatch.micro_batches for part in self.batcher.split(batch)]
        for batch in minibatch.micro_batches:
            try:
                with on_this_rank_alone():
                    run_pass(batch)
            except OutOfMemory:
                return batch
        return None

    def _make_room(self, failed: MicroBatch) -> bool:
        released = self.release_sampler()
        if released:
            self.ranks.tell("The updates need the sampler's memory, so each rollout now records its CUDA graphs anew.")
        if len(failed.responses) == 1:
            return released
        tokens = self.batcher.tokens_in(failed)
        self.batcher = replace(self.batcher, micro_batch_tokens=tokens // 2)
        self.ranks.tell(
            f"Out of memory in a training pass of {tokens:,} tokens. Going on with passes of {tokens // 2:,}, which "
            f"give the same gradient. To start with those, set optim.micro_batch_tokens={tokens // 2}."
        )
        return True
