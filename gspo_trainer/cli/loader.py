"""Hydra's config loader, extended to check keys, anchor paths and replace `rewards` as each file loads.

All three depend on where a file's keys land in the config, which Hydra tells no plugin. So this module subclasses
Hydra's own classes. It alone imports `hydra._internal`, and pyproject.toml holds Hydra to one minor version.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository, IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from gspo_trainer.cli.files import (
    BASE,
    CONFIGS,
    Layer,
    anchor_paths,
    defaults_list,
    package_header,
    recipes,
    whole_config,
)
from gspo_trainer.config.rewards import ENTRY_KEYS, reward_entries
from gspo_trainer.config.schema import REPLACED_BY
from gspo_trainer.config.validation import (
    SECTIONS,
    TOP_LEVEL_KEYS,
    check_keys,
    escaped,
    require_one_of_each_pair,
)
from gspo_trainer.config.yaml_files import is_saved_by_a_run, load_yaml, read_yaml
from gspo_trainer.errors import UserError, suggestion
from gspo_trainer.storage.run_folder import RunFolder

NOT_FOR_HYDRA = ("accelerate", "data", BASE.stem)  # what lies in the bundled folder, but is no group or recipe
FILE_NAME = re.compile(r"<([\w.~%|-]+)>")  # matches what `hydra_name` returns
LATE_OVERRIDE = re.compile(r"\+\+(rewards\.|tasks\.[^.=]+\.rewards\b)")
MAX_LOADS = 200  # of one file in one composition, which loads a file about six times for each time it is listed


def hydra_name(path: Path) -> str:
    """Name one exact file for Hydra, which would read a slash as a group, and take the first file of that name."""
    return "<" + quote(bytes(path)).replace("/", "|") + ">"


def named_file(name: str) -> Path | None:
    """Return the file that `hydra_name` gave this name, or None for any other name."""
    if match := FILE_NAME.fullmatch(name):
        return Path(unquote(match[1].replace("|", "/"), errors="surrogateescape"))
    return None


def file_of(name: str, repository: IConfigRepository) -> Path | None:
    """Return the file that Hydra loads for a config's name, or None if the config is not in a folder."""
    for source in repository.get_sources():
        if isinstance(source, FolderSource) and source.is_config(name):
            return source.file(name)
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
        return bool(named_file(config_path)) or (not self._is_hidden(config_path) and super().is_config(config_path))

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


class Repository(ConfigRepository):
    """Hydra's search path, with each folder served by a `FolderSource`."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.plain_keys: set[str] = set()  # keys that the command line sets, even if a group has the same name

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        """Make a source for each entry of the search path."""
        super().initialize_sources(config_search_path)
        for index, source in enumerate(self.sources):
            if source.scheme() == FolderSource.scheme():
                self.sources[index] = FolderSource(source.provider, source.full_path())

    def group_exists(self, config_path: str) -> bool:
        """Tell Hydra whether an override with this key chooses an option of a config group."""
        return config_path not in self.plain_keys and super().group_exists(config_path)


class CycleGuard(CachingConfigRepository):
    """The files of one composition. It stops a cycle of defaults lists, which Hydra would follow forever."""

    def __init__(self, repository: CachingConfigRepository) -> None:
        # Not `super().__init__`, which would copy every stored config a second time.
        self.delegate, self.cache = repository.delegate, {}
        self._loads: Counter[str] = Counter()

    def load_config(self, config_path: str) -> ConfigResult | None:
        """Load a config, unless it has been asked for too often."""
        self._loads[config_path] += 1
        if self._loads[config_path] > MAX_LOADS:
            raise UserError(f"{file_of(config_path, self)} includes itself through 'defaults'.")
        return super().load_config(config_path)


class Loader(ConfigLoaderImpl):
    """Composes configs from the groups in the user's folders, and then from the bundled ones."""

    repository: Repository

    def __init__(self, folders: Sequence[Path]) -> None:
        search_path = create_config_search_path(None)
        before_schema = SearchPathQuery(provider="schema")
        for folder in dict.fromkeys(map(Path.absolute, folders)):
            if folder != CONFIGS:
                search_path.prepend("user", f"file://{folder}", before_schema)
        search_path.prepend("gspo-train", f"file://{CONFIGS}", before_schema)
        super().__init__(search_path)
        self.repository = Repository(search_path)
        self.hydra = Hydra("gspo-train", self)
        self.rewards_overridden = False  # whether the command line replaces the files' `rewards`
        self._replaced_rewards: set[int] = set()  # the ids of the defaults whose `rewards` a later one replaces

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        return parsed, CycleGuard(repository)

    def _load_configuration_impl(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        # An override that reaches into a reward comes last, when it is known which rewards there are.
        late = [word for word in overrides if LATE_OVERRIDE.match(word)]
        early = [word for word in overrides if word not in late]
        parser = OverridesParser.create(self)
        parsed = parser.parse_overrides(late)
        if validate_sweep_overrides:
            self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
        config = super()._load_configuration_impl(config_name, early, run_mode, from_shell, validate_sweep_overrides)
        if not late:
            return config
        config.hydra.overrides.task = [word for word in overrides if word not in config.hydra.overrides.hydra]
        if run_mode == RunMode.RUN:  # each job of a sweep is composed again, with one value
            for override in parsed:
                key = _open_rewards(config, override.key_or_group)
                self._apply_overrides_to_config([replace(override, key_or_group=key)], config)
        return config

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        # Hydra merges mappings, but one reward's arguments must not reach another.
        is_replaced = self.rewards_overridden
        self._replaced_rewards.clear()
        for default in reversed(defaults):
            if is_replaced:
                self._replaced_rewards.add(id(default))
            elif _names_rewards(default, repo):
                is_replaced = True
        return super()._compose_config_from_defaults_list(defaults, repo)

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded = super()._load_single_config(default, repo)
        if OmegaConf.get_type(loaded.config) is not dict or str(default.config_path).startswith("hydra/"):
            return loaded  # the schema, or Hydra's own settings
        settings = cast(Layer, OmegaConf.to_container(loaded.config))
        if path := file_of(str(default.config_path), repo):
            settings = _checked(settings, path, default.package)
            anchor_paths(settings, [Path(), path.parent], resolved=False)
        if id(default) in self._replaced_rewards:
            settings.pop("rewards", None)
        _reset_what_would_replace(settings)
        return replace(loaded, config=OmegaConf.create(settings))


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


def _reset_what_would_replace(settings: Layer) -> None:
    """A file that sets `steps` means it, even if one that it builds on sets `epochs`."""
    for key, other in REPLACED_BY.items():
        section, _, name = key.rpartition(".")
        values = settings.get(section) if section else settings
        if isinstance(values, dict) and name in values:
            values.setdefault(other.rpartition(".")[2], None)


def _names_rewards(default: ResultDefault, repository: IConfigRepository) -> bool:
    """An option of a `rewards` group that has no `fn` names no reward: it adjusts the one before it."""
    loaded = repository.load_config(str(default.config_path))
    assert loaded is not None
    if not isinstance(loaded.config, DictConfig):
        return default.package == "rewards"
    keys = loaded.config.keys()
    if default.package == "rewards":
        return "fn" in keys
    return not default.package and "rewards" in keys


def _checked(settings: Layer, path: Path, package: str | None) -> Layer:
    """Refuse unknown keys, and drop empty sections."""
    section = (package or "").partition(".")[0]
    if section and section not in TOP_LEVEL_KEYS | {"hydra"}:
        if not settings[section]:
            return {}  # the file only chooses options of other groups
        raise UserError(
            f"{path}: Its keys would go under '{section}', which is not a section. "
            "To set top-level keys, make '# @package _global_' the file's first line."
        )
    kept = {name: value for name, value in settings.items() if value is not None or name not in SECTIONS | {"hydra"}}
    try:
        check_keys({name: value for name, value in kept.items() if name != "hydra"})
        if not is_saved_by_a_run(path):
            require_one_of_each_pair(kept)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return kept


def _open_rewards(config: DictConfig, key: str) -> str:
    """Prepare the rewards for an override such as `rewards.length.weight=0.5`. Returns the key that Hydra can set."""
    if not key.startswith("tasks."):
        return _open_entry(config, key)
    _, name, inner = key.split(".", 2)
    with open_dict(config.tasks):
        if config.tasks.get(name) is None:
            config.tasks[name] = {}
    task = config.tasks[name]
    with open_dict(task):
        if inner == "rewards":
            task.rewards = None  # one reward's arguments must not reach another
            return key
        if "rewards" not in task:
            task.rewards = config.rewards
        return f"tasks.{name}.{_open_entry(task, inner)}"


def _open_entry(config: DictConfig, key: str) -> str:
    """Put the entry that an override names into its long form, and return the key that Hydra can set in it."""
    if config.rewards is None:  # the overrides build an entry from nothing
        config.rewards = {}
    rewards = OmegaConf.masked_copy(config, "rewards")
    written: Any = OmegaConf.to_container(rewards)["rewards"]  # type: ignore[index, call-overload]
    is_list = isinstance(written, list)
    entries = written if is_list else [written]

    selector, *inside = key.split(".")[1:]
    if selector in ENTRY_KEYS and len(entries) == 1:
        index, inside = 0, [selector, *inside]
    else:
        index = _index_of(selector, entries, key)
    if inside and isinstance(entries[index], str):
        entries[index] = {"fn": entries[index]}
        config.rewards = entries if is_list else entries[0]
    place = ["rewards", str(index)] if is_list else ["rewards"]
    return ".".join([*place, *inside])


def _index_of(selector: str, entries: list[Any], key: str) -> int:
    if selector.removeprefix("-").isdecimal() and -len(entries) <= int(selector) < len(entries):
        return int(selector) % len(entries)
    names = [entry.name for entry in reward_entries(entries)]
    if selector in names:
        return names.index(selector)
    raise UserError(
        f"{key}: there is no reward '{selector}'.{suggestion(selector, names)} The rewards are "
        f"{', '.join(names)}. Name one, or number it from 0, as in rewards.{names[0]}.weight=0.5"
    )
