"""Runs per-response rewards in worker processes, because only a process can really be ended at a deadline.

A worker is a server for calls and a guard, which kills the server's whole process group when the trainer asks or dies.
The guard is a process and not a thread, because a stuck reward may hold the interpreter lock.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from gspo_trainer.config.rewards import RewardEntry
from gspo_trainer.config.schema import ScoringConfig
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.calls import Broken, Calls, Raised, load_reward, overdue, run_calls

LONGEST_WAIT_SECONDS = 3600  # at a time; the system call overflows on a very long one
ASYNC_GRACE_SECONDS = 1.0  # lets a worker's own cancellation come first, which spares the other calls
# A new interpreter: a fork inherits CUDA and OpenMP in a broken state, and `multiprocessing` imports the
# trainer's main module again.
LAUNCH = (
    "import sys; socket, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from gspo_trainer.rewards.workers import worker_main; worker_main(int(socket))"
)


class _Worker:
    """Controls one worker process, and knows which calls it has yet to answer."""

    def __init__(self, entries: Sequence[RewardEntry], config: ScoringConfig) -> None:
        environment = dict(os.environ)
        if "torch" in sys.modules:  # workers import this file too, and start faster without torch
            from gspo_trainer.runtime.gpus import own_gpu_first

            environment |= own_gpu_first()
        self.connection, far_end = Pipe()
        with far_end:
            command = [sys.executable, "-u", "-c", LAUNCH, str(far_end.fileno()), *sys.path]
            # In a session of its own, so that Ctrl-C reaches only the trainer.
            self._guard = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[far_end.fileno()], env=environment, start_new_session=True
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
        jobs = deque([dict(calls)] if is_async else [{number: calls[number]} for number in calls])
        allowance = self._config.timeout + (ASYNC_GRACE_SECONDS if is_async else 0)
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
        timeout = min(max(0, min(deadlines) - time.monotonic()), LONGEST_WAIT_SECONDS) if deadlines else None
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
            results.update(dict.fromkeys(worker.calls, outcome))
        else:  # one of them blocked the event loop; run one by one, only that one will fail
            jobs.extend({number: arguments} for number, arguments in worker.calls.items())


def worker_main(socket: int) -> None:
    """Inside a worker: fork into the server and its guard. `socket` is the connection to the trainer."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process; the trainer decides
    os.set_inheritable(socket, False)
    server = os.fork()
    if server:
        os.close(socket)
        _guard(server)
        return
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        # A reward must still be able to terminate its own children.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        with suppress(EOFError, ConnectionError):
            _serve(Connection(socket))
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # without waiting for the reward's threads


def _guard(server: int) -> None:
    """Wait until the trainer writes to stdin or dies, then kill the server and all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.setpgid(server, server)  # here too: the request to kill may come before the server has run
    os.read(sys.stdin.fileno(), 1)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(server, signal.SIGKILL)
    os.kill(server, signal.SIGKILL)  # in case the reward left the group
    os.waitpid(server, 0)


def _serve(connection: Connection) -> None:
    """Load the rewards, then make the calls that arrive and send back each `(number, outcome)`."""
    entries, config = connection.recv()
    functions = {entry.name: load_reward(entry)[0] for entry in entries}  # the calls bring their `args` with them
    loop = asyncio.new_event_loop()
    connection.send(None)  # tells the trainer that loading is done
    while True:
        name, calls = connection.recv()
        run_calls(functions[name], calls, config, loop, lambda number, outcome: connection.send((number, outcome)))
