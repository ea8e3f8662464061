"""Runs a program, or judges it by tests, in whichever sandbox the run has. `run_python` and `run_tests` are public."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache

from gspo_trainer.config.schema import SandboxConfig
from gspo_trainer.sandbox.fusion import FusionSandbox
from gspo_trainer.sandbox.limits import Ending, Limits
from gspo_trainer.sandbox.local import LocalSandbox
from gspo_trainer.sandbox.suites import Suite, suite_of

SETTINGS_VARIABLE = "GSPO_SANDBOX"  # so that a user's reward finds the run's settings, in a worker too
FAILURES = ("wrong", "error", "time", "memory")
_starting = threading.Lock()


@dataclass(frozen=True)
class Execution:
    """What a program printed, and how it ended: "finished", "error", "time" or "memory"."""

    stdout: str
    stderr: str
    outcome: str


@dataclass(frozen=True)
class Verdict:
    """How a program did on its tests. The outcome is "passed", or its first failure, which is one of `FAILURES`."""

    outcome: str
    passed: int
    total: int


class UnusableTests(ValueError):
    """The tests cannot judge any program."""


@contextmanager
def configured(settings: SandboxConfig) -> Iterator[None]:
    """Use these settings in the block, in this process and in those that it starts."""
    os.environ[SETTINGS_VARIABLE] = json.dumps(asdict(settings))
    try:
        yield
    finally:
        os.environ.pop(SETTINGS_VARIABLE, None)


def sandbox() -> LocalSandbox | FusionSandbox:
    """The run's sandbox. The first call tests it, and raises `UserError` if it does not work."""
    with _starting:
        return _sandbox_at(_settings().url, os.getpid())


def run_python(code: str, stdin: str = "", *, shows_last_value: bool = False) -> Execution:
    """Run a program in the sandbox. With `shows_last_value`, a last expression is printed, as in a notebook."""
    ending = sandbox().run_script(code, stdin, shows_last_value, _limits())
    stderr = ending.stderr
    if ending.exceeded:
        stderr += f"The program was stopped at its limit on {ending.exceeded}.\n"
    return Execution(ending.stdout, stderr, _failure_in(ending) or "finished")


def run_tests(code: str, tests: str | Sequence[str], entry_point: str | None = None) -> Verdict:
    """Judge a program by a list of asserts or by test code, which run in another process than it does.

    Raises `ValueError` if the tests cannot judge any program.
    """
    return run_suite(code, suite_of(tests, entry_point), stops_early=False)


def run_suite(code: str, suite: Suite, stops_early: bool) -> Verdict:
    """A program must pass with the prompt's helpers, which it could have rigged, and with its own versions of them."""
    verdict = _run_once(code, suite, stops_early)
    if not (suite.helpers and verdict.passed):
        return verdict
    with_its_own = _run_once(code, suite._replace(entries=[*suite.entries, *suite.helpers]), stops_early)
    return min(verdict, with_its_own, key=lambda each: each.passed)


def _run_once(code: str, suite: Suite, stops_early: bool) -> Verdict:
    """Only the tests' own report counts, and only if it is complete. No exit status does."""
    ending = sandbox().run_tests(code, suite._asdict() | {"stops_early": stops_early}, _limits())
    lines = ending.stdout.splitlines()
    if lines and lines[-1].startswith("unusable "):
        raise UnusableTests(lines[-1].removeprefix("unusable "))
    failures = [line for line in lines if line in FAILURES]
    passed = lines.count("passed")
    if not failures and lines[-1:] == ["done"] and not ending.exceeded:
        return Verdict("passed", passed, suite.size)
    outcome = failures[0] if failures else _failure_in(ending) or "error"
    return Verdict(outcome, min(passed, suite.size - 1), suite.size)


def _failure_in(ending: Ending) -> str | None:
    if ending.exceeded == "time":
        return "time"
    if not (ending.status or ending.exceeded):
        return None
    last_line = ending.stderr.rstrip().rpartition("\n")[2]
    return "memory" if "MemoryError" in last_line else "error"


def _settings() -> SandboxConfig:
    return SandboxConfig(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))


def _limits() -> Limits:
    settings = _settings()
    return Limits(settings.seconds, settings.memory_mb)


@cache
def _sandbox_at(url: str | None, process: int) -> LocalSandbox | FusionSandbox:
    """One for each process, since a fork must not share its parent's fork servers."""
    return FusionSandbox(url) if url else LocalSandbox()
