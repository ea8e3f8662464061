"""`rollout.engine=native`: samples from a snapshot of the policy, by the path that fits the model."""

from collections.abc import Sequence

import torch

from gspo_trainer.engines.budget import Budget
from gspo_trainer.engines.native.decoders import Decoders
from gspo_trainer.engines.native.scheduler import sample_shared
from gspo_trainer.engines.plain import sample_plain
from gspo_trainer.engines.sampling import Draft, finish_drafts
from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.gpus import free_bytes
from gspo_trainer.runtime.out_of_memory import on_this_rank_alone
from gspo_trainer.types import Advance, Request, Response, Sampling


class NativeEngine:
    """The `Engine` that needs nothing but the model's own modules."""

    def __init__(self, snapshot: Snapshot, budget: Budget, update_bytes: int = 0) -> None:
        """`update_bytes` must stay free for the updates, if the cache and its CUDA graphs are to be kept."""
        self.snapshot = snapshot
        self.budget = budget
        self.kept: Decoders | None = None
        self._update_bytes = update_bytes
        self._may_keep = True
        self._addresses: list[int] = []
        self._weights_step = 0

    def load(self, weights_step: int) -> None:
        self.snapshot.fill()
        self.snapshot.freeze()
        self._weights_step = weights_step
        if self._addresses != self.snapshot.addresses():
            self._addresses = self.snapshot.addresses()
            self.kept = None

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling, on_finished: Advance) -> list[list[Response]]:
        if not requests:
            return []
        policy = self.snapshot.old_policy
        with on_this_rank_alone():
            if policy.shortcuts.shared_cache:
                drafts = self._sample_shared(policy, requests, sampling, on_finished)
            else:
                drafts = sample_plain(policy, requests, sampling, self.budget, on_finished)
        return [finish_drafts(group, sampling, self._weights_step) for group in drafts]

    def unload(self) -> None:
        if self.kept is None:  # otherwise its graphs read the weights where they lie
            self.snapshot.free()

    def release_kept_memory(self) -> bool:
        had_kept = self.kept is not None
        self.kept = None
        self._may_keep = False
        self.snapshot.free()
        return had_kept

    def _sample_shared(
        self, policy: Policy, requests: Sequence[Request], sampling: Sampling, on_finished: Advance
    ) -> list[list[Draft]]:
        decoders = self.kept or Decoders(policy)
        self.kept = None
        drafts = sample_shared(decoders, requests, sampling, self.budget, on_finished)
        # Keeping changes no result, so it may depend on what is free just now.
        has_graphs = Kernel.CUDA_GRAPHS in policy.kernels
        if self._may_keep and has_graphs and free_bytes(policy.device) >= self._update_bytes:
            self.kept = decoders
        return drafts
