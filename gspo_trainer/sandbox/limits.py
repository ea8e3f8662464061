"""How much a sandboxed program may use, and how its run ended."""

from typing import NamedTuple

FILE_BYTES = 16 << 20  # for each file, and each of the two output streams
SCRATCH_BYTES = 64 << 20
SCRATCH_FILES = 256
OPEN_FILES = 32
THREADS = 64
PAIR_FACTOR = 6  # a program and its tests may together compute for this many times the limit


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
