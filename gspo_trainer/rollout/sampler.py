"""From prompts to groups, through the engine. Each rank samples its own share of a draw."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.draws import Draw
from gspo_trainer.rollout.episodes.cast import Cast
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone, out_of_memory_message
from gspo_trainer.runtime.ranks import Ranks
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.types import Engine, Group, StartPhase


@dataclass
class Sampler:
    """Has a draw's episodes played, and sees that the engine has the right version of the weights."""

    engine: Engine
    cast: Cast
    ranks: Ranks
    stop: StopRequest
    start_phase: StartPhase
    check_engine: Callable[[], None] | None = None  # it raises if a loaded engine does not sample from the policy
    _loaded_step: int | None = None

    def sample(self, draw: Draw) -> list[Group]:
        """This rank's groups of the draw. All ranks call this together."""
        orders = self.ranks.own_share(draw.orders)
        phase = "sampling" if draw.training else "evaluating"
        advance = self.start_phase(phase, sum(len(order.seeds) for order in orders))

        def on_finished(count: int) -> None:
            advance(count)
            self.stop.honour()

        # With several ranks, only an engine knows which of its work involves no other.
        alone = on_this_rank_alone() if self.ranks.count == 1 else nullcontext()
        try:
            with alone:
                self._load(draw.weights_step)
                return self.cast.play(self.engine, orders, draw.sampling, on_finished)
        except OutOfMemory:
            raise StepFailed(out_of_memory_message(phase)) from None

    def unload(self) -> None:
        """Free the engine's memory before the weights change. All ranks call this together."""
        if self._loaded_step is not None:
            self._loaded_step = None
            self.engine.unload()

    def _load(self, weights_step: int) -> None:
        """A refill, and a step after an evaluation, find the engine loaded already."""
        if weights_step != self._loaded_step:
            self.unload()
            self.engine.load(weights_step)
            self._loaded_step = weights_step
            if self.check_engine:
                self.check_engine()
