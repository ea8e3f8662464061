"""How episodes wait for each other. They all run on one thread, so nothing here needs a lock."""

from collections import deque
from concurrent.futures import Future
from typing import Any


class Slots:
    """Lets at most so many routines go on at once, in the order in which they ask."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: set[Future[None]] = set()
        self._waiting: deque[Future[None]] = deque()

    def ask(self) -> Future[None]:
        """Yield this to wait for a slot, and then hand it to `release`, whether or not the wait has ended."""
        self._waiting.append(turn := Future[None]())
        self._grant()
        return turn

    def release(self, turn: Future[None]) -> None:
        """Give the slot back, or leave the queue."""
        turn.cancel()
        self._holders.discard(turn)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._holders) < self._count:
            if not (turn := self._waiting.popleft()).cancelled():
                self._holders.add(turn)
                turn.set_result(None)


class Calls:
    """The calls of the user's code that episodes wait for. A reset that uses `random` needs all others to rest."""

    def __init__(self) -> None:
        self.turns = Slots(1)  # at being alone
        self.under_way: set[Future[Any]] = set()
        self.pause: Future[None] | None = None  # until this is done, only the one whose turn it is may call


calls = Calls()  # one for the process, as the global generators are
