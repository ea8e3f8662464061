"""Loads the callable that an entry of `rewards` names. It imports no torch, because worker processes run it too."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import BUILTIN_REWARDS, RewardEntry
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.tasks.user_code import (
    file_digest,
    find_callable,
    is_async,
    named_parameters,
    takes_any_keyword,
    users_traceback,
)

RESPONSE_FIELDS = ("completion", "prompt", "prompt_text", "completion_ids", "truncated", "step", "max_new_tokens")


class Unscored(NamedTuple):
    """Takes the place of a score when there is none, and says why."""

    reason: str


def load_reward(entry: RewardEntry) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward's callable, and the `args` to pass on each call.

    A class or a factory is instead called once with `args`, and what it makes is the reward.
    """
    try:
        target = find_callable(BUILTIN_REWARDS.get(entry.fn, entry.fn), "rewards")
        _check_args(entry, target)
        if _may_be_factory(target, entry.args):
            made = target(**entry.args)
            if callable(made):
                return made, {}
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Reward '{entry.fn}' failed to load:\n{users_traceback(error)}") from None
    return target, entry.args


def source_digest(name: str) -> str | None:
    """A digest of the file that holds a loaded reward, or None for a built-in one and one that has no file."""
    if name in BUILTIN_REWARDS:
        return None
    return file_digest(name)


def _check_args(entry: RewardEntry, target: Callable[..., Any]) -> None:
    parameters = named_parameters(target)
    for name in entry.args:
        if name not in parameters and not takes_any_keyword(target):
            raise UserError(f"Reward '{entry.fn}' takes no argument '{name}'.{suggestion(name, parameters)}")
    is_builtin_factory = entry.fn in BUILTIN_REWARDS and parameters.keys().isdisjoint(RESPONSE_FIELDS)
    if is_builtin_factory:
        for name, required in parameters.items():
            if required and name not in entry.args:
                raise UserError(f"Reward '{entry.fn}' needs '{name}', as in {{fn: {entry.fn}, args: {{{name}: ...}}}}")


def _may_be_factory(target: Callable[..., Any], args: dict[str, Any]) -> bool:
    """Tell whether the target can be called with `args` alone, so that it may make a reward rather than be one."""
    if inspect.isclass(target):
        return True
    parameters = named_parameters(target)
    asks_for_response = parameters.keys() & {*RESPONSE_FIELDS, "completions", "solution_str"}
    asks_for_column = any(required and name not in args for name, required in parameters.items())
    return not (asks_for_response or asks_for_column or takes_any_keyword(target) or is_async(target))
