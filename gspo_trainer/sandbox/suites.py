"""Splits test code into the steps that the tester runs. The code is only parsed here, and never executed."""

import ast
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from gspo_trainer.sandbox.names import tested_names

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef


class Step(NamedTuple):
    """A piece of test code. One that is no test prepares for those that follow."""

    source: str
    is_test: bool


class Suite(NamedTuple):
    """Tests that call the program's functions."""

    steps: Sequence[Step]
    entries: Sequence[str]  # names that are the program's, even if a built-in or the prompt has them
    helpers: Sequence[str] = ()  # names that the tests take from the prompt
    prompt: str = ""  # code that the tests may use, as far as it runs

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


def suite_of(
    tests: str | Sequence[str], entry_point: str | None, prompt: str = "", set_up: str = "", entries: Sequence[str] = ()
) -> Suite:
    """The suite for test code or for a list of asserts. Raises `ValueError` if they cannot be read."""
    if isinstance(tests, str):
        statements = parsed(tests).body
        entry_point = entry_point or next(filter(None, map(_argument_of_check, statements)), None)
        steps = _steps_of_script(statements, entry_point)
    else:
        steps = _steps_of_list(tests)
    if not any(step.is_test for step in steps):
        raise ValueError(f"{tests!r:.60} asserts nothing")
    if entry_point:
        entries = [entry_point.partition("(")[0].partition(".")[0]]  # `Solution`, of `Solution().add`
    steps = [Step(set_up, is_test=False), *steps]
    whole = parsed("\n".join(step.source for step in steps))
    return Suite(steps, *tested_names(whole, parsed(prompt), entries), prompt)


def _steps_of_list(tests: Sequence[str]) -> list[Step]:
    """Each item that checks something is one test, as in MBPP."""
    items = [parsed(test).body for test in tests]
    checkers = _checkers([statement for item in items for statement in item])
    steps = []
    for statements in items:
        match statements:
            case [ast.Expr(value=ast.Call(func=ast.Name(id="print")) | ast.Constant())]:
                pass
            case [ast.Expr(value=condition) as bare] if not _checks(bare, checkers):
                statements = [ast.Assert(condition)]  # or it would pass whatever the program does
        statements += _calls_of_test_functions(statements)
        source = "\n".join(map(ast.unparse, statements))
        steps.append(Step(source, is_test=any(_checks(each, checkers) for each in statements)))
    return steps


def _steps_of_script(script: list[ast.stmt], entry_point: str | None) -> list[Step]:
    """Each statement that checks something is one test: at the top level, or in a `check` function as in HumanEval."""
    statements = []
    check = None
    for statement in script:
        if isinstance(statement, ast.FunctionDef) and statement.name == "check" and len(statement.args.args) == 1:
            check = statement
        elif check and _argument_of_check(statement):
            continue
        statements.append(statement)
    if check and entry_point:
        statements += _call_of(check, entry_point)
    elif check:
        raise ValueError("they have a check function, but no entry_point says what to give it")
    statements += _calls_of_test_functions(statements)
    checkers = _checkers(statements)
    return [Step(ast.unparse(each), is_test=_checks(each, checkers)) for each in statements]


def _checkers(statements: list[ast.stmt]) -> set[str]:
    """The names of the tests' own functions that check something."""
    checkers: set[str] = set()
    functions = []
    for statement in statements:
        if isinstance(statement, FUNCTIONS):
            functions.append(statement)
        elif (
            isinstance(statement, ast.ClassDef)
            and "Test" in f"{statement.name} {list(map(ast.unparse, statement.bases))}"
        ):
            raise ValueError("test classes are not supported")
    for function in [*functions, *reversed(functions)]:  # a helper may be defined before its user, or after
        if any(_checks(each, checkers) for each in function.body):
            checkers.add(function.name)
    return checkers


def _checks(statement: ast.stmt, checkers: set[str]) -> bool:
    """Whether running it could fail because of a wrong result. `assert True` could not."""
    if isinstance(statement, DEFINITIONS):
        return False
    for node in ast.walk(statement):
        match node:
            case ast.Assert(test=ast.Constant(value=True)):
                pass
            case ast.Assert() | ast.Raise():
                return True
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                if name in checkers or name.startswith("assert") or name in ("raises", "fail"):
                    return True
    return False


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
    """As pytest would call them, unless the code does so itself."""
    mentioned = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    calls = []
    for each in statements:
        if isinstance(each, FUNCTIONS) and each.name.startswith("test") and each.name not in mentioned:
            if each.args.args:
                raise ValueError(f"{each.name} has parameters, and nothing calls it")
            call = "{}()" if isinstance(each, ast.FunctionDef) else "__import__('asyncio').run({}())"
            calls += parsed(call.format(each.name)).body
    return calls


def _holds(statement: ast.AST, kind: type) -> bool:
    return any(isinstance(node, kind) for node in ast.walk(statement))
