"""Has the episodes of a draw played over one engine, each by the player of its task."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.rollout.draws import GroupOrder
from gspo_trainer.rollout.episodes.driver import Turns, play_all, play_alone
from gspo_trainer.rollout.episodes.player import Player
from gspo_trainer.types import Advance, Engine, Group, Sampling


@dataclass(frozen=True)
class Cast:
    """The players of a run, by the name of their task."""

    players: Mapping[str, Player]

    def play(
        self, engine: Engine, orders: Sequence[GroupOrder], sampling: Sampling, on_finished: Advance
    ) -> list[Group]:
        """A group for each order. Call this inside `tidying_up`."""
        turns = Turns(engine)
        with turns.given_up_on_failure():
            prompts = [order.read_prompt() for order in orders]
            plays = []
            # One at a time and before any episode starts, because a reset may draw from the global `random`.
            for prompt, order in zip(prompts, orders, strict=True):
                for seed in order.seeds:
                    set_up = self.players[prompt.task].set_up(prompt, order, seed, turns, sampling)
                    plays.append(play_alone(set_up, on_finished))
            episodes = iter(play_all(plays, turns, self._most_at_once() or len(plays), on_finished))
        sizes = [len(order.seeds) for order in orders]
        return [Group(prompt, list(islice(episodes, size))) for prompt, size in zip(prompts, sizes, strict=True)]

    @contextmanager
    def tidying_up(self) -> Iterator[None]:
        """Close the environments of the episodes that are played in the block, when it ends."""
        try:
            yield
        except BaseException:
            with suppress(EpisodeFailed):  # the first failure is the one to report
                self._tidy_up()
            raise
        self._tidy_up()

    def _most_at_once(self) -> int | None:
        """Each agent holds sockets, of which a process gets only so many."""
        for player in self.players.values():
            if player.task.agent:
                return player.task.limits.max_rows
        return None

    def _tidy_up(self) -> None:
        with ExitStack() as despite_failures:
            for player in self.players.values():
                despite_failures.callback(player.tidy_up)
