"""The built-in `code`: runs a response's program against its row's tests, in the sandbox."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gspo_trainer.sandbox.running import FAILURES, UnusableTests, Verdict, run_python, run_suite, sandbox
from gspo_trainer.sandbox.suites import Suite
from gspo_trainer.tasks.data.columns import Row, Unscorable
from gspo_trainer.tasks.rewards.builtin.answers import completion_text
from gspo_trainer.tasks.rewards.builtin.code_blocks import program_in
from gspo_trainer.tasks.rewards.builtin.code_tests import Exchange, code_prompt, tests_of
from gspo_trainer.tasks.rewards.loading import Unscored

NO_CODE = "no code"
OUTCOMES = ("passed", *FAILURES, NO_CODE)
DECIMAL = re.compile(r"(?<!\S)-?\d*\.\d+(?:[eE][-+]?\d+)?(?!\S)")
TOLERANCE = 1e-6


class Code:
    """1 if the program passes every test, and otherwise 0 or, with `partial`, the share that it passes."""

    def __init__(self, partial: bool = False, column: str | None = None) -> None:
        self._partial = partial
        self._column = column
        sandbox()  # so that a machine that cannot confine is refused at start-up

    def check_whole_row(self, row: Row) -> None:
        """Raise `BadRow` unless the row has tests that can be read."""
        tests_of(row, self._column)

    def __call__(self, completions: list[Any], prompt_text: list[str], rows: list[Row]) -> list[Any]:
        """Score a batch, with as many programs running at once as the sandbox takes."""
        distinct_rows = {id(row): row for row in rows}  # a group shares its row
        tests = {key: self._tests(row) for key, row in distinct_rows.items()}
        programs = []
        for completion, text, row in zip(completions, prompt_text, rows, strict=True):
            names = getattr(tests[id(row)], "entries", ())
            programs.append(program_in(completion_text(completion), str(text), code_prompt(row), names))
        threads = ThreadPoolExecutor(sandbox().at_once)
        try:
            return list(threads.map(self._score, programs, [tests[id(row)] for row in rows]))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # a signal must not wait for the whole batch

    def _tests(self, row: Row) -> Suite | list[Exchange] | Unscored:
        try:
            return tests_of(row, self._column)
        except Unscorable as reason:
            return Unscored(str(reason))

    def _score(self, program: str | None, tests: Suite | list[Exchange] | Unscored) -> Any:
        if isinstance(tests, Unscored):
            return tests
        try:
            verdict = self._judge(program, tests)
        except UnusableTests as reason:
            return Unscored(f"the row's tests cannot judge a program: {reason}")
        score = verdict.passed / verdict.total if self._partial else float(verdict.outcome == "passed")
        shares = {outcome.replace(" ", "_"): float(outcome == verdict.outcome) for outcome in OUTCOMES}
        return {"score": score, "outcome": verdict.outcome, **shares}

    def _judge(self, program: str | None, tests: Suite | list[Exchange]) -> Verdict:
        if program is None:
            return Verdict(NO_CODE, 0, 1)
        if isinstance(tests, Suite):
            return run_suite(program, tests, stops_early=not self._partial)
        return _run_exchanges(program, tests, stops_early=not self._partial)


def _run_exchanges(program: str, exchanges: list[Exchange], stops_early: bool) -> Verdict:
    """The expected output never leaves this process."""
    outcomes = []
    has_decimals = any(DECIMAL.search(exchange.stdout) for exchange in exchanges)
    for exchange in exchanges:
        execution = run_python(program, exchange.stdin)
        if execution.outcome != "finished":
            outcomes.append(execution.outcome)
        else:
            outcomes.append("passed" if same_output(execution.stdout, exchange.stdout, has_decimals) else "wrong")
        if outcomes[-1] == "time" or (stops_early and outcomes[-1] != "passed"):
            break
    failures = [outcome for outcome in outcomes if outcome != "passed"]
    return Verdict(failures[0] if failures else "passed", outcomes.count("passed"), len(exchanges))


def same_output(printed: str, expected: str, has_decimals: bool = False) -> bool:
    """Word for word on each line that is not blank. Only a number with a decimal point may be a little off.

    `has_decimals` says that the problem's answers are real numbers, so that 1.0 is right for 1.
    """
    lines = [list(filter(None, map(str.split, text.splitlines()))) for text in (printed, expected)]
    if list(map(len, lines[0])) != list(map(len, lines[1])):
        return False
    return all(_same_word(*words, has_decimals) for words in zip(printed.split(), expected.split(), strict=True))


def _same_word(printed: str, expected: str, has_decimals: bool) -> bool:
    if printed == expected or not ("." in expected or (has_decimals and "." in printed)):
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False
