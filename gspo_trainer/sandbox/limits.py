"""How much a sandboxed program may use, and the watch from outside over the limits that the kernel does not keep."""

import os
import select
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILE_BYTES = 16 << 20  # for each file, and each of the two output streams
SCRATCH_BYTES = 64 << 20
SCRATCH_FILES = 256
OPEN_FILES = 32
THREADS = 64
PAIR_FACTOR = 6  # a program and its tests may together compute for this many times the limit
TICK_SECONDS = 0.02
CLOCK_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Places in /proc/PID/stat, after the process's name.
STATE, USER_TIME, SYSTEM_TIME, THREAD_COUNT = 0, 11, 12, 17


class Limits(NamedTuple):
    """The limits that a user can set."""

    seconds: float
    memory_mb: int


class Ending(NamedTuple):
    """What is left of a run. With tests, the streams and the status are the tests' and not the program's."""

    stdout: str
    stderr: str
    status: int
    exceeded: str | None  # "time", "threads" or "files", if it was stopped for that


def watch(pids: Sequence[int], folders: Sequence[str], seconds: float, control: int) -> str | None:
    """Wait until the first process ends, the trainer closes `control`, or a limit is exceeded. Return that limit.

    A job's time is what it computes plus what it sleeps. Waiting for a busy machine's cores does not count.
    """
    processes = [Path(f"/proc/{pid}") for pid in pids]
    slept = 0.0
    with open(os.pidfd_open(pids[0]), "rb") as ending:
        while not select.select([ending.fileno(), control], [], [], TICK_SECONDS)[0]:
            # Several looks, since two processes that take turns can each be seen waiting for the other.
            if not any(map(_wants_to_run, processes * 4)):
                slept += TICK_SECONDS
            if exceeded := _exceeded(processes, folders, seconds - slept):
                return exceeded
    return _exceeded(processes, folders, seconds - slept)


def _exceeded(processes: Sequence[Path], folders: Sequence[str], seconds: float) -> str | None:
    """The limit that the job is over, if any. Its processes must not have been reaped."""
    stats = list(map(_stat, processes))
    *tests, program = ((int(stat[USER_TIME]) + int(stat[SYSTEM_TIME])) / CLOCK_TICKS_PER_SECOND for stat in stats)
    # A call costs both processes about the same to send and to read, and that is not the program's doing.
    if max(program - sum(tests), (program + sum(tests)) / PAIR_FACTOR) > seconds:
        return "time"
    if any(int(stat[THREAD_COUNT]) > THREADS for stat in stats):
        return "threads"
    if any(map(_is_overfull, folders)):
        return "files"
    return None


def _stat(process: Path) -> list[bytes]:
    return (process / "stat").read_bytes().rpartition(b")")[2].split()


def _wants_to_run(process: Path) -> bool:
    for thread in (process / "task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            if _stat(thread)[STATE] in (b"R", b"D"):
                return True
    return False


def _is_overfull(folder: str) -> bool:
    size = 0
    with os.scandir(folder) as entries:
        for count, entry in enumerate(entries):
            with suppress(FileNotFoundError):
                size += entry.stat().st_size
            if count >= SCRATCH_FILES or size > SCRATCH_BYTES:
                return True
    return False
