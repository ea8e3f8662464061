"""Finds a row's tests, in the layouts of MBPP, HumanEval, APPS, TACO, LiveCodeBench and verl's code data."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gspo_trainer.data.columns import BadRow, Row, Unscorable, find_column
from gspo_trainer.sandbox.suites import Step, Suite, parsed, suite_of

# MBPP+ has the first two, and `test` is the stricter.
TEST_COLUMNS = ("test", "test_list", "tests", "input_output", "test_cases", "answer")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
# The data has been through JSON, so a tuple counts as a list.
SAME_RESULT = """
def same_result(got, expected):
    import json, math
    def same(one, other):
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(map(same, one, other))
        if isinstance(one, (int, float)) and isinstance(other, float):
            return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-6)
        return one == other
    def plain(value):
        return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else value.tolist()
    return same(json.loads(json.dumps(got, default=plain)), expected)
"""


class StdioTest(NamedTuple):
    """A program's input, and what it should print."""

    stdin: str
    stdout: str


def tests_of(row: Row, column: str | None) -> Suite | list[StdioTest]:
    """Raises `BadRow` if the row has no column of tests, and `Unscorable` if they cannot be read."""
    found = [find_column(name, row) for name in ([column] if column else TEST_COLUMNS)]
    columns = list(filter(None, found))
    if not columns:
        wanted = column or ", ".join(TEST_COLUMNS)
        raise BadRow(
            f"the reward 'code' finds no tests: it looks in {wanted}, and the columns are {', '.join(row)}. "
            "Name the column in rewards.code.args.column."
        )
    name = next((each for each in columns if row[each]), columns[0])
    try:
        return _read(_from_json(row[name]), row)
    except (ValueError, KeyError, TypeError) as error:
        reason = f"they lack {error}" if isinstance(error, KeyError) else error
        raise Unscorable(f"'code' cannot use the tests in '{name}': {reason}") from None


def code_prompt(row: Row) -> str:
    """The row's prompt if it is the start of the program, as in HumanEval. Otherwise nothing."""
    prompt = row.get("prompt")
    if isinstance(prompt, str) and "def " in prompt:
        for ending in ("", "\n    pass\n"):  # it may stop at a function's header
            with suppress(ValueError):
                parsed(prompt + ending)
                return prompt
    return ""


def runnable(prompt: str) -> str:
    """A `code_prompt` that can run by itself, for its imports and its helpers."""
    return prompt.rstrip() + " pass\n" if prompt.rstrip().endswith(":") else prompt


def _from_json(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(cell)
    return cell


def _read(cell: Any, row: Row) -> Suite | list[StdioTest]:
    if not cell:
        raise ValueError("there are none")
    if isinstance(cell, Mapping):
        return _read_pairs(cell["inputs"], cell["outputs"], _function_of(cell, row), row)
    if isinstance(cell, list) and all(isinstance(each, Mapping) for each in cell):
        inputs, outputs = [each["input"] for each in cell], [each["output"] for each in cell]
        return _read_pairs(inputs, outputs, _function_of(cell[0], row), row)
    if not isinstance(cell, str | list):
        raise ValueError(f"{cell!r:.60} is neither test code nor inputs with outputs")
    set_up = "\n".join(_as_text(row[name]) for name in SETUP_COLUMNS if row.get(name))
    return suite_of(cell, row.get("entry_point"), runnable(code_prompt(row)), set_up, _functions_in(row.get("code")))


def _function_of(tests: Mapping[str, Any], row: Row) -> str | None:
    """The function that the inputs are for, or None if they are standard input."""
    if tests.get("testtype") == "stdin":
        return None
    for place in (tests, _from_json(tests.get("metadata")), _from_json(row.get("metadata")), row):
        if isinstance(place, Mapping) and (name := place.get("fn_name") or place.get("func_name")):
            return name
    if tests.get("testtype") == "functional":
        raise ValueError("they are functional, but no func_name in metadata says what to call")
    return None


def _functions_in(solution: Any) -> list[str]:
    """A few of MBPP's problems ask for a function with a built-in's name, such as `sum`. Their solutions show it."""
    with suppress(ValueError, TypeError):
        return [each.name for each in parsed(solution).body if isinstance(each, ast.FunctionDef)]
    return []


def _read_pairs(inputs: list[Any], outputs: list[Any], function: str | None, row: Row) -> Suite | list[StdioTest]:
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
    if not function:
        return [StdioTest(_as_text(given), _as_text(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
    if not function.isidentifier():
        raise ValueError(f"{function!r:.60} is not the name of a function")
    if all(isinstance(each, list) and len(each) == 1 for each in outputs):
        if "starter_code" in row or row.get("data_source") in ("apps", "taco"):  # these wrap results in one more list
            outputs = [each[0] for each in outputs]
        elif len(outputs) > 2:
            raise ValueError("every output is a list of one item, which may be the result or only wrap it, as in APPS")
    steps = [Step(f"from json import loads as from_json\n{SAME_RESULT}", is_test=False)]
    for arguments, expected in zip(inputs, outputs, strict=True):
        if isinstance(arguments, str):  # verl's: a line of JSON for each argument, and one for the result
            arguments = list(map(json.loads, arguments.strip().split("\n")))
            expected = json.loads(expected)
        call = f"{function}(*from_json({json.dumps(arguments)!r}))"
        steps.append(Step(f"assert same_result({call}, from_json({json.dumps(expected)!r}))", is_test=True))
    return Suite(steps, [function])


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)
