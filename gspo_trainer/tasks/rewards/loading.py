"""From an entry of `rewards` to the callable that it names. Imports no torch: worker processes run this too."""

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
given_rewards: dict[str, Callable[..., Any]] = {}  # they exist in this process only


class Unscored(NamedTuple):
    """In place of a score: there is none, for this reason."""

    reason: str


def load_reward(entry: RewardEntry) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The callable, and the `args` to pass on each call. A class or factory is called with `args` once instead."""
    try:
        target = _find(entry.fn)
        _check_args(entry, target)
        if _may_be_factory(target, entry.args) and callable(made := target(**entry.args)):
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
    if not callable(target := getattr(module, attribute, None)):
        functions = [other for other, value in vars(module).items() if callable(value)]
        raise UserError(f"Reward '{name}': {location} has no function '{attribute}'.{suggestion(attribute, functions)}")
    return target


def named_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Each parameter's name, and whether it is required."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def users_traceback(error: BaseException) -> str:
    """The error's traceback, without the frames that only lead to the user's code."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent), "<frozen", str(Path(importlib.__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()


def _check_args(entry: RewardEntry, target: Callable[..., Any]) -> None:
    parameters = named_parameters(target)
    for name in entry.args:
        if name not in parameters and not takes_any_keyword(target):
            raise UserError(f"Reward '{entry.fn}' takes no argument '{name}'.{suggestion(name, parameters)}")
    if entry.fn in BUILTIN_REWARDS and not parameters.keys() & RESPONSE_FIELDS:
        for name, required in parameters.items():
            if required and name not in entry.args:
                raise UserError(f"Reward '{entry.fn}' needs '{name}', as in {{fn: {entry.fn}, args: {{{name}: ...}}}}")


def _may_be_factory(target: Callable[..., Any], args: dict[str, Any]) -> bool:
    if inspect.isclass(target):
        return True
    parameters = named_parameters(target)
    asks_for_response = parameters.keys() & {*RESPONSE_FIELDS, "completions", "solution_str"}
    asks_for_column = any(required and name not in args for name, required in parameters.items())
    return not (asks_for_response or asks_for_column or takes_any_keyword(target) or is_async(target))


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        if os.getcwd() not in sys.path:  # an installed script does not have it
            sys.path.append(os.getcwd())
        return importlib.import_module(location)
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
