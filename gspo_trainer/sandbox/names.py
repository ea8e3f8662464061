"""Decides which of the names in a row's tests are the program's. The code is only parsed here."""

import ast
import builtins
import symtable
import sys
from collections.abc import Collection

from gspo_trainer.sandbox.tester import USUAL_NAMES

STANDARD = {*vars(builtins), *USUAL_NAMES}
# Tests check a result with these, so a program that could replace one could pass anything.
CHECKING = {"abs", "all", "any", "bool", "dict", "float", "int", "isclose", "isinstance", "iter", "len", "list"}
CHECKING |= {"next", "print", "range", "set", "sorted", "str", "tuple", "type", "AssertionError"}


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


def tested_names(tests: ast.Module, prompt: ast.Module, entries: Collection[str]) -> tuple[list[str], list[str]]:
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
