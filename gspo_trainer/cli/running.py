"""Runs the jobs of `gspo-train` and `gspo-eval` one after the other, and compares them if there are several."""

import gc
import os
import sys
from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any

from gspo_trainer.cli.comparing import announce_sweep, compare_evaluations, compare_sweep
from gspo_trainer.cli.endings import is_main, warn
from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import require_training_data
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.launcher import launch
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.evaluations import EvaluationFolder
from gspo_trainer.storage.run_folder import RunFolder, new_output_dir
from gspo_trainer.storage.upload import check_hub_settings, push
from gspo_trainer.tracking.results import finished_line
from gspo_trainer.types import OnStep


def train_jobs(
    jobs: Sequence[Config],
    name: str,
    branch: Branch | None = None,
    on_step: OnStep | None = None,
    labels: Sequence[str] = (),
) -> None:
    """Train each job in turn, after checking the folders of all. A new run folder is named after `name`.

    `labels` has, for each job of a sweep, the options of config groups that it was given.
    """
    for config, path in zip(jobs, _folders([config.output_dir for config in jobs], name), strict=True):
        config.output_dir = path
    repos = [config.hub.repo for config in jobs if config.hub.repo]
    if len(set(repos)) < len(repos):
        raise UserError(
            "The runs of this sweep would overwrite each other in hub.repo. Give each its own, as in "
            "'hub.repo=me/model-${seed}', or upload one afterwards with gspo-train RUN hub.repo=me/model"
        )
    needed = [_needs_training(config, branch) for config in jobs]
    is_sweep = len(jobs) > 1 and is_main()
    if is_sweep:
        announce_sweep(jobs, labels)
    for config, is_needed in zip(jobs, needed, strict=True):
        folder = RunFolder(str(config.output_dir))
        if is_needed:
            launch(partial(call, "gspo_trainer.jobs.training:run_training", branch=branch, on_step=on_step), config)
        elif is_main():
            print(finished_line(folder))
        if config.hub.repo and is_main():
            print(f"Uploaded to {push(config.hub, folder.final)}")
    if is_sweep:
        compare_sweep(jobs, labels)


def _needs_training(config: Config, branch: Branch | None) -> bool:
    require_training_data(config)
    if config.hub.repo and is_main():
        check_hub_settings(config.hub)
    folder = RunFolder(str(config.output_dir))
    if branch:
        branch.check(config)
        if branch.is_pending(folder):
            return True
    return folder.needs_training(config)


def evaluate_jobs(jobs: Sequence[Config], name: str, as_json: bool = False, must_save: bool = False) -> None:
    """Score each job's model in turn. A new folder for the responses is named after `name`."""
    for config, path in zip(jobs, _folders([config.eval.output for config in jobs], f"eval-{name}"), strict=True):
        is_optional = not (config.eval.output or must_save)
        config.eval.output = path
        try:
            EvaluationFolder(path).require_new()
        except UserError as error:
            if not is_optional:
                raise
            config.eval.output = None
            warn(f"The responses will not be saved. {error}")
    for config in jobs:
        launch(partial(call, "gspo_trainer.jobs.evaluation:run_evaluation", as_json=as_json), config)
    if len(jobs) > 1 and is_main() and all(config.eval.output for config in jobs):
        compare_evaluations(jobs, sys.stderr if as_json else sys.stdout)


def _folders(asked: Sequence[str | None], name: str) -> list[str]:
    """Jobs that would share a folder get numbered folders inside it."""
    unnamed = new_output_dir(name)
    folders = [os.path.abspath(os.path.expanduser(folder or unnamed)) for folder in asked]
    own = []
    for number, folder in enumerate(folders):
        own.append(os.path.join(folder, str(number)) if folders.count(folder) > 1 else folder)
    return own


def call(function: str, *args: Any, **kwargs: Any) -> None:
    """Call a function by its name, so that torch is imported last, and only by a process that needs it."""
    if function.partition(":")[0] not in sys.modules:
        _import_for_good(function)
    resolve_name(function)(*args, **kwargs)


def _import_for_good(name: str) -> None:
    """The libraries' objects live to the end. Keeping the garbage collector off them saves a quarter of start-up."""
    gc.disable()
    try:
        resolve_name(name)
        gc.freeze()
    finally:
        gc.enable()
