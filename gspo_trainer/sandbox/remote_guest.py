"""What a SandboxFusion server is given to run, beside the modules that it imports."""

import ctypes
import json
import os
import socket
import sys
from typing import Any

from gspo_trainer.sandbox import program, tester

PR_SET_DUMPABLE = 4


def run_pair(code: str) -> None:
    """Fork the program, and only then read the tests from standard input."""
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # which closes this process's /proc entries to the program
    own_end, programs_end = socket.socketpair()
    child = os.fork()
    if not child:
        own_end.close()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        program.serve(code, _stream(programs_end))
        os._exit(0)
    programs_end.close()
    try:
        tester.run_tests(json.load(sys.stdin), _stream(own_end))
    finally:
        os.kill(child, 9)


def _stream(end: socket.socket) -> Any:
    return end.makefile("rwb")
