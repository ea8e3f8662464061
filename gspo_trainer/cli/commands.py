"""`gspo-train`, `gspo-eval`, `gspo-check` and `gspo-export`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config, layers, recipes
from gspo_trainer.config.schema import Config, settings
from gspo_trainer.errors import RunError, UserError
from gspo_trainer.runtime.accelerate_launch import adopt_launcher_settings
from gspo_trainer.runtime.launcher import launch
from gspo_trainer.runtime.signals import Interrupted, handling_signals, stop_at_once
from gspo_trainer.storage.run_folder import CHECKPOINT_STATE, RunFolder, find_checkpoint, new_output_dir
from gspo_trainer.storage.upload import check_hub_settings, push
from gspo_trainer.tracking.text import escape_what_stdout_cannot_encode, inert


def train_command(argv: Sequence[str] | None = None) -> None:
    parser = _parser("gspo-train", "Train a causal language model with GSPO.")
    with _reporting_failures():
        options, jobs = _parse(parser, argv)
        if options.source and (Path(options.source) / CHECKPOINT_STATE).exists():
            raise UserError(
                f"{options.source} is a checkpoint. Give the run's folder, which continues from its newest one. "
                "To go back, remove the later checkpoints and final/; to start a new run from it, use gspo-export."
            )
        train_jobs(jobs, Path(options.source or "run").stem)


def train_jobs(jobs: Sequence[Config], name: str) -> None:
    """Every job's folder is checked before the first one starts. `name` names a new folder."""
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
    parser = _parser("gspo-eval", "Score a model, a run or a checkpoint on held-out prompts.")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    with _reporting_failures():
        options, jobs = _parse(parser, argv, folder_is_model=True)
        for config in jobs:
            launch(partial(_call, "gspo_trainer.jobs.evaluation:run_evaluation", as_json=options.json), config)


def check_command(argv: Sequence[str] | None = None) -> None:
    parser = _parser("gspo-check", "Try a config on this hardware without training, and say what to change.")
    with _reporting_failures():
        for config in _parse(parser, argv)[1]:
            launch(partial(_call, "gspo_trainer.jobs.checking:run_check"), config)


def export_command(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("gspo-export", description="Write a checkpoint as a Hugging Face model.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its newest")
    parser.add_argument("target", type=Path, help="a new folder")
    options = parser.parse_args(argv)
    with _reporting_failures():
        checkpoint, target = find_checkpoint(options.checkpoint), options.target.absolute()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists already. Choose a new folder.")
        _call("gspo_trainer.jobs.rank:quiet_libraries")
        _call("gspo_trainer.storage.export:export", checkpoint, target)
        print(f"Model: {target}")


def _call(function: str, *args: Any, **kwargs: Any) -> None:
    """By name, so that torch is imported last, and only by a process that needs it."""
    resolve_name(function)(*args, **kwargs)


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    width = max(len(name) for name, _, _ in settings(Config()))
    keys = [
        f"  {name:{width}}  {declared.metadata['meaning']} ({shown(value)})"
        for name, value, declared in settings(Config())
    ]
    parser = argparse.ArgumentParser(
        command,
        usage=f"{command} [RECIPE | FILE.yaml | RUN_FOLDER] [key=value ...] [flags]",
        description=description,
        epilog="\n".join([_recipe_list(), "", "keys (default):", *keys]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="another way to name the recipe or file")
    parser.add_argument(
        "--config-dir", "--config-path", "-cd", "-cp", type=Path, default=Path(), help="where that file is"
    )
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep, as in -m optim.lr=1e-6,3e-6")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    parser.add_argument("--package", "-p", metavar="SECTION", help="with --cfg, print only this section")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--info", "-i", nargs="?", const="all", help="print what Hydra knows")
    return parser


def shown(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _recipe_list() -> str:
    return "\n".join(["recipes:", *(f"  {name:12}{about}" for name, about in recipes().items())])


def _parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, folder_is_model: bool = False
) -> tuple[argparse.Namespace, list[Config]]:
    argv = sys.argv[1:] if argv is None else argv
    options = parser.parse_intermixed_args(argv)
    sources = [word for word in options.words if ("=" not in word and not word.startswith("~")) or _is_path(word)]
    overrides = [word for word in options.words if word not in sources]
    sources += filter(None, [options.config_name])
    if len(sources) > 1:
        raise UserError(f"Give one recipe or file, not {' and '.join(sources)}. A setting is written key=value.")
    options.source = sources[0] if sources else None
    if not argv:
        print(f"{parser.format_usage()}\n{_recipe_list()}\n\nAdd --help to list the keys.")
        return options, []
    stack = layers(find_config(options.source, options.config_dir)) if options.source else []
    if folder_is_model and options.source and options.source not in recipes() and Path(options.source).is_dir():
        stack.append({"model": {"name": str(Path(options.source).absolute())}})
    flags = [f"--{name}" for name in ("multirun", "resolve") if getattr(options, name)]
    flags += [f"--{name}={value}" for name in ("cfg", "package", "info") if (value := getattr(options, name))]
    jobs = compose(stack, overrides, flags)
    for config in jobs:
        adopt_launcher_settings(config)
    return options, jobs


def _is_path(word: str) -> bool:
    return os.path.exists(os.path.expanduser(word))


def _assign_folders(jobs: Sequence[Config], name: str) -> None:
    """Jobs of a sweep that would share a folder get numbered folders inside it."""
    unnamed = new_output_dir(name)
    folders = [os.path.abspath(os.path.expanduser(config.output_dir or unnamed)) for config in jobs]
    for number, (config, folder) in enumerate(zip(jobs, folders, strict=True)):
        config.output_dir = os.path.join(folder, str(number)) if folders.count(folder) > 1 else folder


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _reporting_failures() -> Iterator[None]:
    escape_what_stdout_cannot_encode()
    try:
        with handling_signals(stop_at_once):
            yield
    except RunError as error:
        print(f"Error{'' if _is_main() else ' on rank ' + os.environ['RANK']}: {inert(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt as error:
        if _is_main():
            print(str(error) or "Stopped without saving.", file=sys.stderr)
        sys.exit(128 + (error.number if isinstance(error, Interrupted) else 2))
