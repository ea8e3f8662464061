"""What the recipe, file, run or checkpoint on a command line stands for: the layers that its config is made of."""

from collections.abc import Sequence
from pathlib import Path

from gspo_trainer.cli.files import Layer, find_config, recipes
from gspo_trainer.config.schema import NO_MODEL
from gspo_trainer.config.validation import escaped
from gspo_trainer.storage.branches import Branch
from gspo_trainer.storage.formats import CHECKPOINT_STATE
from gspo_trainer.storage.run_folder import SAMPLES, RunFolder, run_of_samples

Stack = list[Path | Layer]


def named_config(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """The file that the name stands for, if there is a name."""
    return [find_config(source, folders)] if source else []


def branch_at(source: str | None) -> Branch | None:
    """Training from a checkpoint makes a branch."""
    folder = _as_folder(source)
    if folder and (folder / CHECKPOINT_STATE).exists():
        return Branch(folder)
    return None


def stack_for_training(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """A branch writes to none of the places that the first run does."""
    if branch_at(source):
        return [*named_config(source, folders), {"output_dir": None, "hub": {"repo": None}, "wandb": {"name": None}}]
    return named_config(source, folders)


def stack_for_evaluation(source: str | None, folders: Sequence[Path] = ()) -> Stack:
    """A run, a checkpoint or a run's exported model gives the config, and is the model to score too."""
    if folder := _as_folder(source):
        return [*named_config(source, folders), model_layer(folder)]
    return named_config(source, folders)


def stack_for_scoring(source: str | None, folders: Sequence[Path], overrides: Sequence[str]) -> Stack:
    """No model is needed. Samples bring their run's config. A run means its samples, unless a column is named."""
    stack: Stack = [{"model": {"name": NO_MODEL}}]
    path = Path(source or "").absolute()
    if not any(word.startswith("score.column=") for word in overrides) and path.is_dir():
        path /= SAMPLES
    if source and (run := run_of_samples(path)):
        return [*stack, run.config_file, {"data": {"path": escaped(str(path))}}]
    return stack + named_config(source, folders)


def model_layer(folder: Path) -> Layer:
    """The setting that names a folder as the model."""
    return {"model": {"name": escaped(str(folder))}}


def bare_folder(source: str, holding: str) -> Path | None:
    """A folder with that file, if it is no part of a run that would bring its config."""
    folder = _as_folder(source)
    if folder and (folder / holding).exists() and not RunFolder(folder.parent).is_run:
        return folder
    return None


def with_sweeps_opened(sources: Sequence[str]) -> list[str]:
    """A folder that holds runs stands for all of them, in the order of their numbers."""
    opened = []
    for source in sources:
        runs = []
        folder = _as_folder(source)
        if folder and not (folder / "config.yaml").exists():
            runs = [str(path) for path in folder.iterdir() if RunFolder(path).is_run]
        opened += sorted(runs, key=lambda path: (len(path), path)) or [source]
    return opened


def _as_folder(source: str | None) -> Path | None:
    if not source or source in recipes():
        return None
    folder = Path(source).expanduser().absolute()
    return folder if folder.is_dir() else None
