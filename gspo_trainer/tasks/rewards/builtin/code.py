"""The built-in `code`: runs a response's program against its row's tests, in the sandbox."""

import math
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gspo_trainer.sandbox.running import FAILURES, UnusableTests, Verdict, run_python, run_suite, sandbox
from gspo_trainer.sandbox.suites import Suite
from gspo_trainer.tasks.data.columns import Row, Unscorable
from gspo_trainer.tasks.rewards.builtin.answers import THINKING_END, completion_text, is_still_thinking
from gspo_trainer.tasks.rewards.builtin.code_tests import Exchange, code_prompt, runnable, tests_of
from gspo_trainer.tasks.rewards.loading import Unscored

NO_CODE = "no code"
OUTCOMES = ("passed", *FAILURES, NO_CODE)
PYTHON_LABELS = ("python", "python3", "py")
BLOCK = re.compile(r"```[ \t]*([\w+#-]*)[ \t]*\r?\n(.*?)(?:```|\Z)", re.DOTALL)
STARTS_INDENTED = re.compile(r"(?:[ \t]*\r?\n)*(?:\t|  )")
DEFINITION = re.compile(r"\b(?:def|class|lambda|return)\b")
FUNCTION = re.compile(r"^def (\w+)", re.MULTILINE)
AFTER_THE_FUNCTION = re.compile(r"^(?:```|if __name__|print\(|assert )", re.MULTILINE)
LOOKS_LIKE_CODE = re.compile(r"^(?:def |class |import |from \S+ import |print\(|\w[\w, ]{0,200}=)", re.MULTILINE)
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
            must_define = isinstance(tests[id(row)], Suite)
            programs.append(program_in(completion_text(completion), str(text), code_prompt(row), must_define))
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


def program_in(completion: str, prompt_text: str = "", start: str = "", must_define: bool = False) -> str | None:
    """The program that a response gives, or None. `start` is the prompt, if that is the program's beginning.

    With `must_define`, a block that only shows how to use the one before it is passed over.
    """
    if is_still_thinking(completion, prompt_text):
        return None
    reply = THINKING_END.split(completion)[-1]
    if start and STARTS_INDENTED.match(reply):
        return start + AFTER_THE_FUNCTION.split(reply)[0]
    blocks = [(label.lower(), code) for label, code in BLOCK.findall(reply) if code.strip()]
    labelled = [code for label, code in blocks if label in PYTHON_LABELS]
    unlabelled = [code for label, code in blocks if not label]  # beside a labelled one, it is often the output
    if not (labelled or unlabelled or LOOKS_LIKE_CODE.search(reply)):
        return None
    candidates = labelled or unlabelled or [reply]
    if must_define:
        candidates = list(filter(DEFINITION.search, candidates)) or candidates
    code = candidates[-1]
    whole = textwrap.dedent(code)
    if start and STARTS_INDENTED.match(code) and set(FUNCTION.findall(start)).isdisjoint(FUNCTION.findall(whole)):
        return start + code
    if whole.lstrip().startswith("from __future__"):  # nothing may come before that
        return whole
    return f"{runnable(start)}\n{whole}".lstrip("\n")


def _run_exchanges(program: str, exchanges: list[Exchange], stops_early: bool) -> Verdict:
    """The expected output never leaves this process."""
    outcomes = []
    for exchange in exchanges:
        execution = run_python(program, exchange.stdin)
        if execution.outcome != "finished":
            outcomes.append(execution.outcome)
        else:
            outcomes.append("passed" if same_output(execution.stdout, exchange.stdout) else "wrong")
        if outcomes[-1] == "time" or (stops_early and outcomes[-1] != "passed"):
            break
    failures = [outcome for outcome in outcomes if outcome != "passed"]
    return Verdict(failures[0] if failures else "passed", outcomes.count("passed"), len(exchanges))


def same_output(printed: str, expected: str) -> bool:
    """Word for word on each line that is not blank. Only a number with a decimal point may be a little off."""
    lines = [list(filter(None, map(str.split, text.splitlines()))) for text in (printed, expected)]
    if list(map(len, lines[0])) != list(map(len, lines[1])):
        return False
    return all(map(_same_word, printed.split(), expected.split()))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False
