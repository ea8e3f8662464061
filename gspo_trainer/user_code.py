"""Imports the user's code by its name, digests it, and binds its arguments. No torch, since reward workers run this."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import site
import sys
import traceback
from collections.abc import Callable, Container, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gspo_trainer.config.schema import GIVEN
from gspo_trainer.errors import UserError, suggestion

# The code given to `gspo_trainer.run`, by its name. It exists in this process only, so no worker can run it.
given_code: dict[str, Any] = {}
_loaded: dict[str, str] = {}  # the digest of each of the user's modules, as it was imported
_find_in_folder: dict[str, str] = {}  # by the name of the module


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


def import_extra(module: str, extra: str) -> Any:
    """A package that comes with one of our optional extras."""
    if not importlib.util.find_spec(module.partition(".")[0]):
        raise UserError(f"This needs the package {module}: pip install 'gspo-trainer[{extra}]'")
    return importlib.import_module(module)


def is_the_users(name: str) -> bool:
    """Whether a setting names code that is not this package's own, which an upgrade may change."""
    return ":" in name and not name.startswith("gspo_trainer.")


def file_digest(name: str) -> str | None:
    """A digest of the file that holds some code, followed by one of the user's files that it imports."""
    if name.startswith(GIVEN):
        try:
            return _digest([inspect.getsource(given_code[name]).strip().encode()])
        except (OSError, TypeError, KeyError):  # it has no source to read
            return None
    location = name.rpartition(":")[0]
    file = _file_of(location)
    if not file:
        return None
    imported = [path.read_bytes() for _, path in sorted(_neighbours(location).items())]
    return _digest([file.read_bytes()]) + (_digest(imported) if imported else "")


def require_distinct_imports(names: Iterable[str]) -> None:
    """A process has one module of each name, so one task's `utils.py` would stand in for another's."""
    seen: dict[str, Path] = {}
    for name in names:
        for module, path in _neighbours(name.rpartition(":")[0]).items():
            if seen.setdefault(module, path) != path and seen[module].read_bytes() != path.read_bytes():
                raise UserError(f"Both {seen[module]} and {path} are imported as '{module}'. Rename one of them.")


class Binder:
    """Gives a function the arguments that it asks for by name, out of all that the trainer offers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = _named_parameters(function)
        self.takes_any_keyword = _takes_any_keyword(function)

    def missing(self, offered: Container[str]) -> list[str]:
        """The required parameters that are not among these names."""
        return [name for name, is_required in self.parameters.items() if is_required and name not in offered]

    def bind(self, offered: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a call: those that the function names, or all if it has `**kwargs`."""
        return {name: value for name, value in offered.items() if self.takes_any_keyword or name in self.parameters}


def _named_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Map the name of each parameter, other than `*args` and `**kwargs`, to whether it is required."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    return {each.name: each.default is each.empty for each in named}


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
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


def _file_of(location: str) -> Path | None:
    if location.endswith(".py"):
        path = Path(location).expanduser().resolve()
        return path if path.is_file() else None
    if os.getcwd() not in sys.path:  # an installed script does not have it
        sys.path.append(os.getcwd())
    try:
        spec = importlib.util.find_spec(location)
    except (Exception, SystemExit):  # importing it says why
        return None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def _neighbours(location: str) -> dict[str, Path]:
    """The user's other files that this file or module imports, by their names as modules."""
    file = _file_of(location)
    if location.endswith(".py"):
        return _local_imports(file, file.parent) if file else {}
    if not file or _is_installed(location.partition(".")[0]):
        return {}
    return _local_imports(file, file.parents[location.count(".") + (file.stem == "__init__")])


def _local_imports(file: Path, root: Path) -> dict[str, Path]:
    """By the name of each module: all that the file imports from under `root`, also indirectly. Nothing is run."""
    found: dict[str, Path] = {}
    waiting = [file]
    while waiting:
        for name in _imported_names(waiting.pop(), root):
            stem = root.joinpath(*name.split("."))
            path = next((each for each in (stem / "__init__.py", Path(f"{stem}.py")) if each.is_file()), None)
            if path and path != file and name not in found and not _is_installed(name.partition(".")[0]):
                found[name] = path
                waiting.append(path)
    return found


def _is_installed(package: str) -> bool:
    """A library goes before a user's file of the same name."""
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    spec = PathFinder.find_spec(package, [*site.getsitepackages(), site.getusersitepackages()])
    return spec is not None and spec.origin is not None


def _imported_names(file: Path, root: Path) -> list[str]:
    """With each package above a module, and with every name after `from x import`, which may be a module too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing it says so better
        return []
    package = file.relative_to(root).parts[:-1]
    paths = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            paths += [[*above, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
    return [".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)]


def _digest(sources: list[bytes]) -> str:
    return hashlib.sha256(b"\n".join(line for source in sources for line in source.splitlines())).hexdigest()


def _import(location: str, kind: str) -> ModuleType:
    file = _file_of(location)
    is_file = location.endswith(".py")
    if not file:
        if is_file:
            raise UserError(f"There is no {kind} file {location}")
        return importlib.import_module(location)
    # A file gets a name of its own, so that one called math.py or rewards.py hides no other module.
    name = f"gspo_reward_{hashlib.sha256(bytes(file)).hexdigest()[:12]}" if is_file else location
    neighbours = _neighbours(location)
    _forget_outdated(neighbours | {name: file})
    if is_file:
        _find_in_folder.update(dict.fromkeys((module.partition(".")[0] for module in neighbours), str(file.parent)))
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # for imports whose names are computed
    if name in sys.modules or not is_file:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]  # or the next job of a sweep would find it half run
        raise
    return sys.modules[name]


def _forget_outdated(files: dict[str, Path]) -> None:
    """An earlier run of this process may have loaded other code under these names, or a module that imports it."""
    any_outdated = False
    for name, file in files.items():
        digest = _digest([file.read_bytes()])
        loaded_from = getattr(sys.modules.get(name), "__file__", None) or file
        is_another_file = name not in _loaded and Path(loaded_from).resolve() != file.resolve()
        if is_another_file or _loaded.get(name, digest) != digest:
            any_outdated = True
            Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)  # it goes by whole seconds
        _loaded[name] = digest
    for name in files if any_outdated else ():
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


class _NeighbourFinder:
    """Finds a file's imports in its own folder, before a file of that name in any other."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_find_in_folder[name]]) if name in _find_in_folder else None


sys.meta_path.insert(0, _NeighbourFinder)
