"""Checks a user's YAML file before it is loaded: its size, and backslashes in double quotes."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from gspo_trainer.config.escapes import in_single_quotes, swallowed_backslash
from gspo_trainer.errors import UserError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # with every alias counted as what it stands for
MAX_DEPTH = 30
SHOWN_CHARACTERS = 120


def check_yaml(path: Path) -> None:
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
        advice = f"Write it in single quotes: {in_single_quotes(node.value)}"
    raise UserError(
        f"{path}, line {node.start_mark.line + 1}: in double quotes, YAML reads the {command[:2]} of {command} "
        f"as a control character. {advice}\n"
        "A run that was started from this file continues as it was with: gspo-train RUN_FOLDER"
    )
