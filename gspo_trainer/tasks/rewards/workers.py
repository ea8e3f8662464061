"""Per-response rewards in worker processes: a process is the only thing that a deadline can really end."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.rewards.calls import Calls, Raised, overdue
from gspo_trainer.tasks.rewards.loading import Unscored

ASYNC_GRACE_SECONDS = 1.0  # lets a worker's own cancellation come first, which spares the other calls
# A new interpreter: a fork inherits CUDA and OpenMP in a broken state, and `multiprocessing` imports the
# trainer's main module again.
LAUNCH = (
    "import sys; socket, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from gspo_trainer.tasks.rewards.worker_process import main; main(int(socket))"
)


class _Worker:
    def __init__(self, entries: Sequence[RewardEntry], config: ScoringConfig) -> None:
        self.connection, far_end = Pipe()
        with far_end:
            command = [sys.executable, "-u", "-c", LAUNCH, str(far_end.fileno()), *sys.path]
            # In a session of its own, so that Ctrl-C reaches only the trainer.
            self._guard = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[far_end.fileno()], start_new_session=True
            )
        self.send((entries, config))
        self.loaded = False
        self.calls: Calls = {}
        self.alone = True  # it was given a single call
        self.deadline = 0.0

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the next read finds that it died
            self.connection.send(message)

    def kill(self) -> None:
        self._guard.communicate(b"\n")
        self.connection.close()


class WorkerPool:
    def __init__(self, entries: Sequence[RewardEntry], size: int, config: ScoringConfig) -> None:
        self._settings = (entries, config)
        self._timeout = config.timeout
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
                    worker.send((name, worker.calls))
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
            raise UserError(
                "A reward could not be loaded in a worker process. scoring.workers=0 runs it in the trainer."
            )
        self._workers.append(_Worker(*self._settings))
        if worker.alone:
            results.update(dict.fromkeys(worker.calls, outcome))
        else:  # one of them blocked the event loop; alone, only that one will
            jobs.extend({number: arguments} for number, arguments in worker.calls.items())

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()
