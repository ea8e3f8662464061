"""What the names on a command line stand for: recipes, YAML files, runs and checkpoints, and the paths inside them."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gspo_trainer.config.schema import CODE_KEYS, NO_MODEL, is_generator
from gspo_trainer.config.validation import TOP_LEVEL_KEYS, escaped
from gspo_trainer.config.yaml_files import load_yaml, read_yaml
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.formats import CHECKPOINT_STATE, EXPORT_MARKER
from gspo_trainer.storage.run_folder import SAMPLES, RunFolder, run_of_samples

PACKAGE = Path(__file__).parent.parent
CONFIGS = PACKAGE / "configs"  # where a wheel puts them
if not CONFIGS.is_dir():
    CONFIGS = PACKAGE.parent / "configs"  # where a checkout has them
BASE = CONFIGS / "base.yaml"
PATH_KEYS = {"model": ("name", "adapter"), "data": ("path", "eval_path"), "warm_start": ("path",), "teacher": ("name",)}

Layer = dict[str, Any]
Stack = list[Path | Layer]  # the files and the settings that make a config; the later one wins


def recipes() -> dict[str, str]:
    """Return each bundled recipe's name, with the comment on its first line."""
    paths = [path for path in sorted(CONFIGS.glob("*.yaml")) if path != BASE]
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for path in paths}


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


def named_config(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """The file that the name stands for, if there is a name."""
    return [find_config(source, folders)] if source else []


def branch_at(source: str | None) -> Branch | None:
    """Training from a checkpoint makes a branch."""
    folder = _as_folder(source)
    return Branch(folder) if folder and (folder / CHECKPOINT_STATE).exists() else None


def stack_for_training(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """A branch writes to none of the places that the first run does."""
    if branch_at(source):
        return [*named_config(source, folders), {"output_dir": None, "hub": {"repo": None}, "wandb": {"name": None}}]
    return named_config(source, folders)


def stack_for_evaluation(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """A run, a checkpoint or a run's exported model gives the config, and is the model to score too."""
    if folder := _as_folder(source):
        return [*named_config(source, folders), {"model": {"name": escaped(str(folder))}}]
    return named_config(source, folders)


def stack_for_scoring(source: str | None, folders: Sequence[Path], overrides: Sequence[str]) -> Stack:
    """No model is needed. Samples bring their run's config. A run means its samples, unless a column is named."""
    stack: Stack = [{"model": {"name": NO_MODEL}}]
    path = Path(source or "").absolute()
    if not any(word.startswith("score.column=") for word in overrides) and path.is_dir():
        path /= SAMPLES
    if source and (run := run_of_samples(path)):
        return [*stack, run.config_file, {"data": {"path": escaped(str(path))}}]
    return stack + named_config(source, folders)


def bare_folder(source: str, holding: str) -> Path | None:
    """A folder with that file, if it is no part of a run that would bring its config."""
    folder = _as_folder(source)
    if folder and (folder / holding).exists() and not RunFolder(folder.parent).is_run:
        return folder
    return None


def with_sweeps_opened(sources: Sequence[str]) -> list[str]:
    """A folder that holds runs stands for all of them, in the order of their numbers."""
    opened = []
    for source in sources:
        runs = []
        folder = _as_folder(source)
        if folder and not (folder / "config.yaml").exists():
            runs = [str(path) for path in folder.iterdir() if RunFolder(path).is_run]
        opened += sorted(runs, key=lambda path: (len(path), path)) or [source]
    return opened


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


def whole_config(entry: Any, folder: Path) -> Path | None:
    """Return the recipe or file that an entry of `defaults` names, or None if the entry is for Hydra to find."""
    if not isinstance(entry, str) or entry in ("_self_", BASE.stem):
        return None
    path = _look_up(entry, folder)
    return None if path is None or _is_part_of_a_section(entry, path) else path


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


def anchor_paths(settings: dict[str, Any], folders: Sequence[Path], resolved: bool) -> None:
    """Make each path that exists in one of the folders absolute, so that the saved config works from anywhere.

    The first folder wins. Until the settings are `resolved`, a `${` in the name of a folder has to be escaped.
    """

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(anchored, value))
        path = _find(value, folders) if isinstance(value, str) and value else None
        if path is None:
            return value
        return path if resolved else escaped(path)

    for section, names in PATH_KEYS.items():
        values = settings.get(section)
        for name in names:
            if isinstance(values, dict) and name in values:
                values[name] = (
                    _anchored_code(values[name], anchored) if is_generator(values[name]) else anchored(values[name])
                )
    gspo = settings.get("gspo")
    for name in ("objective", "advantage"):
        if isinstance(gspo, dict) and name in gspo:
            gspo[name] = _anchored_code(gspo[name], anchored)
    for name in CODE_KEYS:
        if name in settings:
            settings[name] = _anchored_code(settings[name], anchored)
    tasks = settings.get("tasks")
    for task in tasks.values() if isinstance(tasks, dict) else []:
        if isinstance(task, dict):
            anchor_paths(task, folders, resolved)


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


def _as_folder(source: str | None) -> Path | None:
    if not source or source in recipes():
        return None
    folder = Path(source).expanduser().absolute()
    return folder if folder.is_dir() else None


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or len(entry) != 1:
        return isinstance(entry, str)
    ((group, option),) = entry.items()
    if not isinstance(group, str) or not group:
        return False
    if isinstance(option, list):
        return all(isinstance(name, str) for name in option)
    return option is None or isinstance(option, str)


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


def _find(value: str, folders: Sequence[Path]) -> str | None:
    """The absolute path or pattern. In a pattern, the folder's own name must match only itself."""
    for folder in folders:
        path = os.path.abspath(folder / os.path.expanduser(value))
        if os.path.exists(path):
            return path
        pattern = os.path.abspath(os.path.join(glob.escape(os.path.abspath(folder)), os.path.expanduser(value)))
        if any(glob.iglob(pattern, recursive=True)):
            return pattern
    return None


def _anchored_code(value: Any, anchored: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_anchored_code(entry, anchored) for entry in value]
    if isinstance(value, dict) and isinstance(command := value.get("mcp"), list):  # its files, and not its words
        return value | {"mcp": [anchored(word) if "." in str(word) or "/" in str(word) else word for word in command]}
    if isinstance(value, dict) and "fn" in value:
        args = value.get("args")
        if value["fn"] == "reward_model" and isinstance(args, dict) and "model" in args:
            args["model"] = anchored(args["model"])
        return value | {"fn": _anchored_code(value["fn"], anchored)}
    if isinstance(value, str) and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{anchored(file)}:{function}"
    return value
