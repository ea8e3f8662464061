"""Runs per-response rewards in worker processes, because only a process can really be ended at a deadline."""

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
from gspo_trainer.rewards.calls import Broken, Calls, Raised, overdue

LONGEST_WAIT_SECONDS = 3600  # at a time; the system call overflows on a very long one
ASYNC_GRACE_SECONDS = 1.0  # lets a worker's own cancellation come first, which spares the other calls
# A new interpreter: a fork inherits CUDA and OpenMP in a broken state, and `multiprocessing` imports the
# trainer's main module again.
LAUNCH = (
    "import sys; socket, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from gspo_trainer.rewards.worker_process import main; main(int(socket))"
)


class _Worker:
    """Controls one worker process, and knows which calls it has yet to answer."""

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
        self.single_call = True  # whether its job was one call, so that a failure can be blamed on that call
        self.deadline = 0.0

    def start_job(self, name: str, calls: Calls, allowance: float) -> None:
        """Hand over calls of the named reward. The first answer is due within `allowance` seconds."""
        self.calls = calls
        self.single_call = len(calls) == 1
        self.deadline = time.monotonic() + allowance
        self.send((name, calls))

    def send(self, message: Any) -> None:
        """Send a message, and ignore a broken connection."""
        with suppress(ConnectionError):  # the next read finds that it died
            self.connection.send(message)

    def kill(self) -> None:
        """End the process, and all that its reward started."""
        self._guard.communicate(b"\n")
        self.connection.close()


class WorkerPool:
    """Shares calls among worker processes, and replaces any worker that hangs or dies."""

    def __init__(self, entries: Sequence[RewardEntry], size: int, config: ScoringConfig) -> None:
        self._entries = entries
        self._config = config
        self._workers = [_Worker(entries, config) for _ in range(size)]

    def run(self, name: str, calls: Calls, is_async: bool) -> dict[int, Any]:
        """Make the calls of the named reward, and return each one's result, `Unscored` or `Raised`.

        Async calls share one worker's event loop; other calls go to one worker each. This returns at the first
        `Raised`, and the pool cannot be used after that.
        """
        allowance = self._config.timeout
        if is_async:
            jobs = deque([dict(calls)])
            allowance += ASYNC_GRACE_SECONDS
        else:
            jobs = deque(_single_call_jobs(calls))

        results: dict[int, Any] = {}
        while len(results) < len(calls):
            for worker in self._workers:
                if jobs and worker.loaded and not worker.calls:
                    worker.start_job(name, jobs.popleft(), allowance)

            readable = self._wait_for_message_or_deadline()
            for worker in list(self._workers):
                if worker.connection not in readable:
                    if worker.calls and time.monotonic() >= worker.deadline:
                        self._replace(worker, overdue(self._config.timeout), jobs, results)
                    continue
                try:
                    message = worker.connection.recv()
                except (EOFError, ConnectionError):
                    self._replace(worker, Broken("the reward's process died"), jobs, results)
                    continue

                worker.loaded = True
                worker.deadline = time.monotonic() + allowance
                if message is None:  # it only says that loading is done
                    continue
                number, outcome = message
                results[number] = outcome
                del worker.calls[number]
                if isinstance(outcome, Raised):
                    return results
        return results

    def close(self) -> None:
        """End every worker."""
        while self._workers:
            self._workers.pop().kill()

    def _wait_for_message_or_deadline(self) -> list[Any]:
        """Block until a worker has written or is overdue, and return the connections that can be read."""
        deadlines = [worker.deadline for worker in self._workers if worker.calls]
        timeout = None
        if deadlines:
            timeout = min(max(0, min(deadlines) - time.monotonic()), LONGEST_WAIT_SECONDS)
        return wait([worker.connection for worker in self._workers], timeout)

    def _replace(self, worker: _Worker, outcome: Broken, jobs: deque[Calls], results: dict[int, Any]) -> None:
        """Swap a failed worker for a new one. Its call gets `outcome`; if it had several, they are queued again."""
        worker.kill()
        self._workers.remove(worker)
        if not worker.loaded:
            raise UserError(
                "A reward could not be loaded in a worker process. scoring.workers=0 runs it in the trainer."
            )
        self._workers.append(_Worker(self._entries, self._config))
        if worker.single_call:
            for number in worker.calls:
                results[number] = outcome
        else:  # one of them blocked the event loop; run one by one, only that one will fail
            jobs.extend(_single_call_jobs(worker.calls))


def _single_call_jobs(calls: Calls) -> list[Calls]:
    return [{number: arguments} for number, arguments in calls.items()]
