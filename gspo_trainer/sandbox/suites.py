"""Splits test code into the steps that the tester runs. The code is only parsed here, and never executed."""

import ast
import warnings
from collections.abc import Sequence
from typing import NamedTuple

DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Step(NamedTuple):
    """A piece of test code. One that is no test prepares for those that follow."""

    source: str
    is_test: bool


class Suite(NamedTuple):
    """Tests that call the program's functions."""

    steps: Sequence[Step]
    entries: Sequence[str] = ()  # names that are the program's, even if a built-in or a helper has them
    helpers: str = ""  # code that the tests may use, as far as it runs

    @property
    def size(self) -> int:
        """The number of tests."""
        return sum(step.is_test for step in self.steps)


def parsed(source: str) -> ast.Module:
    """Raises `ValueError` unless it is Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"they are not valid Python: {error}") from None


def suite_of(tests: str | Sequence[str], entry_point: str | None) -> Suite:
    """The suite for test code or for a list of asserts. Raises `ValueError` if they cannot be read."""
    if isinstance(tests, str):
        statements = parsed(tests).body
        entry_point = entry_point or next(filter(None, map(_argument_of_check, statements)), None)
        steps = _steps_of_script(statements, entry_point)
    else:
        steps = _steps_of_list(tests)
    if not any(step.is_test for step in steps):
        raise ValueError(f"{tests!r:.60} asserts nothing")
    if not entry_point:
        return Suite(steps)
    own_name = entry_point.partition("(")[0].partition(".")[0]  # `Solution`, of `Solution().add`
    return Suite(steps, [own_name])


def _steps_of_list(tests: Sequence[str]) -> list[Step]:
    """Each item is one test, as in MBPP."""
    steps = []
    for test in tests:
        statements = parsed(test).body
        if (
            len(statements) == 1
            and isinstance(statements[0], ast.Expr)
            and isinstance(statements[0].value, ast.Compare)
        ):
            test = f"assert {test}"  # or it would pass whatever the program does
        steps.append(Step(test, is_test=True))
    return steps


def _steps_of_script(script: list[ast.stmt], entry_point: str | None) -> list[Step]:
    """Each statement that asserts is one test: at the top level, or in a `check` function as in HumanEval."""
    statements = []
    check = None
    for statement in script:
        if isinstance(statement, ast.FunctionDef) and statement.name == "check" and len(statement.args.args) == 1:
            check = statement
        elif check and _argument_of_check(statement):
            continue
        statements.append(statement)
    if check:
        if not entry_point:
            raise ValueError("they have a check function, but no entry_point says what to give it")
        statements += _call_of(check, entry_point)
    else:
        statements += _calls_of_test_functions(statements)

    tests = [each for each in statements if not isinstance(each, DEFINITIONS) and _holds(each, ast.Assert)]
    runs = [each for each in statements if isinstance(each, ast.Expr | ast.For | ast.If) and _holds(each, ast.Call)]
    return [Step(ast.unparse(each), is_test=each in (tests or runs)) for each in statements]


def _argument_of_check(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id="check"), args=[ast.Name() | ast.Attribute() as argument])):
            return ast.unparse(argument)
    return None


def _call_of(check: ast.FunctionDef, entry_point: str) -> list[ast.stmt]:
    """Its body as top-level statements, so that each assert counts by itself, unless it needs to be in a function."""
    returns = any(_holds(each, ast.Return) for each in check.body if not isinstance(each, DEFINITIONS))
    if returns or _holds(check, ast.Nonlocal):
        return parsed(f"check({entry_point})").body
    parameter = check.args.args[0].arg
    if parameter == entry_point:
        return check.body
    return parsed(f"{parameter} = {entry_point}").body + check.body


def _calls_of_test_functions(statements: list[ast.stmt]) -> list[ast.stmt]:
    """As pytest would call them."""
    names = [each.name for each in statements if isinstance(each, ast.FunctionDef) and not each.args.args]
    return parsed("\n".join(f"assert [{name}()]" for name in names if name.startswith("test"))).body


def _holds(statement: ast.AST, kind: type) -> bool:
    return any(isinstance(node, kind) for node in ast.walk(statement))
