"""How much of the host's memory a rank may take."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def host_bytes_per_rank(root: Path = Path("/")) -> int:
    """An equal share of what is available, within any limit that a container or Slurm has set by a cgroup."""
    limits = [psutil.virtual_memory().available]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # in version 1, and in version 2
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(Path(root, "sys/fs/cgroup", controller, *folder.parts[1:], name).read_text()))
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
