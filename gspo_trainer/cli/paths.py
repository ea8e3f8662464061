"""Makes the paths in a config absolute, so that the saved config works from anywhere."""

import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gspo_trainer.config.schema import CODE_KEYS
from gspo_trainer.config.validation import escaped

PATH_KEYS = {"model": ("name", "adapter"), "data": ("path", "eval_path")}


def anchor_paths(settings: dict[str, Any], folders: Sequence[Path], resolved: bool) -> None:
    """Make each path in `settings` absolute, if it exists in one of the folders. The first folder wins.

    Until the settings are `resolved`, a `${` in the name of a folder has to be escaped.
    """

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(anchored, value))
        path = _find(value, folders) if isinstance(value, str) and value else None
        if path is None:
            return value
        return path if resolved else escaped(path)

    for section, names in PATH_KEYS.items():
        values = settings.get(section)
        for name in names:
            if isinstance(values, dict) and name in values:
                values[name] = anchored(values[name])
    gspo = settings.get("gspo")
    for name in ("objective", "advantage"):
        if isinstance(gspo, dict) and name in gspo:
            gspo[name] = _anchored_code(gspo[name], anchored)
    for name in CODE_KEYS:
        if name in settings:
            settings[name] = _anchored_code(settings[name], anchored)
    tasks = settings.get("tasks")
    for task in tasks.values() if isinstance(tasks, dict) else []:
        if isinstance(task, dict):
            anchor_paths(task, folders, resolved)


def _find(value: str, folders: Sequence[Path]) -> str | None:
    """The absolute path or pattern. In a pattern, the folder's own name must match only itself."""
    for folder in folders:
        path = os.path.abspath(folder / os.path.expanduser(value))
        if os.path.exists(path):
            return path
        pattern = os.path.abspath(os.path.join(glob.escape(os.path.abspath(folder)), os.path.expanduser(value)))
        if any(glob.iglob(pattern, recursive=True)):
            return pattern
    return None


def _anchored_code(value: Any, anchored: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_anchored_code(entry, anchored) for entry in value]
    if isinstance(value, dict) and "fn" in value:
        args = value.get("args")
        if value["fn"] == "reward_model" and isinstance(args, dict) and "model" in args:
            args["model"] = anchored(args["model"])
        return value | {"fn": _anchored_code(value["fn"], anchored)}
    if isinstance(value, str) and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{anchored(file)}:{function}"
    return value
