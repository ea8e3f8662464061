"""Overrides that reach into one entry of `rewards`, such as `rewards.1.weight=0.5` or `rewards.length.weight=0.5`."""

from dataclasses import fields
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from gspo_trainer.config.rewards import RewardEntry, reward_entries
from gspo_trainer.errors import UserError, suggestion

ENTRY_KEYS = [declared.name for declared in fields(RewardEntry)]


def open_rewards(config: DictConfig, key: str) -> str:
    """Prepare the rewards of the run or of a task for an override, and return the key that Hydra can set."""
    if not key.startswith("tasks."):
        return _open_entry(config, key)
    _, name, inner = key.split(".", 2)
    with open_dict(config.tasks):
        if config.tasks.get(name) is None:
            config.tasks[name] = {}
    task = config.tasks[name]
    with open_dict(task):
        if inner == "rewards":
            task.rewards = None  # one reward's arguments must not reach another
            return key
        if "rewards" not in task:
            task.rewards = config.rewards
        return f"tasks.{name}.{_open_entry(task, inner)}"


def _open_entry(config: DictConfig, key: str) -> str:
    """Put the entry that an override names into its long form, and return the key that Hydra can set in it."""
    if config.rewards is None:  # the overrides build an entry from nothing
        config.rewards = {}
    rewards = OmegaConf.masked_copy(config, "rewards")
    written: Any = OmegaConf.to_container(rewards)["rewards"]  # type: ignore[index, call-overload]
    is_list = isinstance(written, list)
    entries = written if is_list else [written]

    selector, *inside = key.split(".")[1:]
    if selector in ENTRY_KEYS and len(entries) == 1:
        index, inside = 0, [selector, *inside]
    else:
        index = _index_of(selector, entries, key)
    if inside and isinstance(entries[index], str):
        entries[index] = {"fn": entries[index]}
        config.rewards = entries if is_list else entries[0]
    place = ["rewards", str(index)] if is_list else ["rewards"]
    return ".".join([*place, *inside])


def _index_of(selector: str, entries: list[Any], key: str) -> int:
    if selector.removeprefix("-").isdecimal() and -len(entries) <= int(selector) < len(entries):
        return int(selector) % len(entries)
    names = [entry.name for entry in reward_entries(entries)]
    if selector in names:
        return names.index(selector)
    raise UserError(
        f"{key}: there is no reward '{selector}'.{suggestion(selector, names)} The rewards are "
        f"{', '.join(names)}. Name one, or number it from 0, as in rewards.{names[0]}.weight=0.5"
    )
