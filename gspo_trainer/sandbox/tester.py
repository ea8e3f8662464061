"""Inside a sandbox of their own: runs a row's tests, in which the program's names stand for calls to another process.

The report has a line for each test ("passed", "wrong", "error" or "memory") and then "done", or else a last line that
starts with "unusable" if the tests cannot judge any program.
"""

import builtins
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from gspo_trainer.sandbox.link import Link, Remote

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


class Names(dict[str, Any]):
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


def run_tests(tests: dict[str, Any], stream: BinaryIO) -> None:
    """Write the report to standard output. `tests` has the fields of `Suite`, and `stops_early`."""
    sys.set_int_max_str_digits(0)
    with open(os.dup(1), "w", encoding="utf-8") as report:
        os.dup2(2, 1)  # the tests may print what the program returned
        for line in _verdicts(tests, Link(stream, is_tests=True, actions={})):
            print(line, file=report, flush=True)


def _verdicts(tests: dict[str, Any], link: Link) -> Iterator[str]:
    """Tests are unusable only before the program is loaded, so that it cannot escape a failure that way."""
    scope: dict[str, Any] = {"__name__": "__main__"}
    names = scope["__builtins__"] = Names(link, tests["entries"], scope)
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
