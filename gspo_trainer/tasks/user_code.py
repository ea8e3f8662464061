"""Finds the user's code by its name, and reads its signature. It imports no torch, because reward workers run it."""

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
from typing import Any

from gspo_trainer.config.schema import GIVEN
from gspo_trainer.errors import UserError, suggestion

# The code given to `gspo_trainer.run`, by its name. It exists in this process only, so no worker can run it.
given_code: dict[str, Any] = {}


def find_callable(name: str, key: str, or_else: type | tuple[()] = ()) -> Any:
    """Import the `file.py:name` or `module:name` that the setting `key` holds: a callable, or else of that type."""
    location, _, attribute = name.rpartition(":")
    kind = key.removesuffix("s")
    if name in given_code:
        return given_code[name]
    if name.startswith(GIVEN):
        raise UserError(
            f"The {kind} '{attribute}' was a function given to gspo_trainer.run. Give it there again, or name it "
            f"with {key}=file.py:{attribute} (to resume, add 'checkpoint.allow_changes=[{key}]')."
        )
    try:
        module = _import(location, kind)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{kind.capitalize()} '{name}' failed to load:\n{users_traceback(error)}") from None
    target = getattr(module, attribute, None)
    if not (callable(target) or isinstance(target, or_else)):
        hint = suggestion(attribute, [other for other, value in vars(module).items() if callable(value)])
        raise UserError(f"{kind.capitalize()} '{name}': {location} has no function '{attribute}'.{hint}")
    return target


def file_digest(name: str) -> str | None:
    """A digest of the file that holds code that has been found, or None if it has no file."""
    if name.startswith(GIVEN):
        return None
    module = _import(name.rpartition(":")[0], "code")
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


def _import(location: str, kind: str) -> ModuleType:
    if location.endswith(".py"):
        return _import_file(location, kind)
    if os.getcwd() not in sys.path:  # an installed script does not have it
        sys.path.append(os.getcwd())
    return importlib.import_module(location)


def _import_file(location: str, kind: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no {kind} file {location}")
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
