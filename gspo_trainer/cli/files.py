"""Recipes and users' YAML files, as layers of settings with their paths made absolute."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gspo_trainer.config.validation import SECTIONS, check_keys, escaped
from gspo_trainer.config.yaml_files import read_yaml
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.storage.run_folder import EXPORT_MARKER, RunFolder

PACKAGE = Path(__file__).parent.parent
# Inside the package when it is installed from a wheel, and beside it in a checkout.
CONFIGS = next(path for path in (PACKAGE / "configs", PACKAGE.parent / "configs") if path.is_dir())
PATH_KEYS = {"model": ("name", "adapter"), "data": ("path", "eval_path")}

Layer = dict[str, Any]


def recipes() -> dict[str, str]:
    """Each bundled recipe's name, and the comment on its first line."""
    files = sorted(path for path in CONFIGS.glob("*.yaml") if path.stem != "base")
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for path in files}


def find_config(name: str, folder: Path = Path()) -> Path:
    """A name with no suffix is a recipe before it is a file, and `folder` is where files are looked for."""
    path = folder / Path(name).expanduser()
    if name in recipes():
        return CONFIGS / f"{name}.yaml"
    if (path / EXPORT_MARKER).exists():
        path = path.absolute().parent  # a run's final model stands for the run
    for candidate in (path, path / "config.yaml", Path(f"{path}.yaml"), Path(f"{path}.yml")):
        if candidate.is_file():
            return candidate
    if path.stem in recipes() and name == f"{path.stem}.yaml":
        return CONFIGS / name
    raise UserError(
        f"There is no recipe or file '{name}'.{suggestion(name, recipes())} "
        f"The recipes are {', '.join(recipes())}; a setting is written key=value."
    )


def layers(path: Path, including: Sequence[Path] = ()) -> list[Layer]:
    """The files that this one names under `defaults`, and then its own settings."""
    if path.resolve() in including:
        raise UserError(f"{path} includes itself through 'defaults'.")
    own = read_yaml(path)
    defaults = own.pop("defaults", None) or []
    defaults = [defaults] if isinstance(defaults, str) else defaults
    if not (isinstance(defaults, list) and all(isinstance(name, str) for name in defaults)):
        raise UserError(f"{path}: 'defaults' lists recipes or files by name, as in 'defaults: [gsm8k]'.")
    own = {name: value for name, value in own.items() if value is not None or name not in SECTIONS}  # an empty section
    try:
        check_keys({name: value for name, value in own.items() if name != "hydra"})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    anchor_paths(own, [Path(), path.parent])
    if RunFolder(path.parent).is_run and path.name == "config.yaml":
        own["output_dir"] = escaped(str(path.parent.absolute()))  # the run may have been moved
    stack = []
    for name in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if name == "_self_":
            stack.append(own)
        elif name != "base":
            stack += layers(find_config(name, path.parent), [*including, path.resolve()])
    return stack


def anchor_paths(settings: Layer, folders: Sequence[Path]) -> None:
    """Make absolute each path that exists in one of the folders, so that the saved config works from anywhere."""

    def anchored(value: Any) -> Any:
        if isinstance(value, str) and value:
            for folder in folders:
                path = os.path.abspath(folder / os.path.expanduser(value))
                if os.path.exists(path) or next(glob.iglob(path, recursive=True), None):
                    return path
        return value

    def reward(entry: Any) -> Any:
        if isinstance(entry, dict) and "fn" in entry:
            if entry["fn"] == "reward_model" and isinstance(entry.get("args"), dict) and "model" in entry["args"]:
                entry["args"]["model"] = anchored(entry["args"]["model"])
            return entry | {"fn": reward(entry["fn"])}
        if isinstance(entry, str) and ".py:" in entry:
            file, _, function = entry.rpartition(":")
            return f"{anchored(file)}:{function}"
        return [reward(item) for item in entry] if isinstance(entry, list) else entry

    for section, names in PATH_KEYS.items():
        values = settings.get(section)
        if isinstance(values, dict):
            values |= {name: anchored(values[name]) for name in names if name in values}
    if "rewards" in settings:
        settings["rewards"] = reward(settings["rewards"])
