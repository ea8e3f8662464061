"""Hydra's config loader, extended to check keys, anchor paths and replace `rewards` as each file loads.

All three depend on where a file's keys land in the config, which Hydra tells no plugin. So this module subclasses
Hydra's own classes, and pyproject.toml holds Hydra to one minor version.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository, IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from gspo_trainer.cli.files import CONFIGS, Layer
from gspo_trainer.cli.paths import anchor_paths
from gspo_trainer.cli.reward_overrides import open_rewards
from gspo_trainer.cli.source import FolderSource
from gspo_trainer.config.schema import REPLACED_BY
from gspo_trainer.config.validation import SECTIONS, TOP_LEVEL_KEYS, check_keys
from gspo_trainer.errors import UserError

LATE_OVERRIDE = re.compile(r"\+\+(rewards\.|tasks\.[^.=]+\.rewards\b)")
MAX_LOADS = 200  # of one file in one composition, which loads a file about six times for each time it is listed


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

    def __init__(self, delegate: IConfigRepository) -> None:
        super().__init__(delegate)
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
        self.rewards_overridden = False  # whether the command line replaces the files' `rewards`
        self._replaced_rewards: set[int] = set()  # the ids of the defaults whose `rewards` a later one replaces

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        parsed, repository = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        return parsed, CycleGuard(repository.delegate)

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
                key = open_rewards(config, override.key_or_group)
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


def file_of(name: str, repository: IConfigRepository) -> Path | None:
    """Return the file that Hydra loads for a config's name, or None if the config is not in a folder."""
    for source in repository.get_sources():
        if isinstance(source, FolderSource) and source.is_config(name):
            return source.file(name)
    return None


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
    kept = {}
    for name, value in settings.items():
        if value is not None or name not in SECTIONS | {"hydra"}:
            kept[name] = value
    try:
        check_keys({name: value for name, value in kept.items() if name != "hydra"})
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return kept
