"""Keeps keys out of all that a run writes: in their place stands the environment variable that holds them."""

import os
import re
from collections.abc import Callable
from itertools import count
from typing import Any

# Lists the variables that hold keys. It is in the environment as they are, so that the ranks we start have it too.
NAMES = "GSPO_SECRET_VARIABLES"
REFERENCE = re.compile(r"\$\{oc\.env:\s*(\w+)")
SECRET_NAME = re.compile(
    r"(?i)(api[_-]?key|secret|(secret|access|private)[_-]key|password|passwd|credentials?|authorization|^auth"
    r"|^token|(hf|hub|api|auth|access|bearer)[_-]token)$"
)
PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
OPEN = "args", "env_args", "url", "mcp"
SHORTEST = 8  # a shorter value may be part of any text, so it counts only as the whole value of a key's setting


def register_secrets(settings: dict[str, Any], unresolved: dict[str, Any]) -> None:
    """Note the keys in a job's settings. One that is written out is given a variable, for this process."""
    _in_open_places(unresolved, _register_references)
    _in_open_places(settings, _register_literal)


def masked(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with `${oc.env:NAME}` for each key."""
    return _in_open_places(settings, without_secrets)


def with_references_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Masked settings in which resolving leaves the references alone."""
    return _in_open_places(settings, lambda text, _: re.sub(r"(?<!\\)(?=\$\{oc\.env:)", r"\\", text))


def without_secrets(text: str, setting: str = "") -> str:
    """Also for text that may quote a key, as a server's error does."""
    for variable in _names():
        secret = os.environ.get(variable, "")
        if len(secret) >= SHORTEST or (secret == text != "" and SECRET_NAME.search(setting)):
            text = text.replace(secret, f"${{oc.env:{variable}}}")
    return text


def _register_references(text: str, setting: str) -> str:
    os.environ[NAMES] = " ".join(dict.fromkeys([*_names(), *REFERENCE.findall(text)]))
    return text


def _register_literal(text: str, setting: str) -> str:
    for secret in [text] if SECRET_NAME.search(setting) else PASSWORD_IN_URL.findall(text):
        if secret and without_secrets(secret, setting) == secret:
            stem = "GSPO_" + re.sub(r"\W", "_", setting.upper())
            variable = next(each for number in count(1) if (each := f"{stem}_{number}") not in _names())
            os.environ |= {variable: secret, NAMES: " ".join([*_names(), variable])}
    return text


def _names() -> list[str]:
    return os.environ.get(NAMES, "").split()


def _in_open_places(value: Any, change: Callable[[str, str], str], name: str = "", is_open: bool = False) -> Any:
    """Change each text that is handed on to other code: any `args`, and the addresses of servers."""
    if isinstance(value, dict):
        return {key: _in_open_places(item, change, str(key), is_open or key in OPEN) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_open_places(item, change, name, is_open) for item in value]
    return change(value, name) if is_open and isinstance(value, str) else value
