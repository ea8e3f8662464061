"""`rollout.engine=native`: take a snapshot, sample from it by the path that fits the model, give it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.native.decoder import Decoders
from gspo_trainer.engines.native.scheduler import decoder_for, sample_shared
from gspo_trainer.engines.plain import sample_plain
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.gpus import free_bytes
from gspo_trainer.runtime.out_of_memory import on_this_rank_alone
from gspo_trainer.types import Request, Response, Sampling


@dataclass
class NativeEngine:
    snapshot: Snapshot
    budget: Budget
    update_bytes: int = 0  # what must stay free for the updates, if the cache and its graphs are to be kept

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: Callable[[int], None] = lambda count: None
    ) -> list[list[Response]]:
        with self.snapshot.taken() as policy, on_this_rank_alone():
            if not requests:
                return []
            if not policy.shortcuts.shared_cache:
                return sample_plain(policy, requests, sampling, self.budget, on_finished)
            decoders = self.snapshot.take_kept() or Decoders(policy)
            decoder = decoder_for(decoders, requests, sampling, self.budget)
            groups = sample_shared(decoder, requests, sampling, self.budget.prefill_tokens, on_finished)
            if self._worth_keeping(policy):
                self.snapshot.keep(decoders)
            return groups

    def _worth_keeping(self, policy: Policy) -> bool:
        """Keeping changes no result, so it may depend on what is free just now."""
        return Kernel.CUDA_GRAPHS in policy.kernels and free_bytes(policy.device) >= self.update_bytes
