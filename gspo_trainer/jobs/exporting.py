"""`gspo-export`, and the `final/` and `best/` of a run: a checkpoint as a Hugging Face model with its model card."""

import shutil
from collections.abc import Callable
from pathlib import Path

from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.jobs.build import quiet_libraries
from gspo_trainer.storage.atomic import partial_path, publish
from gspo_trainer.storage.checksums import damage, find_checkpoint
from gspo_trainer.storage.export import RoundingCost, export
from gspo_trainer.storage.formats import CHECKPOINT_STATE, read_record
from gspo_trainer.storage.run_folder import RunFolder, exported_step
from gspo_trainer.tracking.card import model_card
from gspo_trainer.tracking.results import evaluations


def run_export(checkpoint: Path, target: Path, trusted: bool, precision: str, adapter_only: bool) -> None:
    """Write any checkpoint to a new folder, and say what rounding it has cost."""
    with quiet_libraries():
        cost = _export_with_card(checkpoint, target, trusted, precision, adapter_only)
    if cost:
        print(
            f"Rounding to {precision} puts {cost.undone_share:.0%} of the weights that differ from the base model's "
            f"back where they were. Its error is {cost.relative_error:.2g} times the size of that difference. "
            "gspo-eval scores this model beside the run."
        )


def export_final(folder: RunFolder, step: int, trusted: bool) -> None:
    """Write a run's `final/`. An extended run keeps its earlier model under another name."""
    if folder.final_step == step:
        return
    checkpoint = find_checkpoint(folder.saved_steps()[step], warn=print)  # which refuses a damaged one
    if folder.final_step is not None:
        folder.final.rename(folder.path / f"final-step-{folder.final_step}")
    _export_with_card(checkpoint, folder.final, trusted)


def export_best(folder: RunFolder, step: int, trusted: bool, warn: Callable[[str], None]) -> None:
    """Write a run's `best/`, in place of any from before the run was extended."""
    if exported_step(folder.best) == step:
        return
    checkpoint = folder.saved_steps().get(step)
    if problem := damage(checkpoint) if checkpoint else "it has been removed":
        warn(f"The best checkpoint, step-{step}, cannot be exported: {problem}.")
        return
    if folder.best.exists():
        shutil.rmtree(partial_path(folder.best), ignore_errors=True)
        folder.best.rename(partial_path(folder.best))  # a half-deleted model must not look whole
    if step != folder.final_step:
        _export_with_card(folder.saved_steps()[step], folder.best, trusted)
        return
    shutil.rmtree(partial_path(folder.best), ignore_errors=True)
    shutil.copytree(folder.final, partial_path(folder.best))  # sooner than loading the model again
    publish(folder.best)


def _export_with_card(
    checkpoint: Path, target: Path, trusted: bool, precision: str = "fp32", adapter_only: bool = False
) -> RoundingCost | None:
    step = read_record(checkpoint / CHECKPOINT_STATE)["progress"]["step"]
    run = RunFolder(checkpoint.absolute().parent.parent)
    scores = evaluations(run, until=step) if run.is_run else []
    card = model_card(from_yaml(checkpoint / "config.yaml"), step, scores, precision, adapter_only)
    return export(checkpoint, target, card, trusted, precision, adapter_only)
