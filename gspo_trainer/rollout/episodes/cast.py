"""Has the episodes of a draw played over one engine, each by the player of its task."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice

from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.rollout.draws import GroupOrder
from gspo_trainer.rollout.episodes.driver import Turns, play_all, play_alone
from gspo_trainer.rollout.episodes.player import Player
from gspo_trainer.rollout.episodes.scripts import without_late_rewards
from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.tasks.environments.instances import Environments
from gspo_trainer.types import Advance, Engine, Group, Sampling


@dataclass(frozen=True)
class Cast:
    """The players of a run, by the name of their task."""

    players: Mapping[str, Player]
    stop: StopRequest = field(default_factory=StopRequest)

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
        groups = []
        for prompt, order in zip(prompts, orders, strict=True):
            tool_timeout = self.players[prompt.task].task.limits.tool_timeout
            groups.append(Group(prompt, without_late_rewards(list(islice(episodes, len(order.seeds))), tool_timeout)))
        return groups

    @contextmanager
    def tidying_up(self) -> Iterator[None]:
        """Close the environments of the episodes that are played in the block. A signal waits for no `close`."""
        try:
            try:
                yield
            finally:
                for player in self.players.values():
                    player.tidy_up()
        except Exception:
            for environments in self._environments():
                environments.end_idle_threads()  # saving needs a thread, and there may be no more
                with suppress(EpisodeFailed):  # the first failure is the one to report
                    play_alone(environments.closed(), lambda _: self.stop.honour())
            raise
        for environments in self._environments():
            play_alone(environments.closed(), lambda _: self.stop.honour())

    def _most_at_once(self) -> int | None:
        """Each agent holds sockets, of which a process gets only so many."""
        for player in self.players.values():
            if player.task.agent:
                return player.task.limits.max_rows
        return None

    def _environments(self) -> list[Environments]:
        return [player.task.environments for player in self.players.values() if player.task.environments]
