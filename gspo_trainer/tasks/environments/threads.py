"""Runs the user's code away from the thread that samples, so that neither waits for the other."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from gspo_trainer.errors import EpisodeFailed
from gspo_trainer.tasks.user_code import users_traceback

T = TypeVar("T")


class Late(Exception):
    """Takes the place of an error when a call has passed its deadline."""


class Outcome(NamedTuple):
    """How a call of the user's code ended."""

    value: Any
    error: BaseException | None
    seconds: float

    def required(self, caller: str) -> Any:
        """The value of a call that the run cannot do without."""
        if isinstance(self.error, Late):
            raise EpisodeFailed(f"{caller} did not return within rollout.environment_timeout={self.seconds:g} seconds.")
        if self.error is not None:
            raise EpisodeFailed(f"{caller} raised:\n{users_traceback(self.error)}")
        return self.value


class BackgroundLoop:
    """An event loop on a thread of its own, which starts on first use."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start the coroutine on the loop, from any other thread."""
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_until_stopped, args=[self._loop], daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancel whatever still runs, without waiting for it."""
        loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(loop.stop)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on the way out, it cancels the tasks and closes the loop
        loop.run_forever()


class UserThread:
    """Makes calls one after another on one thread, since objects such as a SQLite connection are bound to theirs.

    Async code goes on to `loop`, which is the same for all of it, since async clients are bound to theirs.
    """

    def __init__(self, loop: BackgroundLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None
        self._newest_call_ended = threading.Event()
        self._newest_call_ended.set()
        self._left_one_behind = False

    @property
    def may_be_stuck(self) -> bool:
        """Whether a call that nobody waits for any more may still be running."""
        return self._left_one_behind or not self._newest_call_ended.is_set()

    def call(self, function: Callable[[], Any], seconds: float | None) -> Future[Outcome]:
        """Start a call. At the deadline an async one is cancelled. Any other cannot be, so it is left behind."""
        if not self._newest_call_ended.is_set():
            self._left_one_behind = True
            self.stop()
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_work_through, args=[self._jobs], daemon=True).start()
        future: Future[Outcome] = Future()
        ended = self._newest_call_ended = threading.Event()

        def job() -> None:
            if seconds is not None:
                _settle_when_late(future, seconds)
            outcome = self._outcome_of(function, future)
            ended.set()
            _settle(future, outcome)

        self._jobs.put(job)
        return future

    def stop(self) -> None:
        """Let the thread end after its current call."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _outcome_of(self, function: Callable[[], Any], future: Future[Outcome]) -> Outcome:
        start = time.monotonic()
        value, error = None, None
        try:
            value = function()
            if inspect.isawaitable(value):
                running = self._loop.run(_caught(value))
                future.add_done_callback(lambda _: running.cancel())
                value, error = running.result()
        except BaseException as raised:
            error = raised
        return Outcome(value, error, time.monotonic() - start)


async def _caught(pending: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A `SystemExit` that left a task would stop the loop."""
    try:
        return await pending, None
    except BaseException as error:
        return None, error


def _work_through(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()


def _settle_when_late(future: Future[Outcome], seconds: float) -> None:
    late = Outcome(None, Late(f"No result within {seconds:g} seconds."), seconds)
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _settle, [future, late])
    timer.daemon = True
    timer.start()
    future.add_done_callback(lambda _: timer.cancel())


def _settle(future: Future[Outcome], outcome: Outcome) -> None:
    with suppress(InvalidStateError):  # the call and its deadline race, and the first wins
        future.set_result(outcome)
