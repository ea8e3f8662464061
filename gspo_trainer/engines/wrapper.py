"""Engines that add something to another one."""

from collections.abc import Sequence

from gspo_trainer.runtime.device_turns import DeviceTurns
from gspo_trainer.types import Engine, Request, Response, Sampling


class EngineWrapper:
    """An `Engine` that passes every call on."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def load(self, weights_step: int) -> None:
        self._engine.load(weights_step)

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        return self._engine.submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self._engine.extend(sequence, supplied)

    def poll(self) -> dict[int, Response] | None:
        return self._engine.poll()

    def release(self, sequence: int) -> None:
        self._engine.release(sequence)

    def anyone_expects_work(self, expects_work: bool) -> bool:
        return self._engine.anyone_expects_work(expects_work)

    def unload(self) -> None:
        self._engine.unload()

    def release_kept_memory(self) -> bool:
        return self._engine.release_kept_memory()


class TakingTurns(EngineWrapper):
    """Shares its device with an update: it claims it when work comes, and gives it up when there is none left."""

    def __init__(self, engine: Engine, turns: DeviceTurns) -> None:
        super().__init__(engine)
        self._turns = turns

    def submit(self, request: Request, sampling: Sampling) -> list[int]:
        self._turns.claim()
        return super().submit(request, sampling)

    def extend(self, sequence: int, supplied: Sequence[int]) -> None:
        self._turns.claim()
        super().extend(sequence, supplied)

    def release(self, sequence: int) -> None:
        self._turns.claim()
        super().release(sequence)

    def poll(self) -> dict[int, Response] | None:
        if not self._turns.sampler_wants_it:
            return None
        ended = super().poll()
        if ended is None:
            self._turns.give_up()
        return ended

    def release_kept_memory(self) -> bool:
        """It samples during the updates, so it has nothing to spare."""
        return False
