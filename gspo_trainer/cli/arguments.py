"""The arguments that the commands share, and their help text."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gspo_trainer.cli.files import recipes
from gspo_trainer.config.schema import Config, settings
from gspo_trainer.config.validation import KEYS, key_hint
from gspo_trainer.errors import UserError


def config_parser(command: str, description: str) -> argparse.ArgumentParser:
    """Build the parser of a command that takes a recipe or file, overrides and Hydra's flags."""
    parser = argparse.ArgumentParser(
        command,
        usage=f"{command} [RECIPE | FILE.yaml | RUN_FOLDER] [key=value ...] [flags]",
        description=description,
        epilog=f"{recipe_list()}\n\n{_key_list()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="another way to name the recipe or file")
    parser.add_argument(
        "--config-dir",
        "--config-path",
        "-cd",
        "-cp",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a folder that holds the file, or config groups",
    )
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep, as in -m optim.lr=1e-6,3e-6")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    parser.add_argument("--package", "-p", metavar="SECTION", help="with --cfg, print only this section")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--info", "-i", nargs="?", const="all", help="print how Hydra composed the config")
    return parser


def parse_arguments(
    parser: argparse.ArgumentParser, argv: Sequence[str], several_sources: bool = False
) -> argparse.Namespace:
    """Parse a command line, and sort it into `sources`, `overrides`, `folders` and `hydra_flags`."""
    options, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        hint = "" if name in KEYS else key_hint(name)
        raise UserError(f"Unknown flag {unknown[0]}. A setting is written key=value, with no dashes.{hint}")
    sources = []
    options.overrides = []
    for word in options.words:
        if _is_override(word):
            options.overrides.append(word)
        else:
            sources.append(word)
    if options.config_name:
        sources.append(options.config_name)
    if len(sources) > 1 and not several_sources:
        raise UserError(f"Give one recipe or file, not {' and '.join(sources)}. A setting is written key=value.")
    options.sources = sources
    options.source = sources[0] if sources else None
    options.folders = [folder.expanduser() for folder in reversed(options.config_dir)]  # the later one wins
    options.hydra_flags = _hydra_flags(options)
    return options


def recipe_list() -> str:
    """List the bundled recipes, each with what it is for."""
    lines = ["recipes:"]
    for name, purpose in recipes().items():
        lines.append(f"  {name:12}{purpose}")
    return "\n".join(lines)


def shown(value: Any) -> str:
    """Write a default or a choice as the help text and the docs show it."""
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _key_list() -> str:
    keys = list(settings(Config()))
    width = max(len(name) for name, _, _ in keys)
    lines = ["keys (default):"]
    for name, value, declared in keys:
        lines.append(f"  {name:{width}}  {declared.metadata['meaning']} ({shown(value)})")
    return "\n".join(lines)


def _is_override(word: str) -> bool:
    if os.path.exists(os.path.expanduser(word)):
        return False
    return "=" in word or word.startswith("~")


def _hydra_flags(options: argparse.Namespace) -> list[str]:
    flags = []
    for name in ("multirun", "resolve"):
        if getattr(options, name):
            flags.append(f"--{name}")
    for name in ("cfg", "package", "info"):
        if value := getattr(options, name):
            flags.append(f"--{name}={value}")
    return flags
