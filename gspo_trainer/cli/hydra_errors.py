"""Rewrites Hydra's errors as one line that names the file and the cause."""

import re

from hydra.errors import MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from gspo_trainer.cli.files import no_such_config
from gspo_trainer.cli.loader import Loader, file_of
from gspo_trainer.cli.source import FILE_NAME, FolderSource, named_file
from gspo_trainer.config.validation import explain
from gspo_trainer.errors import UserError, suggestion

PLACE = re.compile(r"In '?(.+?)'?: ")  # how Hydra starts a message about one config


def explain_hydra_error(error: Exception, loader: Loader) -> UserError:
    """Turn an error that Hydra raised while composing into a message for the user."""
    message = str(error)
    path = None
    if place := PLACE.match(message):
        path = file_of(place[1], loader.repository)
        message = message[place.end() :]
    reason = _reason(error, message, loader)
    if path:
        return UserError(f"{path}: {reason}")
    return UserError(reason)


def _reason(error: Exception, message: str, loader: Loader) -> str:
    if isinstance(error, MissingConfigException):
        return _missing(error, loader)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OmegaConfBaseException):
            return str(explain(cause))
        cause = cause.__cause__ or cause.__context__
    if "Ambiguous value" in message:
        return f"{message.splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b]."
    if "hydra.searchpath is only supported" in message:
        return "hydra.searchpath cannot be set in a file. Give the folder with --config-dir."
    message = FILE_NAME.sub(_with_path, message)
    return " ".join(message.split())


def _with_path(name: re.Match[str]) -> str:
    path = named_file(name[0])
    if path and path.is_file():
        return str(path)
    return name[0]


def _missing(error: MissingConfigException, loader: Loader) -> str:
    name = str(error.missing_cfg_file)
    group, _, option = name.rpartition("/")
    options = error.options
    if group and not options:
        options = loader.get_group_options(group)
    if options:
        hint = suggestion(option, options)
        return f"The config group '{group}' has no option '{option}'.{hint} Its options are {', '.join(options)}."
    if error.options is None:
        return no_such_config(name)
    folders = [source.path for source in loader.get_sources() if isinstance(source, FolderSource)]
    return f"There is no config group '{group}': {name}.yaml is not in {' or '.join(folders)}."
