"""Finds the rewards and the tasks among the names of metrics, so that each can have a curve of its own."""

from collections.abc import Collection


def reward_names(metrics: Collection[str], prefix: str = "") -> list[str]:
    """Those under the prefix, without the further figures that they report. One alone is the total, and is left out."""
    start = f"{prefix}rewards/"
    names = [name.removeprefix(start) for name in metrics if name.startswith(start)]
    names = [name for name in names if "/" not in name]
    return names if len(names) > 1 else []


def split_names(metrics: Collection[str], section: str) -> list[str]:
    """The tasks and the data sources under `task` or `eval`."""
    names = []
    for name in metrics:
        stem = name.removesuffix("/prompts")
        if name.startswith(f"{section}/") and stem != name and f"{stem}/reward" in metrics:
            names.append(stem.removeprefix(f"{section}/"))
    return names
