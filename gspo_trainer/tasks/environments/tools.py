"""The functions that the model can call: their schemas, and what it reads after calling one."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from gspo_trainer.config.schema import RolloutConfig
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.tools import Tools
from gspo_trainer.tasks.environments.threads import UserThread
from gspo_trainer.types import Play, ToolUse, waited

Function = Callable[..., Any]


def schemas_of(functions: Sequence[Function]) -> Tools:
    """What the model is told of each function, from its name, its type hints and its docstring."""
    schemas = list(map(_schema, functions))
    names = [function.__name__ for function in functions]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two tools are called '{name}'. The model calls a tool by its name, so rename one.")
    return schemas


def _schema(function: Function) -> dict[str, Any]:
    if not hasattr(function, "__name__") or isinstance(function, type):
        raise UserError(f"A tool must be a function, not {function!r:.80}. For a class, set environment.")
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise UserError(
            f"The tool '{function.__qualname__}' needs a type hint for each argument, and a docstring that describes "
            f"each under 'Args:'. {error}"
        ) from None


class Toolbox:
    """The tools of one episode."""

    def __init__(
        self, functions: Sequence[Function], schemas: Tools, thread: UserThread, limits: RolloutConfig
    ) -> None:
        self.schemas = schemas
        self._functions = {function.__name__: function for function in functions}
        self._thread = thread
        self._limits = limits

    def run(self, call: dict[str, Any]) -> Play[tuple[dict[str, Any], ToolUse]]:
        """The message that answers one of a reply's `tool_calls`, and the record of it. No failure is raised."""
        name = call["function"]["name"]
        if name not in self._functions:
            return self._message(name, {"error": f"Tool {name} not found."}), ToolUse(None, failed=True)
        function = partial(self._functions[name], **deepcopy(call["function"]["arguments"]))
        outcome = yield from waited(self._thread.call(function, self._limits.tool_timeout))
        result = outcome.value
        if outcome.error is not None:
            result = {"error": str(outcome.error)}
        return self._message(name, result), ToolUse(name, outcome.error is not None, outcome.seconds)

    def _message(self, name: str, result: Any) -> dict[str, Any]:
        text = str(result)
        limit = self._limits.max_result_chars
        if len(text) > limit:
            text = f"{text[:limit]}\n[{len(text) - limit} more characters were cut]"
        return {"role": "tool", "name": name, "content": text}
