"""Locks that end with their holder, on whichever machine it dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Yields False where the file system has no locks. Raises `filelock.Timeout` instead of blocking.

    There filelock would fall back to a marker file, which outlives a killed job and stops it on any other machine.
    """
    lock = FileLock(path, blocking=blocking, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()
