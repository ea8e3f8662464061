"""Loads the callable that an entry of `rewards` names. It imports no torch, because worker processes run it too."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from gspo_trainer.config.rewards import BUILTIN_REWARDS, GIVEN_REWARD, RewardEntry
from gspo_trainer.errors import UserError, suggestion

RESPONSE_FIELDS = ("completion", "prompt", "prompt_text", "completion_ids", "truncated", "step", "max_new_tokens")
# The functions given to `gspo_trainer.run`. They exist in this process only, so no worker can run them.
given_rewards: dict[str, Callable[..., Any]] = {}


class Unscored(NamedTuple):
    """Takes the place of a score when there is none, and says why."""

    reason: str


def load_reward(entry: RewardEntry) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward's callable, and the `args` to pass on each call.

    A class or a factory is instead called once with `args`, and what it makes is the reward.
    """
    try:
        target = _find(entry.fn)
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


def _find(name: str) -> Callable[..., Any]:
    location, _, attribute = BUILTIN_REWARDS.get(name, name).rpartition(":")
    if name.startswith(GIVEN_REWARD):
        if name not in given_rewards:
            raise UserError(
                f"The reward '{attribute}' was a function given to gspo_trainer.run. Give it there again, or name it "
                f"with rewards=file.py:{attribute} (to resume, add 'checkpoint.allow_changes=[rewards]')."
            )
        return given_rewards[name]
    module = _import(location)
    target = getattr(module, attribute, None)
    if not callable(target):
        functions = [other for other, value in vars(module).items() if callable(value)]
        raise UserError(f"Reward '{name}': {location} has no function '{attribute}'.{suggestion(attribute, functions)}")
    return target


def source_digest(name: str) -> str | None:
    """A digest of the file that holds a loaded reward, or None for a built-in one and one that has no file."""
    if name in BUILTIN_REWARDS or name.startswith(GIVEN_REWARD):
        return None
    module = _import(name.rpartition(":")[0])
    try:
        lines = Path(inspect.getfile(module)).read_bytes().splitlines()
    except (OSError, TypeError):
        return None
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def named_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Map the name of each parameter, other than `*args` and `**kwargs`, to whether it is required."""
    required = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            required[parameter.name] = parameter.default is parameter.empty
    return required


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Tell whether the function has `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def is_async(function: Callable[..., Any]) -> bool:
    """Tell whether this is an async function, or an object with an async `__call__`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def users_traceback(error: BaseException) -> str:
    """Format the error's traceback without the frames that only lead to the user's code."""
    report = traceback.TracebackException.from_exception(error)
    hidden_paths = (str(Path(__file__).parent), "<frozen", str(Path(importlib.__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden_paths)]
    return "".join(report.format()).rstrip()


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


def _import(location: str) -> ModuleType:
    if location.endswith(".py"):
        return _import_file(location)
    if os.getcwd() not in sys.path:  # an installed script does not have it
        sys.path.append(os.getcwd())
    return importlib.import_module(location)


def _import_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no reward file {location}")
    # A name of its own, so that a file called math.py or rewards.py hides no other module.
    name = f"gspo_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        sys.path.append(str(path.parent))  # for the file's own imports
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]  # or the next job of a sweep would find it half run
            raise
    return sys.modules[name]
