"""Measures running programs from outside, for the limits that the kernel does not keep."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gspo_trainer.sandbox.limits import PAIR_FACTOR, SCRATCH_BYTES, SCRATCH_FILES, THREADS

TICK_SECONDS = 0.02
CLOCK_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Places in /proc/PID/stat, after the process's name.
STATE, USER_TIME, SYSTEM_TIME, THREAD_COUNT = 0, 11, 12, 17


class Watch:
    """A job's time is what it computes plus what it sleeps. Waiting for a busy machine's cores does not count."""

    def __init__(self, pids: Sequence[int], folders: Sequence[str], seconds: float) -> None:
        self._processes = [Path(f"/proc/{pid}") for pid in pids]
        self._folders = folders
        self._seconds = seconds
        self._slept = 0.0

    def note_tick(self) -> None:
        """Call this after every `TICK_SECONDS` that the job has run."""
        # Several looks, since two processes that take turns can each be seen waiting for the other.
        if not any(map(_wants_to_run, self._processes * 4)):
            self._slept += TICK_SECONDS

    def exceeded(self) -> str | None:
        """The limit that the job is over, if any. Its processes must not have been reaped."""
        stats = list(map(_stat, self._processes))
        *tests, program = ((int(stat[USER_TIME]) + int(stat[SYSTEM_TIME])) / CLOCK_TICKS_PER_SECOND for stat in stats)
        # A call costs both processes about the same to send and to read, and that is not the program's doing.
        if max(program - sum(tests), (program + sum(tests)) / PAIR_FACTOR) + self._slept > self._seconds:
            return "time"
        if any(int(stat[THREAD_COUNT]) > THREADS for stat in stats):
            return "threads"
        if any(map(_is_overfull, self._folders)):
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
