"""The built-in `code`: finds the program in a response by parsing, and runs it on its row's tests in the sandbox."""

import ast
import keyword
import math
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from gspo_trainer.data.columns import Row, Unscorable
from gspo_trainer.rewards.builtin.answers import THINKING_END, completion_text, is_still_thinking
from gspo_trainer.rewards.builtin.code_tests import StdioTest, code_prompt, runnable, tests_of
from gspo_trainer.rewards.calls import Unscored
from gspo_trainer.sandbox.running import FAILURES, UnusableTests, Verdict, run_python, run_suite, sandbox
from gspo_trainer.sandbox.suites import Suite, global_names, parsed

NO_CODE = "no code"
OUTCOMES = ("passed", *FAILURES, NO_CODE)
DECIMAL = re.compile(r"(?<!\S)-?\d*\.\d+(?:[eE][-+]?\d+)?(?!\S)")
TOLERANCE = 1e-6

OPENING = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[ \t]*+([\w+#-]*+)[^`\n]*+\n|<(answer|code)>")
STARTS_INDENTED = re.compile(r"(?:[ \t]*\r?\n)*(?:\t|  )")
FUNCTION = re.compile(r"^def (\w+)", re.MULTILINE)
AFTER_THE_FUNCTION = re.compile(r"^(?:```|if __name__|print\(|assert )", re.MULTILINE)
LOOKS_LIKE_CODE = re.compile(
    r"^(?:(?:async )?def |class |import |from \S+ import |[ \t]*print\(|\w[\w, ]{0,200}=)", re.MULTILINE
)
PROSE = re.compile(rf"(?!.*(?:```|~~~|<answer>|<code>)|(?:{'|'.join(keyword.kwlist)})\b|[\w.]+(?:\(| *=))\S")
READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
FUTURE = re.compile(r"^from __future__ import [\w, ]+\r?\n", re.MULTILINE)
MOST_TRIES = 50  # at parsing one text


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

    def _tests(self, row: Row) -> Suite | list[StdioTest] | Unscored:
        try:
            return tests_of(row, self._column)
        except Unscorable as reason:
            return Unscored(str(reason))

    def _score(self, program: str | None, tests: Suite | list[StdioTest] | Unscored) -> Any:
        if isinstance(tests, Unscored):
            return tests
        if program is None:
            verdict = Verdict(NO_CODE, 0, 1)
        elif isinstance(tests, Suite):
            try:
                verdict = run_suite(program, tests, stops_early=not self._partial)
            except UnusableTests as reason:
                return Unscored(f"the row's tests cannot judge a program: {reason}")
        else:
            verdict = _run_stdio_tests(program, tests, stops_early=not self._partial)
        score = verdict.passed / verdict.total if self._partial else float(verdict.outcome == "passed")
        shares = {outcome.replace(" ", "_"): float(outcome == verdict.outcome) for outcome in OUTCOMES}
        return {"score": score, "outcome": verdict.outcome, **shares}


def same_output(printed: str, expected: str, has_decimals: bool = False) -> bool:
    """Word for word on each line that is not blank. Only a number with a decimal point may be a little off.

    `has_decimals` says that the problem's answers are real numbers, so that 1.0 is right for 1.
    """
    lines = [list(filter(None, map(str.split, text.splitlines()))) for text in (printed, expected)]
    if list(map(len, lines[0])) != list(map(len, lines[1])):
        return False
    return all(_same_word(*words, has_decimals) for words in zip(printed.split(), expected.split(), strict=True))


def program_in(completion: str, prompt_text: str = "", start: str = "", names: Collection[str] = ()) -> str | None:
    """The program that a response gives, or None.

    `start` is the prompt, if that is the program's beginning. `names` are those that the tests take from the program.
    """
    if is_still_thinking(completion, prompt_text):
        return None
    reply = THINKING_END.split(completion)[-1]
    head = start if start.endswith("\n") else start + "\n"
    if start and STARTS_INDENTED.match(reply):
        return head + AFTER_THE_FUNCTION.split(reply)[0]
    blocks = []
    for is_labelled, code in _blocks(reply, prompt_text):
        whole = textwrap.dedent(code)
        redefines = {*FUNCTION.findall(start)} & {*FUNCTION.findall(whole)}
        continues = start and STARTS_INDENTED.match(code) and not redefines
        blocks.append((is_labelled, head + code if continues else whole))
    if not blocks:
        return None
    program = _assembled(blocks, names)
    if not program.startswith(start):
        program = f"{runnable(start)}\n{program}"
    return "".join(FUTURE.findall(program)) + FUTURE.sub("", program)  # nothing may come before those


def _run_stdio_tests(program: str, tests: list[StdioTest], stops_early: bool) -> Verdict:
    """The expected output never leaves this process."""
    outcomes = []
    has_decimals = any(DECIMAL.search(test.stdout) for test in tests)
    for test in tests:
        execution = run_python(program, test.stdin)
        if execution.outcome != "finished":
            outcomes.append(execution.outcome)
        else:
            outcomes.append("passed" if same_output(execution.stdout, test.stdout, has_decimals) else "wrong")
        if outcomes[-1] == "time" or (stops_early and outcomes[-1] != "passed"):
            break
    failures = [outcome for outcome in outcomes if outcome != "passed"]
    return Verdict(failures[0] if failures else "passed", outcomes.count("passed"), len(tests))


def _same_word(printed: str, expected: str, has_decimals: bool) -> bool:
    if printed == expected or not ("." in expected or (has_decimals and "." in printed)):
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    except ValueError:
        return False


def _assembled(blocks: list[tuple[bool, str]], names: Collection[str]) -> str:
    """The last block that defines a tested name, or else reads input, with the blocks that define what it lacks."""
    tested = "|".join(map(re.escape, names))
    defines_a_name = re.compile(rf"\b(?:def|class) (?:{tested}) *[(:]|^(?:{tested}) *[=:]", re.MULTILINE)
    sign = defines_a_name if names else READS_INPUT
    ranks = [
        (bool(sign.search(code)), is_labelled, bool(LOOKS_LIKE_CODE.search(code)), place)
        for place, (is_labelled, code) in enumerate(blocks)
    ]
    unused = {place: _names_in(code) for place, (_, code) in enumerate(blocks)}
    chosen, lacking, defined = [max(ranks)[-1]], set(names), set()
    for place in chosen:  # which grows
        bound, read = unused.pop(place)
        defined |= bound
        lacking = (lacking | read) - defined
        chosen += [other for other in unused if unused[other][0] & lacking][-1:]
    order = sorted(chosen) if names else reversed(chosen)  # a script needs its helpers before it runs
    return "\n".join(blocks[place][1] for place in order)


def _blocks(reply: str, prompt_text: str = "") -> Iterator[tuple[bool, str]]:
    """Each piece of Python, and whether it is marked as that."""
    prefill = OPENING.split(prompt_text)[-1] if prompt_text.count("```") % 2 else ""
    rest, has_code = reply, False
    for text in filter(None, (prefill and prefill + reply, reply)):  # no fence, or one that the prompt opened
        code, after = _up_to("```", _without_prose(text))
        if LOOKS_LIKE_CODE.search(code) and _is_python(code):
            yield False, code
            rest, has_code = "```" * (after.count("```") % 2) + after, True
            break
    while opening := OPENING.search(rest):
        fence, label, tag = opening.groups()
        if tag:
            inside, _, rest = rest[opening.end() :].partition(f"</{tag}>")
            found = [(True, code) for _, code in _blocks(inside.replace(opening[0], "").lstrip(" "))]
        else:
            code, rest = _up_to(fence, rest[opening.end() :])
            is_python = code.strip() and re.fullmatch(r"|py(?:thon)?3?", label.lower())
            found = [(bool(label), code)] if is_python else []
        has_code |= any(LOOKS_LIKE_CODE.search(code) or is_labelled for is_labelled, code in found)
        yield from found
    if not has_code and LOOKS_LIKE_CODE.search(bare := reply.partition("```")[0]):  # broken code, which is an error
        yield False, bare


def _up_to(fence: str, text: str) -> tuple[str, str]:
    """A block's code, and what follows its closing fence. A fence inside a string closes nothing."""
    ends = list(re.finditer(rf"^[ \t]*{fence}[`~]*+(?!\w)", text, re.MULTILINE))[:MOST_TRIES]
    ends += [*re.finditer(r"\Z", text), *list(re.finditer(fence, text))[:MOST_TRIES]]
    end = next((each for each in ends if _is_python(text[: each.start()])), ends[0])
    return text[: end.start()], text[end.end() :]


def _without_prose(text: str) -> str:
    """Drop the sentences around code that has no fence. A line of broken code stays, and fails."""
    lines = text.split("\n")
    for _ in range(MOST_TRIES):
        try:
            with warnings.catch_warnings(action="ignore"), suppress(ValueError, RecursionError, MemoryError):
                ast.parse("\n".join(lines))
            break
        except SyntaxError as error:
            place = min(error.lineno or 1, len(lines)) - 1
        if not PROSE.match(lines[place]):
            break
        del lines[place]
    return "\n".join(lines)


def _is_python(code: str) -> bool:
    with suppress(ValueError):
        return bool(parsed(textwrap.dedent(code)))
    return False


def _names_in(code: str) -> tuple[set[str], set[str]]:
    with suppress(ValueError):
        return global_names(parsed(code))
    return set(), set()
