"""Runs the jobs of `gspo-train` and `gspo-eval` one after the other, and compares them if there are several."""

import gc
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn, TextIO

from gspo_trainer.config.schema import CODE_KEYS, Config
from gspo_trainer.config.validation import require_training_data
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.distributed.launcher import launch
from gspo_trainer.errors import RunError, UserError, explaining_system_errors
from gspo_trainer.runtime.signals import Interrupted, exit_despite_stuck_threads, handling_signals, stop_at_once
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.run_folder import EvaluationFolder, RunFolder, new_output_dir, run_around
from gspo_trainer.storage.upload import check_hub_settings, push
from gspo_trainer.tracking.comparison import (
    Contender,
    aligned,
    differing_settings,
    score_table,
    setting_lines,
    short_names,
)
from gspo_trainer.tracking.results import finished_line
from gspo_trainer.tracking.text import discard_output, escape_what_stdout_cannot_encode, inert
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
            print(f"Uploaded to {push(config.hub, folder.final)}")
    if is_sweep:
        compare_sweep(jobs, labels)
    return jobs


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
        compare_evaluations(jobs, sys.stderr if as_json else sys.stdout)
    return jobs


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


# MERGED: How a command ends when it fails or is stopped: one message and an exit status, and no traceback.
def is_main() -> bool:
    """Whether this process is rank 0, or the only one."""
    return os.environ.get("RANK", "0") == "0"


def warn(text: str) -> None:
    """Print a warning, once for all ranks."""
    if is_main():
        print(f"Warning: {inert(text)}", file=sys.stderr)


@contextmanager
def reporting_failures(owns_process: bool) -> Iterator[None]:
    """Wrap a command. `owns_process` says that the process ends when the command does."""
    escape_what_stdout_cannot_encode()
    status = 0
    try:
        with handling_signals(stop_at_once), explaining_system_errors():
            yield
    except RunError as error:
        label = "Error" if is_main() else f"Error on rank {os.environ['RANK']}"
        status = error.exit_status
        _exit(f"{label}: {inert(str(error))}\n", status)
    except KeyboardInterrupt as error:
        number = error.number if isinstance(error, Interrupted) else signal.SIGINT
        status = 128 + int(number)
        message = str(error) or "Stopped without saving."
        _exit(f"{message}\n" if is_main() else "", status)
    except BaseException:
        status = 1
        raise
    finally:
        if owns_process:
            exit_despite_stuck_threads(status)


def _exit(message: str, status: int) -> NoReturn:
    try:
        print(message, end="", file=sys.stderr, flush=True)
    except OSError:  # the terminal or the pipe is gone, and the status still counts
        discard_output(sys.stderr)
    sys.exit(status)


# MERGED: What a command with several jobs prints and writes: which folder got which values, and how the model
PAGE = "comparison.html"
LIMITS = ("rollout.max_new_tokens", "rollout.max_turns", "rollout.stop")
DECIDE_THE_SCORE = (*CODE_KEYS, "tasks", "data", "eval", "sandbox", *LIMITS)
LEAVE_THE_SCORE_ALONE = re.compile(r"eval\.every|tasks\.[^.]+\.weight")


def announce_sweep(jobs: Sequence[Config], labels: Sequence[str]) -> None:
    """Say which folder gets which values."""
    folders = _labelled([str(config.output_dir) for config in jobs], labels)
    _print([f"Sweep of {len(jobs)} runs:", *(setting_lines(folders, jobs) or folders), ""], sys.stdout)


def compare_sweep(jobs: Sequence[Config], labels: Sequence[str]) -> None:
    """Compare the finished runs of a sweep by their own last evaluations."""
    folders = [str(config.output_dir) for config in jobs]
    names = _labelled(short_names(folders), labels)
    contenders = list(map(Contender.at_the_end_of, map(RunFolder, folders), names))
    notes = []
    if keys := _scored_differently(jobs):
        again = shlex.join(["gspo-eval", *folders])
        notes.append(f"The held-out reward itself depends on {keys}. To score the models alike: {again}")
    _report(contenders, notes, folders, sys.stdout)


def compare_evaluations(jobs: Sequence[Config], stream: TextIO) -> None:
    """Compare the models that `gspo-eval` has just scored."""
    folders = [str(config.eval.output) for config in jobs]
    names = short_names([str(config.model.name) for config in jobs])
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names)]
    contenders = list(map(_as_evaluated, jobs, names))
    notes = []
    if keys := _scored_differently(jobs):
        notes.append(f"The models were scored with different values of {keys}.")
    else:
        notes.append(f"All were scored on the held-out prompts and with the rewards of the first, {names[0]}.")
    _report(contenders, notes, folders, stream)


def _labelled(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    return [f"{name} {label}".strip() for name, label in zip(names, labels, strict=True)]


def _as_evaluated(config: Config, name: str) -> Contender:
    folder = EvaluationFolder(str(config.eval.output))
    run = run_around(Path(str(config.model.name)))
    if run:
        config = replace(from_yaml(run.config_file), eval=config.eval)
    return Contender(name, config, folder.figures(), folder.rewards(), run)


def _scored_differently(jobs: Sequence[Config]) -> str:
    keys = [key for key in differing_settings(jobs) if key.startswith(DECIDE_THE_SCORE)]
    return ", ".join(key for key in keys if not LEAVE_THE_SCORE_ALONE.fullmatch(key))


def _report(contenders: Sequence[Contender], notes: Sequence[str], folders: Sequence[str], stream: TextIO) -> None:
    settings = setting_lines([each.name for each in contenders], [each.config for each in contenders])
    _print(["", *aligned(score_table(contenders)), "", *settings, *notes], stream)
    if not contenders[0].config.log.report:
        return
    from gspo_trainer.tracking.report import comparison_page  # matplotlib is slow to import

    page = Path(os.path.commonpath(folders), PAGE)
    try:
        write_atomically(page, comparison_page(contenders, notes))
    except OSError as error:
        warn(f"Cannot write {page}: {error.strerror}.")
    else:
        _print([f"Comparison: {page}"], stream)


def _print(lines: Sequence[str], stream: TextIO) -> None:
    print(inert("\n".join(lines)), file=stream, flush=True)
