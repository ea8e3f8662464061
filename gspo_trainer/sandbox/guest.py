"""What runs inside the sandbox: the model's program as a script, or the program and its tests in a process each.

SandboxFusion gets this file and `link.py`, so it needs no installed package.
"""

import ast
import atexit
import builtins
import ctypes
import gc
import importlib
import io
import json
import linecache
import os
import pkgutil
import resource
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from gspo_trainer.sandbox.link import Link, Remote

PR_SET_DUMPABLE = 4
FILE_NAME = "program.py"
LEETCODE_MODULES = ("collections", "typing", "math", "heapq", "bisect", "itertools", "functools", "string", "re")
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


def run_script(code: str, shows_last_value: bool) -> int:
    """Run the program as `python program.py` would, and return its exit status."""
    status = 0
    try:
        _execute(code, _new_module("__main__"), shows_last_value)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            status = (leaving.code or 0) % 256
        else:
            status = 1
            print(leaving.code, file=sys.stderr)
    except BaseException as error:
        status = 1
        # The program's own frames alone, so that the text is the same on every machine.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME]
        lines = traceback.format_list(frames[-5:]) + traceback.format_exception_only(type(error), error)
        print("".join(lines), end="", file=sys.stderr, flush=True)
    for thread in threading.enumerate():  # contest programs often work on a thread, for its larger stack
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for stream in [sys.stdout, *(each for each in gc.get_objects() if isinstance(each, io.IOBase))]:
        with suppress(ValueError, AttributeError):  # it is closed, or no real stream
            stream.flush()
    return status


def serve_program(code: str, connection: socket.socket) -> None:
    """Do with the program what the tests ask, until they end."""
    module = _new_module("solution")

    def load(classes_of_the_tests: dict[str, Any]) -> None:
        if "class Solution" in code:
            _import_as_leetcode_does()
        vars(module).update(classes_of_the_tests)
        _execute(code, module, shows_last_value=False)
        vars(module).update(classes_of_the_tests)  # as if the tests followed the program in one file
        sys.stdout = link.printed

    def find(name: str) -> Any:
        if not hasattr(module, name) and hasattr(getattr(module, "Solution", None), name):  # as on LeetCode
            return getattr(module.Solution(), name)
        return eval(name, vars(module))

    link = Link(connection.makefile("rwb"), is_tests=False, actions={"load": load, "find": find})
    with suppress(EOFError):
        link.serve()


def run_tests(tests: dict[str, Any], connection: socket.socket) -> None:
    """Run a row's tests, in which the program's names stand for calls to another process, and print a report.

    `tests` has the fields of `Suite`, and `stops_early`. The report has a line for each test ("passed", "wrong",
    "error" or "memory") and then "done", or else a last line that starts with "unusable" if they can judge no program.
    """
    sys.set_int_max_str_digits(0)
    with open(os.dup(1), "w", encoding="utf-8") as report:
        os.dup2(2, 1)  # the tests may print what the program returned
        for line in _verdicts(tests, Link(connection.makefile("rwb"), is_tests=True, actions={})):
            print(line, file=report, flush=True)


def run_pair(code: str) -> None:
    """On a SandboxFusion server: fork the program, and only then read the tests from standard input."""
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # which closes this process's /proc entries to the program
    own_end, programs_end = socket.socketpair()
    child = os.fork()
    if not child:
        own_end.close()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        serve_program(code, programs_end)
        os._exit(0)
    programs_end.close()
    try:
        run_tests(json.load(sys.stdin), own_end)
    finally:
        os.kill(child, 9)


def limit_memory(megabytes: int) -> None:
    """Limit this process and its forks for good."""
    os.putenv("OMP_NUM_THREADS", "1")  # for NumPy's native code alone, whose threads would use up the memory
    lower_limit(resource.RLIMIT_AS, megabytes << 20)


def lower_limit(kind: int, limit: int) -> None:
    """Set a resource limit, unless the hard one is lower already."""
    _, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


def _import_as_leetcode_does() -> None:
    """Its starter code uses `List` and the like with no import. As built-ins, they hide none of the program's names."""
    for name in LEETCODE_MODULES:
        module = importlib.import_module(name)
        vars(builtins).setdefault(name, module)
        for member in getattr(module, "__all__", dir(module)):
            vars(builtins).setdefault(member, getattr(module, member))


def _new_module(name: str) -> ModuleType:
    sys.set_int_max_str_digits(0)  # contest problems are older than this limit
    sys.argv[:] = [FILE_NAME]
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__file__ = FILE_NAME
    return sys.modules[name]


def _execute(code: str, module: ModuleType, shows_last_value: bool) -> None:
    linecache.cache[FILE_NAME] = (len(code), None, code.splitlines(keepends=True), FILE_NAME)
    tree = ast.parse(code, FILE_NAME)
    last = []
    if shows_last_value and tree.body and isinstance(tree.body[-1], ast.Expr):
        last.append(tree.body.pop())
    exec(compile(tree, FILE_NAME, "exec"), vars(module))
    if last:
        exec(compile(ast.Interactive(last), FILE_NAME, "single"), vars(module))


def _verdicts(tests: dict[str, Any], link: Link) -> Iterator[str]:
    """Tests are unusable only before the program is loaded, so that it cannot escape a failure that way."""
    scope: dict[str, Any] = {"__name__": "__main__"}
    names = scope["__builtins__"] = _TestBuiltins(link, tests["entries"], scope)
    with suppress(Exception):
        exec(tests["prompt"], scope)
    for name in tests["entries"]:
        scope.pop(name, None)
    imports = [step for step in tests["steps"] if step[0].startswith(("import ", "from ")) and "\n" not in step[0]]
    for source, is_test in imports + tests["steps"]:
        try:
            exec(compile(source, "tests.py", "exec"), scope)
            if link.fault:  # even if the test caught it
                raise link.fault
        except BaseException as error:
            if not names.has_loaded:
                yield f"unusable they fail before they call the program: {error!a:.200}"
                return
            cause = link.fault or (error if error is link.last_error else None)
            yield "memory" if isinstance(cause, MemoryError) else "wrong" if cause is None else "error"
            if tests["stops_early"] or link.fault or not is_test:
                return
        else:
            if is_test:
                yield "passed"
    yield "done" if names.has_loaded else "unusable they never call the program"


class _TestBuiltins(dict[str, Any]):
    """The tests' built-ins. Python looks here last, so a name that is missing is one that the tests do not define."""

    def __init__(self, link: Link, entries: list[str], scope: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in entries})
        self._link, self._entries, self._scope = link, entries, scope
        self.has_loaded = False

    def __missing__(self, name: str) -> Any:
        if name not in self._entries and (name in USUAL_NAMES or name in sys.stdlib_module_names):
            return self.setdefault(name, pkgutil.resolve_name(USUAL_NAMES.get(name, name)))
        if not self.has_loaded:
            self.has_loaded = True
            try:
                self._link.ask("load", {key: each for key, each in self._scope.items() if _only_holds_data(each)})
            except BaseException as error:
                self._link.fault = error
        value = self._link.ask("find", name)
        if isinstance(value, Remote):
            vars(value)["_is_class_"] = name[0].isupper()
            if type(value).__name__ in ("function", "type"):  # a variable may change, and `Solution` is made anew
                self[name] = value
        return value


def _only_holds_data(kind: Any) -> bool:
    """The program gets such classes of the tests, as `ListNode`. One with methods could be a reference solution."""
    if not isinstance(kind, type) or kind.__module__ != "__main__":
        return False
    return not any(callable(each) and not name.startswith("_") for name, each in vars(kind).items())
