"""Makes a thread let go of the GIL in the middle of one long C call, such as `9**9**9` or a regex that backtracks.

No other thread runs during such a call. The call does check for signals, but only on the thread whose id is in
CPython's `_PyRuntime.main_thread`. So a small process, which runs this file, listens to the trainer's heartbeat. When
that stops, it writes the busy thread's id there and sends a signal, whose handler puts the id back and sleeps.
"""

import ctypes
import os
import select
import signal
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

NEWEST_PYTHON = (3, 13)  # that this was tried on. A private field is not written on a guess
GIVE_WAY = signal.SIGCONT  # harmless without a handler, as while Python shuts down
BEAT_SECONDS, STALL_SECONDS, PAUSE_SECONDS = 0.05, 0.2, 0.4
MESSAGE = struct.Struct("LL")  # a thread's id in Python and in the system; zeros for a heartbeat
_pausing = threading.RLock()  # one after another, or several such threads would leave no time between them


def watch(thread: threading.Thread) -> None:
    """Have the thread give way whenever it holds the GIL for long. This needs Linux, and a run on the main thread."""
    if sys.version_info[:2] > NEWEST_PYTHON:
        return
    with suppress(OSError, ValueError):  # there is no /proc, or no such field, or no handler can be set from here
        _send(_monitor(), thread.ident, thread.native_id)


def restore_main_thread() -> None:
    """Give signals back to the real main thread, if the monitor may have taken them."""
    if _monitor.cache_info().currsize:
        _main_thread_field().value = threading.main_thread().ident or 0


@cache
def _main_thread_field() -> ctypes.c_ulong:
    """Its place differs between versions of Python."""
    words = (ctypes.c_ulong * 256).in_dll(ctypes.pythonapi, "_PyRuntime")
    return ctypes.c_ulong.from_buffer(words, list(words).index(threading.main_thread().ident) * struct.calcsize("L"))


@cache
def _monitor() -> subprocess.Popen[bytes]:
    """It ends with this process."""
    arguments = os.getpid(), ctypes.addressof(_main_thread_field()), threading.get_ident()
    command = [sys.executable, "-I", "-S", __file__, *map(str, arguments)]
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        signal.signal(GIVE_WAY, _give_way)
        monitor = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=memory, stderr=subprocess.DEVNULL)
    threading.Thread(target=_beat, args=[monitor], daemon=True).start()
    return monitor


def _send(monitor: subprocess.Popen[bytes], ident: int | None, native_id: int | None) -> None:
    assert monitor.stdin
    monitor.stdin.write(MESSAGE.pack(ident, native_id))


def _beat(monitor: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        while True:
            _send(monitor, 0, 0)
            time.sleep(BEAT_SECONDS)


def _give_way(number: int, frame: Any) -> None:
    restore_main_thread()
    if threading.current_thread() is not threading.main_thread():
        with _pausing:
            time.sleep(PAUSE_SECONDS)


def _run_monitor(trainer: int, address: int, main_ident: int) -> None:
    """Standard input has the messages, and standard output is the trainer's memory."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer needs it to act on these
        signal.signal(number, signal.SIG_IGN)
    threads: dict[int, int] = {}
    while True:
        if select.select([0], [], [], STALL_SECONDS)[0]:
            if not (messages := os.read(0, 256 * MESSAGE.size)):
                return
            threads.update(MESSAGE.iter_unpack(messages))
            continue
        for ident, native_id in threads.items():
            with suppress(OSError):  # the thread has ended
                if Path(f"/proc/{trainer}/task/{native_id}/stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                    os.pwrite(1, struct.pack("L", ident), address)
                    os.kill(trainer, GIVE_WAY)
                    has_given_way = select.select([0], [], [], BEAT_SECONDS)[0]
                    os.pwrite(1, struct.pack("L", main_ident), address)
                    if has_given_way:
                        break


if __name__ == "__main__":
    _run_monitor(*map(int, sys.argv[1:]))
