"""The `rewards` setting: the built-in names, and the short and long forms of an entry."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gspo_trainer.errors import UserError, suggestion

BUILTIN_REWARDS = {
    "code": "gspo_trainer.rewards.builtin.code:Code",
    "exact_match": "gspo_trainer.rewards.builtin.text:exact_match",
    "judge": "gspo_trainer.rewards.builtin.judge:Judge",
    "last_number": "gspo_trainer.rewards.builtin.text:last_number",
    "length": "gspo_trainer.rewards.builtin.text:length",
    "math": "gspo_trainer.rewards.builtin.maths:math",
    "reasoning_gym": "gspo_trainer.suites.reasoning_gym:score",
    "regex": "gspo_trainer.rewards.builtin.text:regex",
    "reward_model": "gspo_trainer.rewards.builtin.reward_model:RewardModel",
    "think_format": "gspo_trainer.rewards.builtin.text:think_format",
}
ENTRY_KEYS = ("fn", "name", "weight", "args")  # the fields of `RewardEntry`


@dataclass
class RewardEntry:
    """One reward in its long form: the function, the name that it is logged under, its weight and its arguments."""

    fn: str
    name: str
    weight: float = 1.0
    args: dict[str, Any] = field(default_factory=dict)


def reward_entries(rewards: Any) -> list[RewardEntry]:
    """Check the `rewards` setting, and return it in its long form. Entries that would share a name are numbered."""
    if not rewards:
        return []
    if not isinstance(rewards, list):
        rewards = [rewards]
    entries = [_reward_entry(item) for item in rewards]
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[entry.name] += 1
        if seen[entry.name] > 1:
            entry.name = f"{entry.name}_{seen[entry.name]}"
    return entries


def correctness_reward(entries: list[RewardEntry]) -> str | None:
    """The name of the one reward that says whether a response is right, or None if that cannot be told."""
    graders = [
        entry for entry in entries if entry.fn in ("code", "exact_match", "last_number", "math", "reasoning_gym")
    ]
    not_of_form = [entry for entry in entries if entry.fn not in ("length", "think_format")]
    candidates = graders or [entry for entry in not_of_form if entry.fn != "regex"] or not_of_form
    return candidates[0].name if len(candidates) == 1 else None


def _reward_entry(item: Any) -> RewardEntry:
    if isinstance(item, str):
        item = {"fn": item}
    if not isinstance(item, dict):
        raise UserError(
            f"rewards: {item!r} is not a built-in's name, file.py:function, module:function or a mapping. "
            "A weight is set as in rewards.NAME.weight=0.5"
        )
    for name in item:
        if name not in ENTRY_KEYS:
            hint = suggestion(str(name), ENTRY_KEYS)
            raise UserError(f"rewards: unknown key '{name}'.{hint} An entry has {', '.join(ENTRY_KEYS)}.")
    fn = item.get("fn")
    if not isinstance(fn, str):
        raise UserError(f"rewards: the entry {item} needs 'fn', the function to call.")
    if fn not in BUILTIN_REWARDS and not fn.rpartition(":")[0]:
        hint = f" Name the function, as in {fn}:score." if fn.endswith(".py") else suggestion(fn, BUILTIN_REWARDS)
        known = ", ".join(BUILTIN_REWARDS)
        raise UserError(f"Unknown reward '{fn}'.{hint} Give file.py:name, module:name or one of {known}.")
    weight = item.get("weight", 1.0)
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise UserError(f"rewards: the weight of '{fn}' must be a finite number, not {weight!r}.")
    args = item.get("args") or {}
    if not isinstance(args, dict):
        raise UserError(f"rewards: the args of '{fn}' must be a mapping, not {args!r}.")
    name = item.get("name") or fn.rpartition(":")[2]
    return RewardEntry(fn, str(name), float(weight), args)
