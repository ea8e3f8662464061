"""From prompts to groups, through the engine. Each rank samples its own share of a draw."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from gspo_trainer.errors import StepFailed
from gspo_trainer.rollout.episodes import Cast
from gspo_trainer.rollout.schedule import Draw
from gspo_trainer.rollout.sharder import Exchange
from gspo_trainer.runtime.out_of_memory import OutOfMemory, on_this_rank_alone, out_of_memory_message
from gspo_trainer.types import Engine, Group, StartPhase


@dataclass
class Sampler:
    """Has a draw's episodes played, and sees that the engine has the right version of the weights."""

    engine: Engine
    cast: Cast
    exchange: Exchange
    start_phase: StartPhase
    check_engine: Callable[[], None] | None = None  # it raises if a loaded engine does not sample from the policy
    # Inside this context, the policy has the weights after the given step.
    as_after: Callable[[int], AbstractContextManager[None]] = lambda step: nullcontext()
    _loaded_step: int | None = None

    def sample(self, draw: Draw) -> list[Group]:
        """The groups of the draw that this rank is to score. All ranks call this together."""
        orders = self.exchange.own_orders(draw)
        advance = self.start_phase(_phase(draw), sum(len(order.seeds) for order in orders))

        def on_finished(count: int) -> None:
            advance(count)
            self.exchange.stop.honour()

        with self.exchange.sampling(draw):
            self.load(draw)
            with self._explaining_out_of_memory(draw):
                sampled = self.cast.play(self.engine, orders, draw.sampling, on_finished)
        return self.exchange.whole_groups(draw, sampled)

    def load(self, draw: Draw) -> None:
        """Give the engine the draw's weights, unless it has them already. All ranks call this together."""
        if draw.weights_step == self._loaded_step:
            return
        self.unload()
        with self._explaining_out_of_memory(draw), self.as_after(draw.weights_step):
            self.engine.load(draw.weights_step)
            self._loaded_step = draw.weights_step
            if self.check_engine:
                self.check_engine()

    def unload(self) -> None:
        """Free the engine's memory. All ranks call this together."""
        if self._loaded_step is not None:
            self._loaded_step = None
            self.engine.unload()

    @contextmanager
    def _explaining_out_of_memory(self, draw: Draw) -> Iterator[None]:
        # With several ranks, only an engine knows which of its work involves no other.
        alone = on_this_rank_alone() if self.exchange.ranks.count == 1 else nullcontext()
        try:
            with alone:
                yield
        except OutOfMemory:
            raise StepFailed(out_of_memory_message(_phase(draw))) from None


def _phase(draw: Draw) -> str:
    return "sampling" if draw.training else "evaluating"
