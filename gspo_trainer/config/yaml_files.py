"""Reads and writes configs as YAML, and refuses a file that is too large or whose backslashes were lost."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import ReaderError

from gspo_trainer.config.schema import Config
from gspo_trainer.config.secrets import masked, with_references_as_text
from gspo_trainer.config.validation import escaped, explain, parse_config
from gspo_trainer.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # with every alias counted as what it stands for
MAX_DEPTH = 30
SHOWN_CHARACTERS = 120
# Nobody means a backspace or a form feed in a setting. A tab or new line is suspect only if a command goes on.
SWALLOWED = re.compile(
    "[\0\a\b\f\v\x1b][a-z]*"
    "|[\x85\u2028\u2029][a-z]+"
    "|\t(?:ext(?:bf|it|rm)?|imes|heta|frac)\\b"
    "|\r(?:ight(?:arrow)?|angle)\\b"
    "|\n(?:eq|abla)\\b"
)
LETTERS = dict(zip("\0\a\b\f\v\x1b\x85\u2028\u2029\t\r\n", "0abfveNLPtrn", strict=True))


def to_yaml(config: Config) -> str:
    """Write a config as YAML text that `from_yaml` reads back unchanged, but with references in place of any keys."""
    return OmegaConf.to_yaml(OmegaConf.create(masked(escaped(asdict(config)))))


def from_yaml(path: Path) -> Config:
    """Read and check a config that `to_yaml` wrote. References to keys stay as they are, so none need be set."""
    values = OmegaConf.to_container(OmegaConf.create(with_references_as_text(read_yaml(path))), resolve=True)
    return parse_config(cast(dict[str, Any], values))


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a file that must hold keys with values."""
    values = load_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys with values, as in 'steps: 100', and not a list.")
    return values


def load_yaml(path: Path) -> dict[Any, Any] | list[Any]:
    """Read the mapping or list in a file, and leave its interpolations as they are."""
    try:
        if not is_saved_by_a_run(path):  # whatever a run was started with, its own copy must open
            _check_yaml(path)
        with path.open("rb") as file:  # YAML's reader knows UTF-8 and UTF-16
            values = OmegaConf.to_container(OmegaConf.load(file))
    except ReaderError:
        raise UserError(f"{path} is not UTF-8 text, or holds control characters. Save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot read {path}: {explain(error)}") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        if "double-quoted scalar" in reason and "escape" in reason:
            reason += ". For a backslash, put the text in single quotes, or double the backslash."
        if "mapping values are not allowed" in reason:
            reason += (
                ". On that line or the one before, a value with ': ' lacks its quotes, the indentation is off, "
                "or a key's colon has no plain space after it. Pasted text may hold no-break spaces."
            )
        raise UserError(f"Cannot read {path}: {reason}") from None
    return cast(dict[Any, Any] | list[Any], values)


def is_saved_by_a_run(path: Path) -> bool:
    """Whether this is the config of a run or of a checkpoint, and not a file that the user wrote."""
    return path.name == "config.yaml" and any(path.with_name(marker).exists() for marker in ("run.json", "state.json"))


def swallowed_backslash(text: str) -> str | None:
    """The first command of LaTeX or a regular expression whose backslash and letter have become a control character."""
    found = SWALLOWED.search(text)
    return _as_typed(found) if found else None


def _check_yaml(path: Path) -> None:
    """Refuse a file that is far larger than any config, or whose text is not what was typed."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MB, the limit for a config. Data belongs in data.path.")
    with path.open("rb") as file:
        root = yaml.compose(file, yaml.SafeLoader)
    for count, node in enumerate(_nodes(root, path, depth=0)):
        if count > MAX_VALUES:
            raise UserError(f"{path} has more than {MAX_VALUES:,} values, the limit for a config.")
        if isinstance(node, yaml.ScalarNode) and node.style == '"':
            _check_backslashes(node, path)


def _nodes(node: yaml.Node | None, path: Path, depth: int) -> Iterator[yaml.Node | None]:
    if depth > MAX_DEPTH:
        raise UserError(f"{path} is nested more than {MAX_DEPTH} levels deep, the limit for a config.")
    yield node
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = node.value
    elif isinstance(node, yaml.MappingNode):
        children = [value for _, value in node.value]
    for child in children:
        yield from _nodes(child, path, depth + 1)


def _check_backslashes(node: yaml.ScalarNode, path: Path) -> None:
    command = swallowed_backslash(node.value)
    if not command:
        return
    advice = f"Double the backslash, as in \\{command}"
    if len(node.value) <= SHOWN_CHARACTERS and "\n" not in node.value:
        typed = SWALLOWED.sub(_as_typed, node.value).replace("'", "''")
        advice = f"Write it in single quotes: '{typed}'"
    raise UserError(
        f"{path}, line {node.start_mark.line + 1}: in double quotes, YAML reads the {command[:2]} of {command} "
        f"as a control character. {advice}\n"
        "A run that was started from this file continues as it was with: gspo-train RUN_FOLDER"
    )


def _as_typed(found: re.Match[str]) -> str:
    return f"\\{LETTERS[found[0][0]]}{found[0][1:]}"
