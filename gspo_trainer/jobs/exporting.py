"""`gspo-export`, and the `final/` of a run: a checkpoint as a Hugging Face model with its model card."""

from pathlib import Path

from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.jobs.rank import quiet_libraries
from gspo_trainer.storage.export import export
from gspo_trainer.storage.formats import CHECKPOINT_STATE, read_record
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.card import model_card
from gspo_trainer.tracking.results import evaluations


def run_export(checkpoint: Path, target: Path) -> None:
    """Write any checkpoint to a new folder."""
    with quiet_libraries():
        _export_with_card(checkpoint, target)


def export_final(folder: RunFolder, step: int) -> None:
    """Write a run's `final/`. An extended run keeps its earlier model under another name."""
    if folder.final_step is not None:
        folder.final.rename(folder.path / f"final-step-{folder.final_step}")
    _export_with_card(folder.saved_steps()[step], folder.final)


def _export_with_card(checkpoint: Path, target: Path) -> None:
    step = read_record(checkpoint / CHECKPOINT_STATE)["progress"]["step"]
    run = RunFolder(checkpoint.absolute().parent.parent)
    scores = evaluations(run) if run.is_run else []
    export(checkpoint, target, model_card(from_yaml(checkpoint / "config.yaml"), step, scores))
