"""The functions that the model can call: their schemas, and what it reads after calling one."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.data.columns import BadRow, Tools
from gspo_trainer.data.images import returned_content
from gspo_trainer.data.messages import function_name
from gspo_trainer.environments.threads import Outcome, UserThread
from gspo_trainer.errors import EpisodeFailed, Outage, RunError, Unreachable, UserError, summary
from gspo_trainer.pictures import as_parts, from_parts
from gspo_trainer.sandbox.running import run_python
from gspo_trainer.types import Routine, ToolUse
from gspo_trainer.user_code import find_callable

Function = Callable[..., Any]
PARAMETER_KEYS = "parameters", "input_schema", "inputSchema"  # as OpenAI, Anthropic and MCP have it


# The built-in tool. Its docstring is what the model reads.
def python(code: str) -> str:
    """Run a Python program, and get what it prints. Each call starts afresh, with no network and no files.

    Args:
        code: The program.
    """
    execution = run_python(code, shows_last_value=True)
    return (execution.stdout + execution.stderr).rstrip() or "The program printed nothing."


class Tool:
    """A function with a schema that is given, and not read from its docstring."""

    def __init__(self, schema: Any, function: Function) -> None:
        definition = schema.get("function") or schema if isinstance(schema, dict) else {}
        if not (function_name(definition) and callable(function)):
            raise UserError(f"A tool needs a function and a schema with a name, not {(schema, function)!r:.200}.")
        parameters = next(filter(None, map(definition.get, PARAMETER_KEYS)), {"type": "object", "properties": {}})
        self.__name__ = definition["name"]
        described = {"name": self.__name__, "description": definition.get("description") or ""}
        self.schema = {"type": "function", "function": described | {"parameters": parameters}}
        self._function = function

    def __call__(self, /, **arguments: Any) -> Any:
        return self._function(**arguments)


def load_tools(entry: dict[str, Any]) -> list[Function]:
    """What an entry's `fn` names: a function, or a list of functions and of (schema, function) pairs."""
    found = find_callable(entry["fn"], "tools", or_else=list)
    if "schema" in entry:
        return [Tool(entry["schema"], found)]
    return [
        Tool(*each) if isinstance(each, tuple) else each for each in (found if isinstance(found, list) else [found])
    ]


def schemas_of(functions: Sequence[Function]) -> Tools:
    """What the model is told of each function, from its name, its type hints and its docstring."""
    schemas = list(map(_schema, functions))
    names = [function.__name__ for function in functions]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two tools are called '{name}'. The model calls a tool by its name, so rename one.")
    return schemas


class Toolbox:
    """The tools of one episode."""

    def __init__(
        self, functions: Sequence[Function], schemas: Tools, thread: UserThread, limits: RolloutConfig
    ) -> None:
        self.schemas = schemas
        self._functions = {function.__name__: function for function in functions}
        self._thread = thread
        self._limits = limits

    def run(self, call: dict[str, Any]) -> Routine[tuple[dict[str, Any], ToolUse]]:
        """The message that answers one of a reply's `tool_calls`, and the record of it."""
        name = call["function"]["name"]
        if name not in self._functions:
            return self._message(name, _error_text(f"Tool {name} not found.")), ToolUse(None, failed=True)
        function = self._functions[name]
        # The sandbox keeps its own time, which leaves out the wait for a core.
        seconds = None if function is python else self._limits.tool_timeout
        arguments = deepcopy(call["function"]["arguments"])
        outcome = yield from self._thread.run(partial(function, **arguments), seconds)
        if outcome.error is None and (shown := shown_by(outcome.value, f"The tool '{name}'")):
            parts = [self._cut(part) if isinstance(part, str) else part for part in as_parts(shown)]
            return {"role": "tool", "name": name} | from_parts(parts), ToolUse(name, False, outcome.seconds)
        text, failed = _result_text(outcome)
        return self._message(name, text), ToolUse(name, failed, outcome.seconds)

    def _message(self, name: str, text: str) -> dict[str, Any]:
        return {"role": "tool", "name": name, "content": self._cut(text)}

    def _cut(self, text: str) -> str:
        limit = self._limits.max_result_chars
        return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit} more characters were cut]"


def shown_by(value: Any, owner: str) -> dict[str, Any] | None:
    """The fields of a message, if the user's code has returned any image."""
    try:
        return returned_content(value)
    except BadRow as error:
        raise EpisodeFailed(f"{owner} returned this: {error}") from None


def _schema(function: Function) -> dict[str, Any]:
    if isinstance(function, Tool):
        return function.schema
    if not hasattr(function, "__name__") or isinstance(function, type):
        raise UserError(f"A tool must be a function, not {function!r:.80}. For a class, set environment.")
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        why = "In TRL's form, every public method is a tool. " if inspect.ismethod(function) else ""
        raise UserError(
            f"{why}The tool '{function.__qualname__}' needs a type hint for each argument, "
            f"and a docstring that describes each under 'Args:', or else a schema of its own. {error}"
        ) from None


def _result_text(outcome: Outcome) -> tuple[str, bool]:
    """What the model reads, and whether that is an error."""
    if isinstance(outcome.error, RunError):  # as from a sandbox that is out of order, which is not the model's doing
        raise outcome.error if isinstance(outcome.error, Outage) else Unreachable(str(outcome.error))
    try:
        if outcome.error is not None:
            return _error_text(str(outcome.error)), True
        return str(outcome.value), False
    except Exception as error:  # as for a number with too many digits
        return _error_text(summary(error)), True


def _error_text(reason: str) -> str:
    return str({"error": reason})
