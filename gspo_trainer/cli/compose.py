"""Turns files, settings and overrides into checked configs, one for each job, through Hydra."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.cli.files import BASE, Layer, config_folders
from gspo_trainer.cli.hydra_errors import explain_hydra_error
from gspo_trainer.cli.loader import Loader
from gspo_trainer.cli.overrides import hydra_overrides
from gspo_trainer.cli.paths import anchor_paths
from gspo_trainer.cli.source import hydra_name
from gspo_trainer.config.schema import Config
from gspo_trainer.config.secrets import register_secrets
from gspo_trainer.config.validation import parse_config
from gspo_trainer.errors import UserError

# Reserved names, which no user's file shares.
PRIMARY = "_gspo_job"
SCHEMA = "_gspo_schema"

Choices = dict[str, str]  # the option of each config group


class Job(NamedTuple):
    """A checked config, and the options of config groups that its job of a sweep was given."""

    config: Config
    choices: str


def compose(
    stack: Sequence[Path | Layer], overrides: Sequence[str], flags: Sequence[str], folders: Sequence[Path] = ()
) -> list[Config]:
    """The configs alone, of `compose_jobs`."""
    return [job.config for job in compose_jobs(stack, overrides, flags, folders)]


def compose_jobs(
    stack: Sequence[Path | Layer], overrides: Sequence[str], flags: Sequence[str], folders: Sequence[Path] = ()
) -> list[Job]:
    """Return every job. Flags that print, such as `--cfg=job`, give no job.

    `stack` holds files and mappings of settings, and the later one wins. Config groups are looked up beside
    those files, then in `folders`, and then among the bundled ones.
    """
    options = _parse_flags(flags)
    version.setbase("1.3")
    loader = Loader([*_folders_of(stack), *folders])
    hydra = Hydra("gspo-train", loader)
    jobs = []
    try:
        _store_primary(stack)
        arguments = hydra_overrides(overrides, loader, PRIMARY, options.multirun)
        if options.cfg:
            hydra.show_cfg(PRIMARY, arguments, options.cfg, options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, PRIMARY, arguments)
        else:
            jobs = _collect_jobs(hydra, arguments, options.multirun)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise explain_hydra_error(error, loader) from None
    return [Job(parse_config(settings), _swept(choices, [each for _, each in jobs])) for settings, choices in jobs]


def _swept(own: Choices, of_all_jobs: Sequence[Choices]) -> str:
    swept = [group for group, option in own.items() if any(other.get(group) != option for other in of_all_jobs)]
    return " ".join(f"{group}={own[group]}" for group in swept)


def _parse_flags(flags: Sequence[str]) -> argparse.Namespace:
    options = get_args_parser().parse_args(flags)
    if options.resolve and not options.cfg:
        raise UserError("--resolve needs --cfg, as in --cfg job --resolve.")
    if sum(map(bool, [options.multirun, options.cfg, options.info])) > 1:
        raise UserError("Give only one of --multirun, --cfg and --info.")
    return options


def _folders_of(stack: Sequence[Path | Layer]) -> list[Path]:
    folders = []
    for layer in reversed(stack):
        if isinstance(layer, Path):
            folders += config_folders(layer)
    return folders


def _store_primary(stack: Sequence[Path | Layer]) -> None:
    """Hydra's primary config only lists the schema, the base and the stack, so a user's file need not name them."""
    store = ConfigStore.instance()
    store.store(SCHEMA, Config)
    defaults = [SCHEMA, hydra_name(BASE)]
    for index, layer in enumerate(stack):
        if isinstance(layer, Path):
            name = hydra_name(layer)
        else:
            name = f"_gspo_settings_{index}"
            store.store(name, layer)
        defaults.append(name)
    store.store(PRIMARY, {"defaults": [*defaults, "_self_"]})


def _collect_jobs(hydra: Hydra, arguments: list[str], sweep: bool) -> list[tuple[Layer, Choices]]:
    """Hydra runs a function that only notes each job's settings, so all are checked before the first one starts."""
    jobs = []

    def collect(composed: DictConfig) -> None:
        settings = cast(Layer, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
        register_secrets(settings, cast(Layer, OmegaConf.to_container(composed)))
        anchor_paths(settings, [Path()], resolved=True)
        jobs.append((settings, dict(HydraConfig.get().runtime.choices)))

    if not sweep:
        try:
            hydra.run(PRIMARY, collect, arguments)
            return jobs
        except (HydraException, AssertionError):
            # `hydra.mode` asks for a sweep too. Looking at it first would compose every config twice.
            if hydra.get_mode(PRIMARY, arguments) != RunMode.MULTIRUN:
                raise
    with tempfile.TemporaryDirectory() as scratch:
        hydra.multirun(PRIMARY, collect, [*arguments, "hydra.mode=MULTIRUN", f"hydra.sweep.dir='{scratch}'"])
    return jobs
