"""Inside a sandbox of their own: runs a row's tests, in which the program's names stand for calls to another process.

The report has a line for each test ("passed", "wrong", "error" or "memory") and then "done", or else a last line that
starts with "unusable" if the tests cannot judge any program.
"""

import ast
import builtins
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from gspo_trainer.sandbox.plain import Channel

# Tests often rely on their reference solution's import of these.
USUAL_NAMES = {
    "np": "numpy",
    "numpy": "numpy",
    "isclose": "math:isclose",
    "inf": "math:inf",
    "deepcopy": "copy:deepcopy",
    **{name: f"collections:{name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"typing:{name}" for name in ("Any", "Dict", "List", "Optional", "Tuple")},
}


class Unusable(BaseException):
    """The fault is in the tests, so the program cannot be judged."""


class Remote:
    """An object that stays in the program's process. It equals nothing but itself.

    Only a class, and what comes from one, has attributes. Otherwise a program could answer `.startswith` as it liked.
    """

    def __init__(self, link: "Link", number: int, is_true: bool) -> None:
        vars(self).update(_link=link, _number=number, _is_true=is_true, _has_attributes=False, _is_class=False)

    def __bool__(self) -> bool:
        return self._is_true

    def __call__(self, *positional: Any, **named: Any) -> Any:
        self._link.was_used = True
        return _marked(self._link.ask("call", self, positional, named), has_attributes=self._is_class)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self._has_attributes:
            raise AttributeError(name)
        return _marked(self._link.ask("get", self, name), has_attributes=True)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("set", self, name, value)


def _marked(value: Any, has_attributes: bool, is_class: bool = False) -> Any:
    if isinstance(value, Remote):
        vars(value).update(_has_attributes=has_attributes, _is_class=is_class)
    return value


class Link:
    """The tests' end of the connection to the program."""

    def __init__(self, stream: BinaryIO) -> None:
        self._channel = Channel(stream, self._describe, self._resolve)
        self.was_used = False
        self.last_error: Exception | None = None

    def ask(self, *request: Any) -> Any:
        """The program's answer. What it raises is raised here, as the nearest built-in exception."""
        try:
            self._channel.send(request)
            kind, answer = self._channel.receive()
        except Exception:  # it has died, or it sent nonsense
            kind, answer = "raised", None
        if kind == "value":
            return answer
        self.last_error = _exception_called(answer)
        raise self.last_error

    def _describe(self, value: Any) -> int:
        if not isinstance(value, Remote):
            raise Unusable(f"they pass the program a {type(value).__name__}, which is not plain data")
        return value._number

    def _resolve(self, description: Any) -> Remote:
        number, is_true = description
        return Remote(self, int(number), bool(is_true))


def _exception_called(name: Any) -> Exception:
    """Never one that would end the tests, or a loop over them, as if all were well."""
    kind = getattr(builtins, str(name), None)
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration:
        with suppress(TypeError):
            return kind()
    return RuntimeError()


def run_tests(tests: dict[str, Any], stream: BinaryIO) -> None:
    """Write the report to standard output. `tests` has the fields of `Suite`, and `stops_early`."""
    with open(os.dup(1), "w", encoding="utf-8") as report:
        os.dup2(2, 1)  # the tests may print what the program returned
        try:
            for line in _verdicts(tests, Link(stream)):
                print(line, file=report, flush=True)
        except Unusable as reason:
            print(f"unusable {ascii(str(reason))[1:-1]:.200}", file=report)


def _verdicts(tests: dict[str, Any], link: Link) -> Iterator[str]:
    scope: dict[str, Any] = {"__name__": "__main__"}
    with suppress(Exception):  # the tests may use the prompt's helpers, and must not get the program's
        exec(tests["helpers"], scope)
    trees = [ast.parse(source) for source, _ in tests["steps"]]
    _bind_names(trees, tests["entries"], scope, link)
    has_failed = False
    for tree, (_, is_test) in zip(trees, tests["steps"], strict=True):
        try:
            exec(compile(tree, "tests.py", "exec"), scope)
        except Exception as error:
            if not (link.was_used or link.last_error or is_test):
                raise Unusable(f"their set-up raised {type(error).__name__}: {error}") from None
            yield _failure(error, link)
            has_failed = True
            if tests["stops_early"] or not is_test:
                return
        else:
            if is_test:
                yield "passed"
    if not (link.was_used or has_failed):
        raise Unusable("they never call the program")
    yield "done"


def _failure(error: Exception, link: Link) -> str:
    if isinstance(error, NameError) and link.last_error:  # the program did not load, or lacks the name
        error = link.last_error
    if error is not link.last_error:
        return "wrong"
    return "memory" if isinstance(error, MemoryError) else "error"


def _bind_names(trees: list[ast.Module], entries: list[str], scope: dict[str, Any], link: Link) -> None:
    """The program supplies the entries, and names that nothing else explains. It cannot replace `sorted` or `math`."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    unexplained = used - _defined_by(nodes) - set(scope) - set(vars(builtins))
    for name in sorted(unexplained.union(entries)):
        scope.pop(name, None)
        is_module = name in sys.stdlib_module_names and name not in called
        if name not in entries and (is_module or name in USUAL_NAMES):
            scope[name] = pkgutil.resolve_name(USUAL_NAMES.get(name, name))
            continue
        with suppress(Exception):
            is_class = name[0].isupper()
            scope[name] = _marked(link.ask("find", name), has_attributes=is_class, is_class=is_class)
            link.was_used |= not isinstance(scope[name], Remote)


def _defined_by(nodes: list[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            names.add(node.name)
    return names
