"""Runs the jobs of `gspo-train` and `gspo-eval` one after the other, uploads their models and compares them."""

import gc
import os
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gspo_trainer.config.schema import Config, HubConfig
from gspo_trainer.config.validation import require_training_data
from gspo_trainer.distributed.launcher import launch
from gspo_trainer.errors import RunError, UserError
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.run_folder import EvaluationFolder, RunFolder, new_output_dir
from gspo_trainer.tracking.comparison import announce_sweep, compare_evaluations, compare_sweep
from gspo_trainer.tracking.results import finished_line
from gspo_trainer.tracking.text import inert
from gspo_trainer.types import OnStep


def train_jobs(
    jobs: Sequence[Config],
    name: str,
    branch: Branch | None = None,
    on_step: OnStep | None = None,
    labels: Sequence[str] = (),
) -> list[Config]:
    """Train each job in turn, after checking the folders of all, and return them. A new folder is named after `name`.

    `labels` has, for each job of a sweep, the options of config groups that it was given.
    """
    folders = _folders([config.output_dir for config in jobs], name)
    jobs = [config.changed({"output_dir": path}) for config, path in zip(jobs, folders, strict=True)]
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
            print(f"Uploaded to {_upload(config.hub, folder.final)}")
    if is_sweep:
        compare_sweep(jobs, labels, warn)
    return jobs


def evaluate_jobs(asked: Sequence[Config], name: str, as_json: bool = False, must_save: bool = False) -> list[Config]:
    """Score each job's model in turn, and return the jobs. A new folder for the responses is named after `name`."""
    jobs = []
    for config, path in zip(asked, _folders([config.eval.output for config in asked], f"eval-{name}"), strict=True):
        try:
            EvaluationFolder(path).require_new()
            config = config.changed({"eval.output": path})
        except UserError as error:
            if config.eval.output or must_save:
                raise
            warn(f"The responses will not be saved. {error}")
        jobs.append(config)
    for config in jobs:
        launch(partial(call, "gspo_trainer.jobs.evaluation:run_evaluation", as_json=as_json), config)
    if len(jobs) > 1 and is_main() and all(config.eval.output for config in jobs):
        compare_evaluations(jobs, sys.stderr if as_json else sys.stdout, warn)
    return jobs


def call(function: str, *args: Any, **kwargs: Any) -> None:
    """Call a function by its name, so that torch is imported last, and only by a process that needs it."""
    if function.partition(":")[0] not in sys.modules:
        # The libraries' objects live to the end. Keeping the garbage collector off them saves a quarter of start-up.
        gc.disable()
        try:
            resolve_name(function)
            gc.freeze()
        finally:
            gc.enable()
    resolve_name(function)(*args, **kwargs)


def is_main() -> bool:
    """Whether this process is rank 0, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def warn(text: str) -> None:
    """Print a warning, once for all ranks."""
    if is_main():
        print(f"Warning: {inert(text)}", file=sys.stderr)


def _folders(asked: Sequence[str | None], name: str) -> list[str]:
    """Jobs that would share a folder get numbered folders inside it."""
    unnamed = new_output_dir(name)
    folders = [os.path.abspath(os.path.expanduser(folder or unnamed)) for folder in asked]
    own = []
    for number, folder in enumerate(folders):
        own.append(os.path.join(folder, str(number)) if folders.count(folder) > 1 else folder)
    return own


def _needs_training(config: Config, branch: Branch | None) -> bool:
    require_training_data(config)
    if config.hub.repo and is_main():
        _check_hub_settings(config.hub)
    folder = RunFolder(str(config.output_dir))
    if branch:
        branch.check(config)
        if branch.is_pending(folder):
            return True
    return folder.needs_training(config)


def _check_hub_settings(settings: HubConfig) -> None:
    """Refuse a bad repository name, a missing token or a public repository before training."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(settings.repo)
    except ValueError as error:
        raise UserError(f"hub.repo: {error}") from None
    if not get_token():
        raise UserError("hub.repo needs a token with write access: run `hf auth login`, or set HF_TOKEN.")
    hub, repo = HfApi(), str(settings.repo)
    try:
        _refuse_public(hub, repo if "/" in repo else f"{hub.whoami()['name']}/{repo}", settings)
    except UserError:
        raise
    except Exception:  # it is new, or the Hub is out of reach. The upload asks again
        return


def _upload(settings: HubConfig, model: Path) -> str:
    """Upload a model folder to the Hugging Face Hub, and return the repository's address."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repo = hub.create_repo(str(settings.repo), private=settings.private, exist_ok=True)
        _refuse_public(hub, repo.repo_id, settings)
        hub.upload_folder(repo_id=repo.repo_id, folder_path=model, commit_message="Upload from gspo-train")
    except Exception as error:  # the client passes on its HTTP library's errors, whose types vary between versions
        again = shlex.join(["gspo-train", str(model.parent), f"hub.repo={settings.repo}"])
        reason = " ".join(str(error).split())
        raise RunError(
            f"Cannot upload to {settings.repo}: {reason}\nThe model is in {model}. To retry: {again}"
        ) from None
    return str(repo)


def _refuse_public(hub: Any, repo: str, settings: HubConfig) -> None:
    if settings.private and not hub.model_info(repo, timeout=30).private:
        raise UserError(f"hub.repo={repo} exists and is public. To publish the model there, set hub.private=false.")
