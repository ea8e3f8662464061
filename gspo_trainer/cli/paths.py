"""Makes the paths in a config absolute, so that the saved config works from anywhere."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

PATH_KEYS = {"model": ("name", "adapter"), "data": ("path", "eval_path")}


def anchor_paths(settings: dict[str, Any], folders: Sequence[Path]) -> None:
    """Make each path in `settings` absolute, if it exists in one of the folders. The first folder wins."""
    for section, names in PATH_KEYS.items():
        values = settings.get(section)
        for name in names:
            if isinstance(values, dict) and name in values:
                values[name] = _anchored(values[name], folders)
    if "rewards" in settings:
        settings["rewards"] = _anchored_reward(settings["rewards"], folders)


def _anchored(value: Any, folders: Sequence[Path]) -> Any:
    if not isinstance(value, str) or not value:
        return value
    for folder in folders:
        path = os.path.abspath(folder / os.path.expanduser(value))
        if os.path.exists(path) or any(glob.iglob(path, recursive=True)):
            return path
    return value


def _anchored_reward(reward: Any, folders: Sequence[Path]) -> Any:
    if isinstance(reward, list):
        return [_anchored_reward(entry, folders) for entry in reward]
    if isinstance(reward, dict) and "fn" in reward:
        args = reward.get("args")
        if reward["fn"] == "reward_model" and isinstance(args, dict) and "model" in args:
            args["model"] = _anchored(args["model"], folders)
        return reward | {"fn": _anchored_reward(reward["fn"], folders)}
    if isinstance(reward, str) and ".py:" in reward:
        file, _, function = reward.rpartition(":")
        return f"{_anchored(file, folders)}:{function}"
    return reward
