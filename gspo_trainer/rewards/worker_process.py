"""What runs inside a reward worker: a server for calls, and a guard that ends it.

The guard is a process and not a thread, because a stuck reward may hold the interpreter lock. It kills the
server's whole process group, and so whatever the reward started, when the trainer asks or dies.
"""

import asyncio
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from gspo_trainer.rewards.calls import load_reward, run_calls


def main(socket: int) -> None:
    """Fork into the server and its guard. `socket` is the file descriptor of the connection to the trainer."""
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
    functions = {}
    for entry in entries:
        function, _ = load_reward(entry)  # the calls bring their `args` with them
        functions[entry.name] = function
    loop = asyncio.new_event_loop()
    connection.send(None)  # tells the trainer that loading is done
    while True:
        name, calls = connection.recv()
        run_calls(functions[name], calls, config, loop, lambda number, outcome: connection.send((number, outcome)))
