"""The fork server: it forks each job's confined processes, watches them, and cleans up, also if the trainer dies.

A fork inherits its memory, so it reads no program and no test. It only hands on the files that hold them.
`local.py` starts it by this module's name.
"""

import atexit
import gc
import importlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import ExitStack
from typing import Any, NoReturn

from gspo_trainer.runtime.signals import SIGNALS
from gspo_trainer.sandbox import guest
from gspo_trainer.sandbox.limits import Limits, watch

# Each process gets its three standard streams, its request, and in a pair the connection to the other.
FILES_FROM_THE_TRAINER = 4
REQUEST, CONNECTION = 3, 4
MESSAGE_BYTES = 4096
PRELOADED = "bisect collections copy decimal fractions functools heapq itertools math re string typing"


def main(descriptor: int, temporary_folder: str) -> None:
    """Run the jobs that come over that socket, until it closes."""
    for number in SIGNALS:  # a scheduler signals every process; the trainer decides
        signal.signal(number, lambda *_: None)
    control = socket.socket(fileno=descriptor)
    try:
        from gspo_trainer.sandbox.confinement import Confinement

        confinement = Confinement()
    except Exception as error:
        control.send(json.dumps({"refused": f"{error!s:.500}"}).encode())
        return
    for name in PRELOADED.split():
        importlib.import_module(name)
    os.environ.clear()
    gc.freeze()  # so that a fork's collections, and its search for open streams, see only its own objects
    try:
        control.send(b"{}")
        while True:
            message, files, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 2 * FILES_FROM_THE_TRAINER)
            if not message:
                return
            result = _run_job(json.loads(message), files, confinement, temporary_folder, control)
            control.send(json.dumps(result).encode())
    except ConnectionError:  # the trainer has gone
        return


def _run_job(
    job: dict[str, Any], files: list[int], confinement: Any, temporary_folder: str, control: socket.socket
) -> dict[str, Any]:
    """The job is over when its first process ends."""
    limits = Limits(*job["limits"])
    streams = [files[:FILES_FROM_THE_TRAINER], files[FILES_FROM_THE_TRAINER:]]
    if len(job["roles"]) == 2:
        for own, end in zip(streams, socket.socketpair(), strict=True):
            own.append(end.detach())
    with ExitStack() as cleanup:
        folders, pids = [], []
        for role, own in zip(job["roles"], streams, strict=False):
            folders.append(cleanup.enter_context(tempfile.TemporaryDirectory("", "gspo-sandbox-", temporary_folder)))
            pids.append(os.fork() or _be_confined(role, own, confinement, folders[-1], limits))
        for file in streams[0] + streams[1]:
            os.close(file)
        try:
            exceeded = watch(pids, folders, limits.seconds, control.fileno())
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    return {"status": statuses[0], "exceeded": exceeded}


def _be_confined(role: str, files: list[int], confinement: Any, scratch: str, limits: Limits) -> NoReturn:
    status = 1
    try:
        spares = [os.dup2(file, 100 + place) for place, file in enumerate(files)]  # so that none is overwritten
        for place, file in enumerate(spares):
            os.dup2(file, place)
        confinement.enter(scratch, limits)
        os.closerange(len(files), 200)
        status = _run_role(role)
    except BaseException:
        traceback.print_exc(limit=0)
    finally:
        os._exit(status)


def _run_role(role: str) -> int:
    atexit._clear()  # the fork server's
    random.seed(0)
    with open(REQUEST, encoding="utf-8") as file:
        request = json.load(file)
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    if role == "script":
        return guest.run_script(request["code"], request["shows_last_value"])
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, CONNECTION)
    if role == "program":
        guest.serve_program(request["code"], connection)
    else:
        guest.run_tests(request, connection)
    return 0
