"""The `rewards` setting: the built-in names, and the short and long forms of an entry."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from gspo_trainer.errors import UserError, suggestion

BUILTIN_REWARDS = {
    "exact_match": "gspo_trainer.tasks.rewards.text:exact_match",
    "judge": "gspo_trainer.tasks.rewards.judge:Judge",
    "last_number": "gspo_trainer.tasks.rewards.text:last_number",
    "length": "gspo_trainer.tasks.rewards.text:length",
    "math": "gspo_trainer.tasks.rewards.maths:math",
    "regex": "gspo_trainer.tasks.rewards.text:regex",
    "reward_model": "gspo_trainer.tasks.rewards.reward_model:RewardModel",
    "think_format": "gspo_trainer.tasks.rewards.text:think_format",
}
GIVEN_REWARD = "<python>"  # starts the name of a function that was handed to `gspo_trainer.run`


@dataclass
class RewardEntry:
    """One item of `rewards`, in its long form."""

    fn: str
    name: str
    weight: float = 1.0
    args: dict[str, Any] = field(default_factory=dict)


def reward_entries(rewards: Any) -> list[RewardEntry]:
    """`rewards` in its long form. Entries that would share a name are numbered."""
    entries = [_reward_entry(item) for item in (rewards if isinstance(rewards, list) else [rewards])]
    seen: Counter[str] = Counter()
    for entry in entries:
        seen[entry.name] += 1
        if seen[entry.name] > 1:
            entry.name = f"{entry.name}_{seen[entry.name]}"
    return entries


def _reward_entry(item: Any) -> RewardEntry:
    item = {"fn": item} if isinstance(item, str) else item
    if not isinstance(item, dict):
        raise UserError(f"rewards: {item!r} is not a built-in's name, file.py:function, module:function or a mapping.")
    allowed = [declared.name for declared in fields(RewardEntry)]
    for name in item.keys() - set(allowed):
        raise UserError(
            f"rewards: unknown key '{name}'.{suggestion(str(name), allowed)} An entry has {', '.join(allowed)}."
        )
    fn, weight, args = item.get("fn"), item.get("weight", 1.0), item.get("args") or {}
    if not isinstance(fn, str):
        raise UserError(f"rewards: the entry {item} needs 'fn', the function to call.")
    if fn not in BUILTIN_REWARDS and not fn.rpartition(":")[0]:
        hint = f" Name the function, as in {fn}:score." if fn.endswith(".py") else suggestion(fn, BUILTIN_REWARDS)
        known = ", ".join(BUILTIN_REWARDS)
        raise UserError(f"Unknown reward '{fn}'.{hint} Give file.py:name, module:name or one of {known}.")
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise UserError(f"rewards: the weight of '{fn}' must be a finite number, not {weight!r}.")
    if not isinstance(args, dict):
        raise UserError(f"rewards: the args of '{fn}' must be a mapping, not {args!r}.")
    return RewardEntry(fn, str(item.get("name") or fn.rpartition(":")[2]), float(weight), args)
