"""Per-response rewards in worker processes: a process is the only thing that a deadline can really end.

Each worker leads its own process group, so that killing it also ends whatever the reward started.
"""

import asyncio
import inspect
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from gspo_trainer.config import RewardEntry
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.loading import Unscored, load_reward, users_traceback

Calls = dict[int, dict[str, Any]]  # keyword arguments, by the number of the response
ASYNC_GRACE_SECONDS = 1.0  # lets a worker's own cancellation come first, which spares the other calls


class Raised(NamedTuple):
    """In place of a score: the reward raised this."""

    traceback: str


def overdue(timeout: float) -> Unscored:
    return Unscored(f"no result within scoring.timeout={timeout:g} seconds")


async def run_calls(
    function: Callable[..., Any], calls: Calls, concurrency: int, timeout: float, report: Callable[[int, Any], None]
) -> None:
    slots = asyncio.Semaphore(concurrency)

    async def run(number: int) -> None:
        deadline = None
        async with slots:
            try:
                result = function(**calls[number])
                if inspect.isawaitable(result):
                    async with asyncio.timeout(timeout) as deadline:
                        result = await result
                report(number, result)
            except (Exception, SystemExit) as error:
                report(number, overdue(timeout) if deadline and deadline.expired() else Raised(users_traceback(error)))

    await asyncio.gather(*map(run, calls))


def _serve(connection: Connection, entries: Sequence[RewardEntry], concurrency: int, timeout: float) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process; the trainer decides
    threading.Thread(target=_die_with_parent, daemon=True).start()
    functions = {entry.name: load_reward(entry)[0] for entry in entries}
    connection.send(None)
    with asyncio.Runner() as runner, suppress(EOFError):
        while True:
            name, calls = connection.recv()
            runner.run(run_calls(functions[name], calls, concurrency, timeout, lambda *sent: connection.send(sent)))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)


class _Worker:
    def __init__(self, *settings: Any) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit CUDA and OpenMP in a broken state
        self.connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, *settings))
        self._process.start()
        far_end.close()
        self.loaded = False
        self.calls: Calls = {}
        self.alone = True  # it was given a single call
        self.deadline = 0.0

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid or 0, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.connection.close()


class WorkerPool:
    def __init__(self, entries: Sequence[RewardEntry], size: int, concurrency: int, timeout: float) -> None:
        self._settings = (entries, concurrency, timeout)
        self._timeout = timeout
        self._workers = [_Worker(*self._settings) for _ in range(size)]

    def run(self, name: str, calls: Calls, is_async: bool) -> dict[int, Any]:
        """Each call's result, `Unscored` or `Raised`. It returns at the first `Raised`; the pool is then spent.

        Async calls share one worker's event loop; other calls go one to a worker.
        """
        jobs = deque([dict(calls)] if is_async and calls else [{number: calls[number]} for number in calls])
        allowance = self._timeout + (ASYNC_GRACE_SECONDS if is_async else 0)
        results: dict[int, Any] = {}
        while len(results) < len(calls):
            for worker in self._workers:
                if jobs and worker.loaded and not worker.calls:
                    worker.calls = jobs.popleft()
                    worker.alone, worker.deadline = len(worker.calls) == 1, time.monotonic() + allowance
                    worker.connection.send((name, worker.calls))
            deadlines = [worker.deadline for worker in self._workers if worker.calls]
            patience = max(0, min(deadlines) - time.monotonic()) if deadlines else None
            readable = wait([worker.connection for worker in self._workers], patience)
            for worker in list(self._workers):
                if worker.connection not in readable:
                    if worker.calls and time.monotonic() >= worker.deadline:
                        self._replace(worker, overdue(self._timeout), jobs, results)
                    continue
                try:
                    message = worker.connection.recv()
                except (EOFError, ConnectionError):
                    self._replace(worker, Unscored("the reward's process died"), jobs, results)
                    continue
                worker.loaded, worker.deadline = True, time.monotonic() + allowance
                if message:
                    number, results[number] = message
                    del worker.calls[number]
                    if isinstance(results[number], Raised):
                        return results
        return results

    def _replace(self, worker: _Worker, outcome: Unscored, jobs: deque[Calls], results: dict[int, Any]) -> None:
        worker.kill()
        self._workers.remove(worker)
        if not worker.loaded:
            raise UserError("A reward could not be loaded in a worker process. scoring.workers=0 runs it in the trainer.")
        self._workers.append(_Worker(*self._settings))
        if worker.alone:
            results.update(dict.fromkeys(worker.calls, outcome))
        else:  # one of them blocked the event loop; alone, only that one will
            jobs.extend({number: arguments} for number, arguments in worker.calls.items())

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()
