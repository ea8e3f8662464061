"""Splits test code into steps, and decides which of its names are the program's. It is only parsed here, never run."""

import ast
import builtins
import symtable
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gspo_trainer.sandbox.guest import USUAL_NAMES

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef
STANDARD = {*vars(builtins), *USUAL_NAMES}
# Tests check a result with these, so a program that could replace one could pass anything.
CHECKING = {"abs", "all", "any", "bool", "dict", "float", "int", "isclose", "isinstance", "iter", "len", "list"}
CHECKING |= {"next", "print", "range", "set", "sorted", "str", "tuple", "type", "AssertionError"}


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
    return Suite(steps, *_tested_names(whole, parsed(prompt), entries), prompt)


def parsed(source: str) -> ast.Module:
    """Raises `ValueError` unless it is Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"they are not valid Python: {error}") from None


def global_names(tree: ast.AST) -> tuple[set[str], set[str]]:
    """Those that the code binds, and those that it reads."""
    try:
        tables = [symtable.symtable(ast.unparse(tree), "code.py", "exec")]
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"they are not valid Python: {error}") from None
    for table in tables:
        tables += table.get_children()
    symbols = [symbol for table in tables for symbol in table.get_symbols() if symbol.is_global()]
    bound = {each.get_name() for each in tables[0].get_symbols() if each.is_local()}
    return bound, {each.get_name() for each in symbols if each.is_referenced()}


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
    for each in statements:
        if isinstance(each, ast.ClassDef) and "Test" in f"{each.name} {list(map(ast.unparse, each.bases))}":
            raise ValueError("test classes are not supported")
    functions = [each for each in statements if isinstance(each, FUNCTIONS)]
    checkers: set[str] = set()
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


def _tested_names(tests: ast.Module, prompt: ast.Module, entries: Collection[str]) -> tuple[list[str], list[str]]:
    """The program's names, and the prompt's finished helpers that the tests use. `entries` are among the first."""
    bound, read = global_names(tests)
    called = {ast.unparse(node.func) for node in ast.walk(tests) if isinstance(node, ast.Call)} & read - bound
    defined = {each.name: each for each in prompt.body if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    others = STANDARD | (sys.stdlib_module_names - called) | global_names(prompt)[0]
    own = (read - bound - (others - set(defined))).union(entries)
    helpers = {name for name in own.difference(entries) if name in defined and _is_finished(defined[name])}
    if not entries:
        for names in (global_names(node)[1] for node in ast.walk(tests) if isinstance(node, ast.Assert)):
            if len(names & own) == 1:  # a function that is checked by itself is no helper
                helpers -= names
            elif own and names <= STANDARD:  # nor is `filter` the built-in, where the test would then check nothing
                own |= (names & called) - CHECKING
    if not own:
        own = called - CHECKING or called
        if len(own) != 1:
            raise ValueError("they never call the program, or no entry_point says which name is the program's")
    return (sorted(own), []) if own == helpers else (sorted(own - helpers), sorted(helpers))


def _is_finished(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    """A function with a body, or a class that only holds data."""
    if isinstance(definition, ast.ClassDef):
        methods = [each for each in definition.body if isinstance(each, ast.FunctionDef)]
        return all(each.name.startswith("_") and _is_finished(each) for each in methods)
    return not all(isinstance(each, ast.Pass | ast.Expr | ast.Raise) for each in definition.body)
