"""The commands `gspo-train`, `gspo-eval`, `gspo-check`, `gspo-score` and `gspo-export`."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gspo_trainer.cli.arguments import config_parser, parse_arguments, recipe_list
from gspo_trainer.cli.branching import starting_over_notice
from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.endings import is_main, reporting_failures, warn
from gspo_trainer.cli.files import Layer, find_config, recipes
from gspo_trainer.config.schema import NO_MODEL, Config
from gspo_trainer.config.validation import escaped
from gspo_trainer.errors import UserError
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.runtime.launcher import launch
from gspo_trainer.storage.checksums import find_checkpoint
from gspo_trainer.storage.formats import CHECKPOINT_STATE, EXPORT_MARKER
from gspo_trainer.storage.run_folder import SAMPLES, RunFolder, new_output_dir, run_of_samples
from gspo_trainer.storage.upload import check_hub_settings, push

Stack = list[Path | Layer]


def train_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-train`, which starts a run, continues one, or sweeps over several."""
    parser = config_parser("gspo-train", "Train a causal language model with GSPO.")
    with reporting_failures(owns_process=argv is None):
        options, jobs = _read_command_line(parser, argv)
        if options.source and (Path(options.source) / CHECKPOINT_STATE).exists():
            raise UserError(
                f"{options.source} is a checkpoint. Give the run's folder, which continues from its newest one. "
                "To go back to this one, remove the later checkpoints and final/. "
                "To start a new run from it, use gspo-export."
            )
        if options.source and options.source not in recipes() and jobs:
            _tell_if_starting_over(Path(options.source), jobs[0], options.overrides)
        train_jobs(jobs, Path(options.source or "run").stem)


def _tell_if_starting_over(source: Path, config: Config, overrides: Sequence[str]) -> None:
    if (source / EXPORT_MARKER).exists():
        source = source.absolute().parent
    if notice := starting_over_notice(RunFolder(source), config, overrides):
        warn(notice)


def train_jobs(jobs: Sequence[Config], name: str) -> None:
    """Train each job in turn, after checking the folders of all. A new run folder is named after `name`."""
    _assign_folders(jobs, name)
    needed = [RunFolder(str(config.output_dir)).needs_training(config) for config in jobs]
    for config in jobs:
        if config.hub.repo and is_main():
            check_hub_settings(config.hub)
    for config, is_needed in zip(jobs, needed, strict=True):
        folder = RunFolder(str(config.output_dir))
        if is_needed:
            launch(partial(_call, "gspo_trainer.jobs.training:run_training"), config)
        elif is_main():
            print(f"This run finished at step {folder.final_step}; a larger steps extends it. Model: {folder.final}")
        if config.hub.repo and is_main():
            print(f"Uploaded to {push(config.hub, folder.final)}")


def eval_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-eval`, which scores a model, a run or a checkpoint on held-out prompts."""
    parser = config_parser("gspo-eval", "Score a model, a run or a checkpoint on held-out prompts.")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    with reporting_failures(owns_process=argv is None):
        options, jobs = _read_command_line(parser, argv, _stack_for_evaluation)
        for config in jobs:
            launch(partial(_call, "gspo_trainer.jobs.evaluation:run_evaluation", as_json=options.json), config)


def check_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-check`, which tries a config on this hardware without training."""
    parser = config_parser("gspo-check", "Try a config on this hardware without training, and say what to change.")
    with reporting_failures(owns_process=argv is None):
        _, jobs = _read_command_line(parser, argv)
        for config in jobs:
            launch(partial(_call, "gspo_trainer.jobs.checking:run_check"), config)


def score_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-score`, which runs a config's rewards on given text."""
    parser = config_parser("gspo-score", "Run a config's rewards on a column of text, or on a run's samples.")
    with reporting_failures(owns_process=argv is None):
        _, jobs = _read_command_line(parser, argv, _stack_for_scoring)
        if len({config.score.output for config in jobs}) < len(jobs) and jobs[0].score.output:
            raise UserError("Every job of the sweep would write the same score.output. Run them one at a time.")
        for config in jobs:
            _call("gspo_trainer.jobs.scoring:run_scoring", config)


def export_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-export`, which writes a checkpoint as a Hugging Face model."""
    parser = argparse.ArgumentParser("gspo-export", description="Write a checkpoint as a Hugging Face model.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("target", type=Path, help="a new folder")
    options = parser.parse_args(argv)
    with reporting_failures(owns_process=argv is None):
        checkpoint = find_checkpoint(options.checkpoint, warn)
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


def _named_config(options: argparse.Namespace) -> Stack:
    return [find_config(options.source, options.folders)] if options.source else []


def _stack_for_evaluation(options: argparse.Namespace) -> Stack:
    """A run, a checkpoint or a final model gives the config, and is the model to score too."""
    source = options.source
    if source and source not in recipes() and Path(source).is_dir():
        return [*_named_config(options), {"model": {"name": escaped(str(Path(source).absolute()))}}]
    return _named_config(options)


def _stack_for_scoring(options: argparse.Namespace) -> Stack:
    """No model is needed. Samples bring their run's config. A run means its samples, unless a column is named."""
    stack: Stack = [{"model": {"name": NO_MODEL}}]
    source = Path(options.source or "").absolute()
    if not any(word.startswith("score.column=") for word in options.overrides) and source.is_dir():
        source /= SAMPLES
    if options.source and (run := run_of_samples(source)):
        return [*stack, run.config_file, {"data": {"path": escaped(str(source))}}]
    return stack + _named_config(options)


def _read_command_line(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    stack_for: Callable[[argparse.Namespace], Stack] = _named_config,
) -> tuple[argparse.Namespace, list[Config]]:
    """Return the options and the config of every job. A bare command lists the recipes, and has no job."""
    if argv is None:
        argv = sys.argv[1:]
    options = parse_arguments(parser, argv)
    if not argv:
        print(f"{parser.format_usage()}\n{recipe_list()}\n\nAdd --help to list the keys.")
        return options, []
    jobs = compose(stack_for(options), options.overrides, options.hydra_flags, options.folders)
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
