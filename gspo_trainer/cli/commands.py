"""The commands `gspo-train`, `gspo-eval`, `gspo-check` and `gspo-export`."""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gspo_trainer.cli.arguments import config_parser, parse_arguments, recipe_list
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import Layer, find_config, recipes
from gspo_trainer.config.schema import Config
from gspo_trainer.errors import RunError, UserError
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.runtime.launcher import launch
from gspo_trainer.runtime.signals import Interrupted, handling_signals, stop_at_once
from gspo_trainer.storage.formats import CHECKPOINT_STATE
from gspo_trainer.storage.run_folder import RunFolder, find_checkpoint, new_output_dir
from gspo_trainer.storage.upload import check_hub_settings, push
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode, inert


def train_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-train`, which starts a run, continues one, or sweeps over several."""
    parser = config_parser("gspo-train", "Train a causal language model with GSPO.")
    with _reporting_failures():
        options, jobs = _read_command_line(parser, argv)
        if options.source and (Path(options.source) / CHECKPOINT_STATE).exists():
            raise UserError(
                f"{options.source} is a checkpoint. Give the run's folder, which continues from its newest one. "
                "To go back to this one, remove the later checkpoints and final/. "
                "To start a new run from it, use gspo-export."
            )
        train_jobs(jobs, Path(options.source or "run").stem)


def train_jobs(jobs: Sequence[Config], name: str) -> None:
    """Train each job in turn, after checking the folders of all. A new run folder is named after `name`."""
    _assign_folders(jobs, name)
    needed = [RunFolder(str(config.output_dir)).needs_training(config) for config in jobs]
    for config in jobs:
        if config.hub.repo and _is_main():
            check_hub_settings(config.hub)
    for config, is_needed in zip(jobs, needed, strict=True):
        folder = RunFolder(str(config.output_dir))
        if is_needed:
            launch(partial(_call, "gspo_trainer.jobs.training:run_training"), config)
        elif _is_main():
            print(f"This run finished at step {folder.final_step}; a larger steps extends it. Model: {folder.final}")
        if config.hub.repo and _is_main():
            print(f"Uploaded to {push(config.hub, folder.final)}")


def eval_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-eval`, which scores a model, a run or a checkpoint on held-out prompts."""
    parser = config_parser("gspo-eval", "Score a model, a run or a checkpoint on held-out prompts.")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    with _reporting_failures():
        options, jobs = _read_command_line(parser, argv, folder_is_model=True)
        for config in jobs:
            launch(partial(_call, "gspo_trainer.jobs.evaluation:run_evaluation", as_json=options.json), config)


def check_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-check`, which tries a config on this hardware without training."""
    parser = config_parser("gspo-check", "Try a config on this hardware without training, and say what to change.")
    with _reporting_failures():
        _, jobs = _read_command_line(parser, argv)
        for config in jobs:
            launch(partial(_call, "gspo_trainer.jobs.checking:run_check"), config)


def export_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-export`, which writes a checkpoint as a Hugging Face model."""
    parser = argparse.ArgumentParser("gspo-export", description="Write a checkpoint as a Hugging Face model.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("target", type=Path, help="a new folder")
    options = parser.parse_args(argv)
    with _reporting_failures():
        checkpoint = find_checkpoint(options.checkpoint)
        target = options.target.absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists already. Choose a new folder.")
        _call("gspo_trainer.jobs.exporting:run_export", checkpoint, target)
        print(f"Model: {target}")


def _call(function: str, *args: Any, **kwargs: Any) -> None:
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


def _read_command_line(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, folder_is_model: bool = False
) -> tuple[argparse.Namespace, list[Config]]:
    """Return the options and the config of every job. A bare command lists the recipes, and has no job."""
    if argv is None:
        argv = sys.argv[1:]
    options = parse_arguments(parser, argv)
    if not argv:
        print(f"{parser.format_usage()}\n{recipe_list()}\n\nAdd --help to list the keys.")
        return options, []
    stack: list[Path | Layer] = []
    if source := options.source:
        stack.append(find_config(source, options.folders))
        if folder_is_model and source not in recipes() and Path(source).is_dir():
            stack.append({"model": {"name": str(Path(source).absolute())}})
    jobs = compose(stack, options.overrides, options.hydra_flags, options.folders)
    for config in jobs:
        adopt_launcher_settings(config)
    return options, jobs


def _assign_folders(jobs: Sequence[Config], name: str) -> None:
    """Jobs of a sweep that would share a folder get numbered folders inside it."""
    unnamed = new_output_dir(name)
    folders = [os.path.abspath(os.path.expanduser(config.output_dir or unnamed)) for config in jobs]
    for number, (config, folder) in enumerate(zip(jobs, folders, strict=True)):
        config.output_dir = folder
        if folders.count(folder) > 1:
            config.output_dir = os.path.join(folder, str(number))


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _reporting_failures() -> Iterator[None]:
    """End an expected failure or a signal with one message and its exit status, and no traceback."""
    escape_what_stdout_cannot_encode()
    try:
        with handling_signals(stop_at_once):
            yield
    except RunError as error:
        label = "Error" if _is_main() else f"Error on rank {os.environ['RANK']}"
        print(f"{label}: {inert(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt as error:
        if _is_main():
            print(str(error) or "Stopped without saving.", file=sys.stderr)
        number = error.number if isinstance(error, Interrupted) else signal.SIGINT
        sys.exit(128 + int(number))
