"""`rollout.engine=native`: take a snapshot, sample from it by the path that fits the model, give it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gspo_trainer.policy.cuda import fits_share
from gspo_trainer.rollout.decoder import Decoder
from gspo_trainer.rollout.plain import sample_plain
from gspo_trainer.rollout.shared import Budget, decoder_for, sample_shared
from gspo_trainer.rollout.snapshot import Snapshot
from gspo_trainer.types import Request, Response, Sampling

KEPT_SHARE = 1 / 8  # of the GPU. Beyond it the updates need the memory more, and each rollout records its graphs anew


@dataclass
class NativeEngine:
    snapshot: Snapshot
    budget: Budget
    # At most one. A CUDA graph holds addresses, so it lives only while its cache and the snapshot stay in place.
    kept: list[Decoder] = field(default_factory=list)
    _addresses: list[int] = field(default_factory=list)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: Callable[[int], None] = lambda count: None
    ) -> list[list[Response]]:
        with self.snapshot.taken() as policy:
            self.snapshot.stays = False
            if self._addresses != self.snapshot.addresses():
                self._addresses, self.kept = self.snapshot.addresses(), []
            if not requests:
                self.kept = []
                return []
            if not policy.shortcuts.shared_cache:
                return sample_plain(policy, requests, sampling, self.budget.rows, on_finished)
            decoder = decoder_for(policy, requests, sampling, self.budget, self.kept)
            groups = sample_shared(decoder, requests, sampling, self.budget.prefill_tokens, on_finished)
            held = self.snapshot.copied_bytes() + decoder.cache.nbytes
            if policy.kernels.cuda_graphs and fits_share(held, policy.device, KEPT_SHARE):
                self.kept, self.snapshot.stays = [decoder], True
            return groups
