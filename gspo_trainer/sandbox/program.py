"""Inside the sandbox: runs the model's program, as a script or as functions that the tests call from elsewhere."""

import ast
import atexit
import builtins
import gc
import importlib
import io
import linecache
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any, BinaryIO

from gspo_trainer.sandbox.link import Link

FILE_NAME = "program.py"
LEETCODE_MODULES = ("collections", "typing", "math", "heapq", "bisect", "itertools", "functools", "string", "re")


def run_script(code: str, shows_last_value: bool) -> int:
    """Run the program as `python program.py` would, and return its exit status."""
    status = 0
    try:
        _execute(code, _new_module("__main__"), shows_last_value)
    except SystemExit as leaving:
        status = _exit_status(leaving.code)
    except BaseException as error:
        status = 1
        _print_error(error)
    for thread in threading.enumerate():  # contest programs often work on a thread, for its larger stack
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for stream in [sys.stdout, *(each for each in gc.get_objects() if isinstance(each, io.IOBase))]:
        with suppress(ValueError, AttributeError):  # it is closed, or no real stream
            stream.flush()
    return status


def serve(code: str, stream: BinaryIO) -> None:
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

    link = Link(stream, is_tests=False, actions={"load": load, "find": find})
    with suppress(EOFError):
        link.serve()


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


def _exit_status(code: Any) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) % 256
    print(code, file=sys.stderr)
    return 1


def _print_error(error: BaseException) -> None:
    """With the program's own frames alone, so that the text is the same on every machine."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE_NAME]
    lines = traceback.format_list(frames[-5:]) + traceback.format_exception_only(type(error), error)
    print("".join(lines), end="", file=sys.stderr, flush=True)
