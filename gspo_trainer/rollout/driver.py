"""Runs many episodes at once over one engine. One that waits for a tool or for its turn holds up no other.

An episode is a generator that yields the future it waits for. All of them run on the thread that polls the engine, so
the tokenizer needs no lock, an error keeps its traceback, and episodes that wait for nothing else batch the same way
every time.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from gspo_trainer.runtime.signals import StopRequest
from gspo_trainer.types import Advance, Engine, ModelInput, Request, Response, Routine, SamplingParams

T = TypeVar("T")
IDLE_SECONDS = 0.05  # between two looks at the signals and at the other ranks, while every episode waits


class EndedTurn(NamedTuple):
    """What the engine gives back for a turn."""

    sequence: int
    response: Response  # all that follows the sequence's prompt


class _Cohort(NamedTuple):
    """Sequences that start alike are submitted together, so that their prompt is computed once."""

    group: int
    prompt: ModelInput
    sampling: SamplingParams


class TurnQueue:
    """The engine's turns, as futures."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.resets = 0  # under way. New sequences wait for them, so that a group's prompt is computed once
        self._unsent: defaultdict[_Cohort, list[tuple[int, Future[EndedTurn]]]] = defaultdict(list)
        self._newest: dict[int, Future[EndedTurn]] = {}  # for each sequence that the engine holds

    def start(self, group: int, prompt: ModelInput, seed: int, sampling: SamplingParams) -> Future[EndedTurn]:
        """The first turn of a new sequence."""
        turn: Future[EndedTurn] = Future()
        self._unsent[_Cohort(group, prompt, sampling)].append((seed, turn))
        return turn

    def extend(self, sequence: int, supplied: list[int]) -> Future[EndedTurn]:
        """The next turn of a sequence, after tokens that the model did not sample."""
        self.engine.extend(sequence, supplied)
        self._newest[sequence] = Future()
        return self._newest[sequence]

    def release(self, sequence: int) -> None:
        """Free a sequence's cache."""
        del self._newest[sequence]
        self.engine.release(sequence)

    def give_up(self) -> None:
        """After a failure on this rank, drop its sequences. It polls on, for the ranks that share its engine."""
        self._unsent.clear()
        for sequence in list(self._newest):
            self.release(sequence)
        while self.work() or self.engine.anyone_expects_work(False):
            pass

    def work(self) -> bool:
        """Let the engine do a little, and return whether it had anything to do."""
        for cohort in [] if self.resets else list(self._unsent):
            members = self._unsent.pop(cohort)
            request = Request(cohort.prompt, [seed for seed, _ in members])
            sequences = self.engine.submit(request, cohort.sampling)
            self._newest.update(zip(sequences, (turn for _, turn in members), strict=True))
        ended = self.engine.poll()
        if ended is None:
            return False
        for sequence, response in ended.items():
            self._newest[sequence].set_result(EndedTurn(sequence, response))
        return True


def run_alone(routine: Routine[T], stop: StopRequest) -> T:
    """The result of a routine that takes no turn. A signal ends the wait."""
    with closing(routine):
        while True:
            try:
                awaited = next(routine)
            except StopIteration as end:
                return end.value
            while wait([awaited], IDLE_SECONDS).not_done:
                stop.honour()


def run_all(routines: Sequence[Routine[T]], turns: TurnQueue, advance: Advance, stop: StopRequest) -> list[T]:
    """The result of each routine. Ranks that share an engine call this together."""
    results: dict[int, T] = {}
    ready: SimpleQueue[int] = SimpleQueue()  # any thread may add to it
    for number in range(len(routines)):
        ready.put(number)
    try:
        while True:
            stop.honour()
            if ready.empty():
                if turns.work():
                    continue
                if not turns.engine.anyone_expects_work(len(results) < len(routines)):
                    return [results[number] for number in range(len(routines))]
            try:
                number = ready.get(timeout=IDLE_SECONDS)
            except Empty:
                continue
            try:
                next(routines[number]).add_done_callback(partial(lambda waiter, _: ready.put(waiter), number))
            except StopIteration as end:
                results[number] = end.value
                advance(1)
    finally:
        for routine in routines:
            routine.close()
