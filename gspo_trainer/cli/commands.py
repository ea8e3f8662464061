"""The commands, from `gspo-train` to `gspo-convert`, and how they fail."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from gspo_trainer.cli import files
from gspo_trainer.cli.compose import Job, compose, compose_jobs, hydra_flags
from gspo_trainer.cli.running import call, evaluate_jobs, is_main, train_jobs, warn
from gspo_trainer.config.conversion import converted
from gspo_trainer.config.schema import Config, LoraConfig, ModelConfig, settings
from gspo_trainer.config.tasks import require_used
from gspo_trainer.config.validation import KEYS, key_hint, require_training_data
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.distributed.launcher import launch, with_launcher_settings
from gspo_trainer.errors import RunError, UserError, explaining_system_errors
from gspo_trainer.runtime.signals import Interrupted, exit_despite_stuck_threads, handling_signals, stop_at_once
from gspo_trainer.storage.checksums import find_checkpoint
from gspo_trainer.storage.formats import EXPORT_MARKER
from gspo_trainer.storage.run_folder import RunFolder, run_around
from gspo_trainer.tracking.text import discard_output, escape_what_stdout_cannot_encode, inert


def train_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-train`, which starts a run, continues one, branches from a checkpoint, or sweeps over several."""
    parser = _parser("gspo-train", "Train a causal language model with GSPO. Give a checkpoint to branch from it.")
    with _reporting_failures(owns_process=argv is None):
        options = _parse(parser, argv)
        jobs = _jobs(options, files.stack_for_training(options.source, options.folders))
        if options.source and options.source not in files.recipes() and jobs:
            _warn_if_starting_over(Path(options.source), jobs[0].config, options.overrides)
        name = Path(options.source or "run").stem
        labels = [job.choices for job in jobs]
        train_jobs([job.config for job in jobs], name, files.branch_at(options.source), labels=labels)


def eval_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-eval`, which scores a model, a run or a checkpoint on held-out prompts, or compares several."""
    parser = _parser(
        "gspo-eval",
        "Score a model, a run or a checkpoint on held-out prompts. "
        "Give several, or a sweep's folder, to compare them on the prompts and the rewards of the first.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    with _reporting_failures(owns_process=argv is None):
        options = _parse(parser, argv, several_sources=True)
        first, *others = files.with_sweeps_opened(options.sources) or [""]
        jobs = [job.config for job in _jobs(options, files.stack_for_evaluation(first, options.folders))]
        if others and len(jobs) > 1:
            raise UserError("Give several models or a sweep with -m, and not both.")
        if jobs:
            jobs += [_with_the_model_of(other, jobs[0], options.folders) for other in others]
        evaluate_jobs(jobs, Path(options.source or "model").stem, options.json)


def check_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-check`, which tries a config on this hardware without training."""
    parser = _parser("gspo-check", "Try a config on this hardware without training, and say what to change.")
    with _reporting_failures(owns_process=argv is None):
        options = _parse(parser, argv)
        for config, _ in _jobs(options, files.named_config(options.source, options.folders)):
            require_training_data(config)
            launch(partial(call, "gspo_trainer.jobs.checking:run_check"), config)


def score_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-score`, which runs a config's rewards on given text."""
    parser = _parser("gspo-score", "Run a config's rewards on a column of text, or on a run's samples.")
    with _reporting_failures(owns_process=argv is None):
        options = _parse(parser, argv)
        stack = files.stack_for_scoring(options.source, options.folders, options.overrides)
        jobs = _jobs(options, stack, must_use_all=False)  # here data.path may name a mixture's samples
        if len({job.config.score.output for job in jobs}) < len(jobs) and jobs[0].config.score.output:
            raise UserError("Every job of the sweep would write the same score.output. Run them one at a time.")
        for config, _ in jobs:
            call("gspo_trainer.jobs.scoring:run_scoring", config)


def export_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-export`, which writes a checkpoint as a Hugging Face model."""
    parser = argparse.ArgumentParser("gspo-export", description="Write a checkpoint as a Hugging Face model.")
    parser.add_argument("--version", action="version", version=_version_line())
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("target", type=Path, help="a new folder")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--dtype", choices=("fp32", "bf16", "fp16"), default="fp32", help="the type to round the weights to"
    )
    form.add_argument("--adapter-only", action="store_true", help="write only the LoRA adapter, in fp32")
    parser.add_argument("--trust-remote-code", action="store_true", help="allow code that comes with the model to run")
    options = parser.parse_args(argv)
    with _reporting_failures(owns_process=argv is None):
        checkpoint = find_checkpoint(options.checkpoint, warn)
        target = options.target.absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists already. Choose a new folder.")
        how = options.trust_remote_code, options.dtype, options.adapter_only
        call("gspo_trainer.jobs.exporting:run_export", checkpoint, target, *how)
        print(f"{'Adapter' if options.adapter_only else 'Model'}: {target}")


def convert_command(argv: Sequence[str] | None = None) -> None:
    """Run `gspo-convert`, which prints TRL's or verl's arguments as a config."""
    description = "Print TRL's or verl's arguments as a YAML file, with what was dropped and why."
    usage = "gspo-convert [--ranks N] ARGUMENT ... > my.yaml"
    parser = argparse.ArgumentParser("gspo-convert", usage, description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=_version_line())
    parser.add_argument("--ranks", type=int, default=1, help="how many GPUs TRL's batch size was per")
    options, words = parser.parse_known_args(argv)
    with _reporting_failures(owns_process=argv is None):
        try:
            print(converted(words, options.ranks), end="")
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(
                f"A value is not what its setting takes, as an unexpanded variable is not: {error}"
            ) from None


def shown(value: Any) -> str:
    """Write a default or a choice as the help text and the docs show it."""
    if value is None:
        return "unset"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    """For a command that takes a recipe or file, overrides and Hydra's flags."""
    width = max(map(len, KEYS))
    keys = [f"  {name:{width}}  {key.metadata['meaning']} ({shown(value)})" for name, value, key in settings(Config())]
    parser = argparse.ArgumentParser(
        command,
        usage=f"{command} [RECIPE | FILE.yaml | RUN_FOLDER] [key=value ...] [flags]",
        description=description,
        epilog="\n".join([_recipe_list(), "", "keys (default):", *keys]),
        parents=[hydra_flags()],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="another way to name the recipe or file")
    names = "--config-dir", "--config-path", "-cd", "-cp"
    parser.add_argument(
        *names, action="append", default=[], metavar="DIR", help="a folder that holds the file, or config groups"
    )
    parser.add_argument("--version", action="version", version=_version_line())
    return parser


def _version_line() -> str:
    try:
        return f"%(prog)s {metadata.version('gspo-trainer')}"
    except metadata.PackageNotFoundError:
        return "%(prog)s, from a checkout that is not installed"


def _recipe_list() -> str:
    return "\n".join(["recipes:", *(f"  {name:12}{purpose}" for name, purpose in files.recipes().items())])


def _parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, several_sources: bool = False
) -> argparse.Namespace:
    """Sort a command line into `sources`, `overrides`, `folders` and flags. A bare command lists the recipes."""
    argv = sys.argv[1:] if argv is None else argv
    options, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        hint = "" if name in KEYS else key_hint(name)
        raise UserError(f"Unknown flag {unknown[0]}. A setting is written key=value, with no dashes.{hint}")
    sources, options.overrides = [], []
    for word in options.words:
        if ("=" in word or word.startswith("~")) and not os.path.exists(os.path.expanduser(word)):
            options.overrides.append(word)
        else:
            sources.append(word)
    if options.config_name:
        sources.append(options.config_name)
    if len(sources) > 1 and not several_sources:
        raise UserError(f"Give one recipe or file, not {' and '.join(sources)}. A setting is written key=value.")
    options.sources = sources
    options.source = sources[0] if sources else None
    options.folders = [Path(folder).expanduser() for folder in reversed(options.config_dir)]  # the later one wins
    options.is_bare = not argv
    if options.is_bare:
        print(f"{parser.format_usage()}\n{_recipe_list()}\n\nAdd --help to list the keys.")
    return options


def _jobs(options: argparse.Namespace, stack: files.Stack, must_use_all: bool = True) -> list[Job]:
    """Every job. A bare command has none."""
    if options.is_bare:
        return []
    jobs = compose_jobs(stack, options.overrides, options, options.folders)
    jobs = [job._replace(config=with_launcher_settings(job.config)) for job in jobs]
    if must_use_all:
        for config, _ in jobs:
            require_used(config, [word.lstrip("+").partition("=")[0] for word in options.overrides])
    return jobs


def _with_the_model_of(source: str, config: Config, folders: Sequence[Path]) -> Config:
    """Another model, to be scored exactly as the config's own is."""
    lora = LoraConfig()
    if folder := files.bare_folder(source, holding="config.json"):
        model = ModelConfig(name=str(folder))
    elif folder := files.bare_folder(source, holding="adapter_config.json"):
        run = run_around(Path(str(config.model.name)))
        model = replace(from_yaml(run.config_file).model if run else config.model, adapter=str(folder))
    else:
        (own,) = compose(files.stack_for_evaluation(source, folders), [], [], folders)
        model, lora = own.model, own.lora
    model = replace(model, precision=config.model.precision, trust_remote_code=config.model.trust_remote_code)
    return replace(config, model=model, lora=lora)


def _warn_if_starting_over(path: Path, config: Config, overrides: Sequence[str]) -> None:
    """A run's folder with another `output_dir` gives that run's settings, and does not branch from its weights."""
    source = RunFolder(path.absolute().parent if (path / EXPORT_MARKER).exists() else path)
    if not (source.is_run and source.has_weights):
        return
    target = RunFolder(Path(config.output_dir or source.path).expanduser())
    if config.output_dir and target.has_weights:
        return
    own = from_yaml(source.config_file)
    if (own.model.name, own.model.adapter) != (config.model.name, config.model.adapter):
        return

    kept = [word for word in overrides if not word.startswith("output_dir=")]
    if saved := source.saved_steps():
        newest = max(saved)
        start = [str(saved[newest])]
        if not config.epochs and config.steps <= newest:
            kept = [*(word for word in kept if not word.startswith("steps=")), f"steps={newest + max(config.steps, 1)}"]
    elif own.lora.rank or own.model.adapter:
        start = [str(source.path), f"model.adapter={source.final / 'adapter'}"]
    else:
        start = [str(source.path), f"model.name={source.final}"]
    command = ["gspo-train", *start, *kept, f"output_dir={target.path}-branch"]
    warn(
        f"This starts again from the base model, with the settings of {source.path} but not its trained weights. "
        f"To branch from those:\n  {shlex.join(command)}"
    )


@contextmanager
def _reporting_failures(owns_process: bool) -> Iterator[None]:
    """End with one message and an exit status. `owns_process` says that the process ends when the command does."""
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
