"""`rollout.engine=native`: take a snapshot, sample from it by the path that fits the model, give it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gspo_trainer.policy.policy import Policy
from gspo_trainer.rollout.plain import sample_plain
from gspo_trainer.rollout.shared import Budget, sample_shared
from gspo_trainer.rollout.snapshot import Snapshot
from gspo_trainer.types import Request, Response, Sampling


@dataclass
class NativeEngine:
    snapshot: Snapshot
    budget: Budget

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_finished: Callable[[int], None] = lambda count: None
    ) -> list[list[Response]]:
        with self.snapshot.taken() as old_policy:
            return sample(old_policy, requests, sampling, self.budget, on_finished) if requests else []


def sample(
    policy: Policy, requests: Sequence[Request], sampling: Sampling, budget: Budget, on_finished: Callable[[int], None]
) -> list[list[Response]]:
    if policy.shortcuts.shared_cache:
        return sample_shared(policy, requests, sampling, budget, on_finished)
    return sample_plain(policy, requests, sampling, budget.rows, on_finished)
