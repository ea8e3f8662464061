"""Serves Hydra the YAML files of a folder."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from gspo_trainer.cli.files import BASE, CONFIGS, Layer, defaults_list, package_header, recipes, whole_config
from gspo_trainer.config.validation import escaped
from gspo_trainer.config.yaml_files import is_saved_by_a_run, load_yaml, read_yaml
from gspo_trainer.storage.run_folder import RunFolder

NOT_FOR_HYDRA = ("accelerate", "data", BASE.stem)  # what lies in the bundled folder, but is no group or recipe
FILE_NAME = re.compile(r"<([\w.~%|-]+)>")  # matches what `hydra_name` returns


def hydra_name(path: Path) -> str:
    """Name one exact file for Hydra, which would read a slash as a group, and take the first file of that name."""
    return "<" + quote(bytes(path)).replace("/", "|") + ">"


def named_file(name: str) -> Path | None:
    """Return the file that `hydra_name` gave this name, or None for any other name."""
    if match := FILE_NAME.fullmatch(name):
        return Path(unquote(match[1].replace("|", "/"), errors="surrogateescape"))
    return None


class FolderSource(FileConfigSource):
    """A folder on Hydra's search path, whose files may also build on recipes, runs and files anywhere."""

    def available(self) -> bool:
        """Say whether the folder exists."""
        return Path(self.path).is_dir()

    def is_group(self, config_path: str) -> bool:
        """Say whether a subfolder is a config group. One without YAML files, such as a model's, is not."""
        if self._is_hidden(config_path) or not super().is_group(config_path):
            return False
        return any(Path(self.path, config_path).rglob("*.yaml"))

    def is_config(self, config_path: str) -> bool:
        """Say whether this source can load the config."""
        if named_file(config_path):
            return True
        return not self._is_hidden(config_path) and super().is_config(config_path)

    def file(self, config_path: str) -> Path:
        """Return the file that holds the config."""
        return named_file(config_path) or Path(self.path, self._normalize_file_name(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        """Read a file, and put its defaults list in Hydra's terms."""
        path = self.file(config_path)
        settings: Layer | list[Any]
        if named_file(config_path):
            package = None
            settings = _whole_settings(path)
        else:
            package = package_header(path)
            settings = _group_settings(path, package)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(settings), {"package": package})

    def _is_hidden(self, config_path: str) -> bool:
        return Path(self.path) == CONFIGS and config_path.partition("/")[0] in NOT_FOR_HYDRA


def _whole_settings(path: Path) -> Layer:
    settings = read_yaml(path)
    if is_saved_by_a_run(path):
        settings = _without_trust(settings)
    entries = []
    for entry in defaults_list(path, settings):
        if included := whole_config(entry, path.parent):
            entries.append(hydra_name(included))
        elif entry != BASE.stem:  # every config starts from it already
            entries.append(entry)
    while entries.count("_self_") > 1:
        entries.remove("_self_")  # Hydra allows only one, and the last one decides
    settings["defaults"] = entries
    if path.name == "config.yaml" and RunFolder(path.parent).is_run:
        settings["output_dir"] = escaped(str(path.parent.absolute()))  # the run may have been moved
    return settings


def _without_trust(value: Any, section: str = "") -> Any:
    """A folder can come from anyone. Where it asks to run a model's code, the user's own setting decides."""
    if isinstance(value, list):
        return list(map(_without_trust, value))
    if not isinstance(value, dict):
        return value
    settings = {name: _without_trust(item, name) for name, item in value.items()}
    if settings.get("trust_remote_code"):
        settings["trust_remote_code"] = False if section == "model" else "${model.trust_remote_code}"
    return settings


def _group_settings(path: Path, package: str | None) -> Layer | list[Any]:
    """As in Hydra, a plain name in `defaults` is a file of the same group. Failing that, it may be a recipe."""
    settings = read_yaml(path) if package == "_global_" else load_yaml(path)
    if isinstance(settings, list):
        return settings
    entries = []
    for entry in defaults_list(path, settings):
        if isinstance(entry, str) and entry in recipes():
            sibling = path.with_name(f"{entry}.yaml")
            if sibling == path or not sibling.is_file():
                entry = f"/{hydra_name(CONFIGS / sibling.name)}@_global_"
        entries.append(entry)
    settings["defaults"] = entries
    return settings
