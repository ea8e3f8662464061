"""With ranks that only sample: the trainers' stand-in for an engine, and the engine that gets its weights from them."""

from collections.abc import Sequence

import torch

from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.engines.wrapper import EngineWrapper
from gspo_trainer.model.policy import Policy
from gspo_trainer.runtime.sharding import local_part, local_rows
from gspo_trainer.runtime.team import Team
from gspo_trainer.types import Engine, Request, Sampling


class WeightSender:
    """The `Engine` of a rank that only trains. It is given no sequences, and to load it is to send the weights."""

    def __init__(self, policy: Policy, snapshot: Snapshot, link: Team) -> None:
        """`link` is the first trainer and then the samplers."""
        self._names = [name for name, weight in policy.named_parameters() if weight.requires_grad]
        self._snapshot = snapshot
        self._link = link

    @torch.no_grad()
    def load(self, weights_step: int) -> None:
        if self._link.is_member:
            self._link.from_main(lambda: self._names)
        for name in self._names:
            weight = self._snapshot.gathered(name)
            if self._link.is_member:
                self._link.broadcast(weight.contiguous())

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        raise AssertionError("A rank that only trains has no share of a draw.")

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        raise KeyError(sequence)

    def release(self, sequence: int) -> None:
        raise KeyError(sequence)

    def poll(self) -> None:
        return None

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return False

    def unload(self) -> None:
        """It holds nothing."""

    def release_kept_memory(self) -> bool:
        return False


class WeightReceiver(EngineWrapper):
    """The `Engine` of a rank that only samples. Its policy is frozen, and so is in the types that are sent."""

    def __init__(self, engine: Engine, policy: Policy, link: Team) -> None:
        super().__init__(engine)
        self._policy = policy
        self._link = link

    @torch.no_grad()
    def load(self, weights_step: int) -> None:
        for name in self._link.from_main(list[str]):
            weight = self._policy.get_parameter(name)
            arriving = torch.empty(weight.shape, dtype=weight.dtype, device=self._policy.device)
            self._link.broadcast(arriving)
            local_part(weight).copy_(arriving[local_rows(weight)] if weight.ndim else arriving)
        super().load(weights_step)
