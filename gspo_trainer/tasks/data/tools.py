"""Reads the tool definitions in a row's `tools` column."""

import json
from functools import lru_cache
from typing import Any

Tools = list[dict[str, Any]]

# Beside a name, any of these tells a definition from some other record.
DEFINING_KEYS = ("description", "parameters", "input_schema", "inputSchema")


def read_tools(cell: Any) -> Tools | None:
    """Read a list of tool definitions, or its JSON text. An empty cell has none, and any other value gives None."""
    if isinstance(cell, str):
        return _parse_tools(cell)
    if cell is None or cell != cell:  # pandas leaves NaN in an empty cell
        return []
    if _are_tools(cell):
        return _without_nulls(cell)
    return None


def function_name(tool: Any) -> str | None:
    """Find the name in a tool's definition or in a call to it, with or without OpenAI's `function` around it."""
    if not isinstance(tool, dict):
        return None
    function = tool.get("function") or tool
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function["name"]
    return None


@lru_cache(maxsize=64)  # most rows offer the same tools
def _parse_tools(text: str) -> Tools | None:
    if text.strip() in ("", "null"):
        return []
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if _are_tools(parsed):
        return parsed
    return None


def _are_tools(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_tool, value))


def _is_tool(item: Any) -> bool:
    if function_name(item) is None:
        return False
    return bool(item.get("function")) or any(item.get(key) is not None for key in DEFINING_KEYS)


def _without_nulls(value: Any) -> Any:
    """Remove the keys that Arrow adds because another tool has them, which would show as parameters of this one."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
