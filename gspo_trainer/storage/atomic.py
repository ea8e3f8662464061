"""Writing files so that a crash leaves all of a file or none of it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

PARTIAL = ".partial"


def flush_to_disk(path: Path) -> None:
    """Wait until a file, or the list of a folder's entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """The name under which something is written until it is whole."""
    return path.with_name(path.name + PARTIAL)


def publish(path: Path) -> None:
    """Give a finished file or folder its real name. Even after a power cut, that name holds all of it or nothing."""
    partial = partial_path(path)
    for written in [*partial.rglob("*"), partial]:
        flush_to_disk(written)
    partial.replace(path)
    flush_to_disk(path.parent)


def write_atomically(path: Path, text: str) -> None:
    """Replace a text file in one go."""
    partial_path(path).write_text(text, encoding="utf-8")
    publish(path)


def copy_checkpoint(source: Path, target: Path) -> None:
    """The copy shares the files of tensors where it can, and then takes no room."""
    shutil.copytree(source, target, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    """Files of tensors are never written twice, so two folders on one disk can share them."""
    if source.endswith(".safetensors"):
        with suppress(OSError):  # another disk, or one without links
            return os.link(source, target)
    shutil.copyfile(source, target)
