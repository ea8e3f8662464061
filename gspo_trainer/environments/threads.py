"""Runs the user's code away from the thread that samples, so that neither waits for the other."""

import asyncio
import ctypes
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from gspo_trainer.environments.slots import calls
from gspo_trainer.errors import EpisodeFailed, Outage, Unreachable, UserError
from gspo_trainer.runtime import gil
from gspo_trainer.runtime.gpus import current_gpu
from gspo_trainer.types import Routine, waited
from gspo_trainer.user_code import users_traceback

T = TypeVar("T")
NO_THREAD = 1  # an id that no thread has
STACK_BYTES = 2 << 20  # with the usual 8 MB, 2,000 open episodes would take 16 GB of address space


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
        if isinstance(self.error, UserError):  # ours, with nothing in its traceback for the user
            raise self.error if isinstance(self.error, EpisodeFailed) else EpisodeFailed(str(self.error))
        if self.error is not None:
            failure = Outage if isinstance(self.error, OSError) else EpisodeFailed
            failure = Unreachable if isinstance(self.error, ConnectionRefusedError) else failure
            raise failure(f"{caller} raised:\n{users_traceback(self.error)}")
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
                loop = asyncio.new_event_loop()
                _start_thread(_run_until_stopped, loop)
                self._loop = loop
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancel whatever still runs, without waiting for it."""
        loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(loop.stop)


def slept(seconds: float) -> Future[None]:
    """For a routine to wait on."""
    return _deadlines.run(asyncio.sleep(seconds))


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_default_executor(ThreadPoolExecutor(initializer=_prepare_pool_thread, initargs=(current_gpu(),)))
    with asyncio.Runner(loop_factory=lambda: loop):  # on the way out, it cancels the tasks and closes the loop
        loop.run_forever()


def _prepare_pool_thread(gpu: int) -> None:
    gil.watch(threading.current_thread())
    torch.cuda.set_device(gpu)


_deadlines = BackgroundLoop()  # not the user's loop, which a tool may block


class HeldOpen:
    """Keeps an async context open in a task of its own, since many must be left by the task that entered them."""

    def __init__(self, context: AbstractAsyncContextManager[Any]) -> None:
        self._entered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._leave = asyncio.Event()
        self._task = asyncio.create_task(self._hold(context))

    async def value(self) -> Any:
        """What entering it gave."""
        return await asyncio.shield(self._entered)

    async def close(self) -> None:
        """Leave it."""
        self._leave.set()
        if not self._entered.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold(self, context: AbstractAsyncContextManager[Any]) -> None:
        try:
            async with context as value:
                self._entered.set_result(value)
                await self._leave.wait()
        except (Exception, asyncio.CancelledError) as error:  # a later one shows in the calls that then fail
            if not self._entered.done():
                self._entered.set_exception(error if isinstance(error, Exception) else ConnectionAbortedError())


class UserThread:
    """Makes calls one after another on one thread, since objects such as a SQLite connection are bound to theirs.

    Async code goes on to `loop`, which is the same for all of it, since async clients are bound to theirs.
    """

    def __init__(self, loop: BackgroundLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[Callable[[], None] | None] | None = None
        self._newest_call_ended = threading.Event()
        self._newest_call_ended.set()
        self._had_a_late_call = False

    @property
    def may_be_stuck(self) -> bool:
        """Whether a call that nobody waits for any more may still be running, or has left its work half done."""
        return self._had_a_late_call or not self._newest_call_ended.is_set()

    def run(self, function: Callable[[], Any], seconds: float | None, is_alone: bool = False) -> Routine[Outcome]:
        """Make a call and wait for it. If the episode is given up meanwhile, so is the call."""
        while calls.pause and not is_alone:
            yield calls.pause
        future = self.call(function, seconds)
        calls.under_way.add(future)
        try:
            outcome = yield from waited(future)
        finally:
            calls.under_way.remove(future)
            future.cancel()
        self._had_a_late_call |= isinstance(outcome.error, Late)
        return outcome

    def call(self, function: Callable[[], Any], seconds: float | None) -> Future[Outcome]:
        """Start a call. At the deadline, or if the future is cancelled, the call is stopped as far as it can be."""
        if not self._newest_call_ended.is_set():
            self.stop()
        future: Future[Outcome] = Future()
        try:
            if seconds is not None:
                _settle_when_late(future, seconds)
            if self._jobs is None:
                jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
                _start_thread(_work_through, jobs)
                self._jobs = jobs
        except EpisodeFailed as error:
            _settle(future, Outcome(None, error, 0))
            return future
        ended = self._newest_call_ended = threading.Event()

        def job() -> None:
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
        thread = ctypes.c_ulong(threading.get_ident())
        try:
            try:
                future.add_done_callback(lambda _: _raise_in(thread))
                value = function()
            finally:
                thread.value = NO_THREAD  # what follows holds locks, which an exception from outside could leak
            if inspect.isawaitable(value):
                value, error = self._loop.run(_caught(value, future)).result()
        except BaseException as raised:
            error = raised
        return Outcome(value, error, time.monotonic() - start)


async def _caught(pending: Awaitable[Any], future: Future[Outcome]) -> tuple[Any, BaseException | None]:
    """A `SystemExit` that left a task would stop the loop."""
    try:
        future.add_done_callback(partial(_stop_task, asyncio.current_task(), threading.get_ident()))
        return await pending, None
    except BaseException as error:
        return None, error


def _stop_task(task: Any, thread: int, _: Future[Outcome]) -> None:
    if not task.done():
        if asyncio.current_task(task.get_loop()) is task:  # it blocks the loop, so cancelling cannot reach it
            _raise_in(ctypes.c_ulong(thread))
        task.get_loop().call_soon_threadsafe(task.cancel)


def _raise_in(thread: ctypes.c_ulong) -> None:
    """Raise `SystemExit` there, which `except Exception` lets through. A wait in C code ends first."""
    gil.restore_main_thread()  # the thread may not get to do that
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))


def _start_thread(target: Callable[[T], None], argument: T) -> None:
    thread = threading.Thread(target=_run_on_gpu, args=[current_gpu(), target, argument], daemon=True)
    chosen = threading.stack_size()
    threading.stack_size(chosen or STACK_BYTES)
    try:
        thread.start()
    except RuntimeError:
        raise EpisodeFailed(
            f"The system refuses to start more than {threading.active_count()} threads, and each open episode needs "
            "one. Set rollout.max_episodes, or raise the limits on memory and processes (ulimit)."
        ) from None
    finally:
        threading.stack_size(chosen)
    gil.watch(thread)


def _run_on_gpu(gpu: int, target: Callable[[T], None], argument: T) -> None:
    torch.cuda.set_device(gpu)  # so that the user's "cuda" is the rank's GPU
    target(argument)


def _work_through(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()


def _settle_when_late(future: Future[Outcome], seconds: float) -> None:
    late = Outcome(None, Late(f"No result within {seconds:g} seconds."), seconds)
    timer = slept(seconds)
    timer.add_done_callback(lambda _: _settle(future, late))
    future.add_done_callback(lambda _: timer.cancel())


def _settle(future: Future[Outcome], outcome: Outcome) -> None:
    with suppress(InvalidStateError):  # the call and its deadline race, and the first wins
        future.set_result(outcome)
