"""Finds recipes and users' YAML files, and the files that they build on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gspo_trainer.config.validation import TOP_LEVEL_KEYS
from gspo_trainer.config.yaml_files import load_yaml, read_yaml
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.storage.formats import EXPORT_MARKER

PACKAGE = Path(__file__).parent.parent
CONFIGS = PACKAGE / "configs"  # where a wheel puts them
if not CONFIGS.is_dir():
    CONFIGS = PACKAGE.parent / "configs"  # where a checkout has them
BASE = CONFIGS / "base.yaml"

Layer = dict[str, Any]


def recipes() -> dict[str, str]:
    """Return each bundled recipe's name, with the comment on its first line."""
    found = {}
    for path in sorted(CONFIGS.glob("*.yaml")):
        if path != BASE:
            first_line = path.read_text(encoding="utf-8").partition("\n")[0]
            found[path.stem] = first_line.removeprefix("# ")
    return found


def find_config(name: str, folders: Sequence[Path] = ()) -> Path:
    """Find the recipe, file or run that a user named, in `folders` and then in the working directory."""
    for folder in [*folders, Path()]:
        if path := _look_up(name, folder):
            return path
    if Path(name).is_dir():
        raise UserError(
            f"The folder {name} holds no run's config. Give a recipe, a file or a run first. "
            "A model goes in model.name, and an adapter in model.adapter."
        )
    raise UserError(f"{no_such_config(name)} A setting is written key=value.")


def no_such_config(name: str) -> str:
    """Say that a name is neither a recipe nor a file, and list the recipes."""
    names = recipes()
    return f"There is no recipe or file '{name}'.{suggestion(name, names)} The recipes are {', '.join(names)}."


def _look_up(name: str, folder: Path) -> Path | None:
    """A name with no suffix is a recipe before it is a file. With a suffix, it is a file first."""
    if name in recipes():
        return CONFIGS / f"{name}.yaml"
    path = folder / Path(name).expanduser()
    if (path / EXPORT_MARKER).exists():
        path = path.absolute().parent  # a run's final model stands for the run
    for candidate in (path, path / "config.yaml", Path(f"{path}.yaml"), Path(f"{path}.yml")):
        if candidate.is_file():
            return candidate
    if path.stem in recipes() and name == f"{path.stem}.yaml":
        return CONFIGS / name
    return None


def defaults_list(path: Path, settings: Layer) -> list[Any]:
    """Return a file's `defaults` as a list, after checking the form of each entry."""
    entries = settings.get("defaults") or []
    if isinstance(entries, str):
        return [entries]
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise UserError(
            f"{path}: 'defaults' lists recipes or files by name, and config groups with an option, "
            "as in 'defaults: [gsm8k, model: small]'."
        )
    return entries


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or len(entry) != 1:
        return isinstance(entry, str)
    ((group, option),) = entry.items()
    if not isinstance(group, str) or not group:
        return False
    if isinstance(option, list):
        return all(isinstance(name, str) for name in option)
    return option is None or isinstance(option, str)


def whole_config(entry: Any, folder: Path) -> Path | None:
    """Return the recipe or file that an entry of `defaults` names, or None if the entry is for Hydra to find."""
    if not isinstance(entry, str) or entry in ("_self_", BASE.stem):
        return None
    path = _look_up(entry, folder)
    if path is None or _is_part_of_a_section(entry, path):
        return None
    return path


def _is_part_of_a_section(name: str, path: Path) -> bool:
    """Hydra's `defaults: [model/small]` fills one section. A file with top-level keys is whole, wherever it lies."""
    package = package_header(path) or name.rpartition("/")[0]
    if re.split(r"[./]", package)[0] not in TOP_LEVEL_KEYS:
        return False
    settings = load_yaml(path)
    if isinstance(settings, list):
        return True
    keys = settings.keys() - {"defaults", "hydra"}
    return bool(keys) and keys.isdisjoint(TOP_LEVEL_KEYS)


def package_header(path: Path) -> str | None:
    """Return the package in a file's `# @package` header, which says where in the config its keys go."""
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if header := re.match(r"\s*#\s*@package\s+(\S+)", line):
            return header[1]
        if not re.match(r"\s*(#\s*@|$)", line):
            break
    return None


def config_folders(path: Path, including: Sequence[Path] = ()) -> list[Path]:
    """Return the folders of a file and of the files that it builds on. Its config groups lie in these."""
    if path.resolve() in including:
        raise UserError(f"{path} includes itself through 'defaults'.")
    folders = [path.parent]
    for entry in reversed(defaults_list(path, read_yaml(path))):
        if included := whole_config(entry, path.parent):
            folders += config_folders(included, [*including, path.resolve()])
    return folders
