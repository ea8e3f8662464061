"""Runs many episodes at once over one engine. One that waits for a tool or for its turn holds up no other.

An episode is a generator that yields the future it waits for. All of them run on the thread that polls the engine, so
the tokenizer needs no lock, an error keeps its traceback, and episodes that wait for nothing else batch the same way
every time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from gspo_trainer.errors import UserError
from gspo_trainer.runtime.signals import Interrupted, StoppedAtOnce
from gspo_trainer.types import Advance, Engine, Play, Request, Response, Sampling

T = TypeVar("T")
IDLE_SECONDS = 0.05  # between two looks at the signals and at the other ranks, while every episode waits


class Taken(NamedTuple):
    """A turn that has ended."""

    sequence: int
    response: Response  # all that follows the sequence's prompt


class _Cohort(NamedTuple):
    """Sequences that start alike are submitted together, so that their prompt is computed once."""

    group: int
    prompt_ids: tuple[int, ...]
    sampling: Sampling


class Turns:
    """The engine's turns, as futures."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._unsent: defaultdict[_Cohort, list[tuple[int, Future[Taken]]]] = defaultdict(list)
        self._newest: dict[int, Future[Taken]] = {}  # for each sequence that the engine holds

    def start(self, group: int, prompt_ids: list[int], seed: int, sampling: Sampling) -> Future[Taken]:
        """The first turn of a new sequence."""
        turn: Future[Taken] = Future()
        self._unsent[_Cohort(group, tuple(prompt_ids), sampling)].append((seed, turn))
        return turn

    def extend(self, sequence: int, supplied: list[int]) -> Future[Taken]:
        """The next turn of a sequence, after tokens that the model did not sample."""
        self.engine.extend(sequence, supplied)
        self._newest[sequence] = Future()
        return self._newest[sequence]

    def release(self, sequence: int) -> None:
        """Free a sequence's cache."""
        del self._newest[sequence]
        self.engine.release(sequence)

    @contextmanager
    def given_up_on_failure(self) -> Iterator[None]:
        """If this rank fails in the block, drop its sequences. It polls on, for the ranks that share its engine."""
        try:
            yield
        except StoppedAtOnce:
            raise
        except (Interrupted, UserError):
            self._unsent.clear()
            for sequence in list(self._newest):
                self.release(sequence)
            while self.work() or self.engine.anyone_expects_work(False):
                pass
            raise

    def work(self) -> bool:
        """Let the engine do a little, and return whether it had anything to do."""
        for cohort, members in self._unsent.items():
            request = Request(list(cohort.prompt_ids), [seed for seed, _ in members])
            sequences = self.engine.submit(request, cohort.sampling)
            self._newest.update(zip(sequences, (turn for _, turn in members), strict=True))
        self._unsent.clear()
        ended = self.engine.poll()
        if ended is None:
            return False
        for sequence, response in ended.items():
            self._newest[sequence].set_result(Taken(sequence, response))
        return True


def play_alone(play: Play[T], on_finished: Advance) -> T:
    """The result of a play that takes no turn. While it waits, `on_finished` hears of no progress, and may raise."""
    with closing(play):
        while True:
            try:
                awaited = next(play)
            except StopIteration as end:
                return end.value
            while wait([awaited], IDLE_SECONDS).not_done:
                on_finished(0)


def play_all(plays: Sequence[Play[T]], turns: Turns, at_once: int, on_finished: Advance) -> list[T]:
    """The result of each play, with at most `at_once` under way. Ranks that share an engine call this together.

    `on_finished` is called often, with the number of plays that have just ended. It may raise `Interrupted`.
    """
    try:
        return _Driver(plays, at_once, on_finished).run(turns)
    finally:
        for play in plays:
            play.close()


class _Driver(Generic[T]):
    def __init__(self, plays: Sequence[Play[T]], at_once: int, on_finished: Advance) -> None:
        self._plays = plays
        self._on_finished = on_finished
        self._results: dict[int, T] = {}
        self._unstarted = iter(range(len(plays)))
        self._ready: SimpleQueue[int] = SimpleQueue()  # any thread may add to it
        self._start(at_once)

    def run(self, turns: Turns) -> list[T]:
        while True:
            while not self._ready.empty():
                self._resume(self._ready.get())
            self._on_finished(0)
            if turns.work():
                continue
            if not turns.engine.anyone_expects_work(len(self._results) < len(self._plays)):
                return [self._results[number] for number in range(len(self._plays))]
            with suppress(Empty):
                self._resume(self._ready.get(timeout=IDLE_SECONDS))

    def _start(self, count: int) -> None:
        for number in islice(self._unstarted, count):
            self._ready.put(number)

    def _resume(self, number: int) -> None:
        try:
            awaited = next(self._plays[number])
        except StopIteration as end:
            self._results[number] = end.value
            self._start(1)
            self._on_finished(1)
        else:
            awaited.add_done_callback(lambda _: self._ready.put(number))
