"""A branch: a new run folder that starts with another run's checkpoint, and its logs up to there. Imports no torch."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gspo_trainer.config.schema import Config, settings
from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.errors import UserError
from gspo_trainer.storage.atomic import copy_checkpoint, flush_to_disk, partial_path, publish, write_atomically
from gspo_trainer.storage.checksums import find_checkpoint
from gspo_trainer.storage.formats import CHECKPOINT_STATE, RUN_MARKER, Record, checkpoint_progress, read_record, record
from gspo_trainer.storage.provenance import Provenance
from gspo_trainer.storage.run_folder import LOGS, RunFolder

SHAPE_THE_WEIGHTS = ("model.name", "model.revision", "model.adapter", "lora.")


@dataclass(frozen=True)
class Branch:
    """Where a new run starts from. The first run is only ever read."""

    checkpoint: Path

    @property
    def state(self) -> Record:
        """The checkpoint's record."""
        return read_record(self.checkpoint / CHECKPOINT_STATE)

    @property
    def step(self) -> int:
        """The last step that the two runs have in common."""
        return self.state["progress"]["step"]

    @property
    def _first_run(self) -> RunFolder:
        return RunFolder(self.checkpoint.parent.parent)

    @property
    def _origin(self) -> Record:
        return {"run_id": self.state["run_id"], "step": self.step}

    def check(self, config: Config) -> None:
        """Refuse settings or a folder that cannot take this branch. Changes nothing."""
        folder = RunFolder(str(config.output_dir))
        if self._first_run.is_run and folder.path.resolve().is_relative_to(self._first_run.path.resolve()):
            raise UserError(f"A branch leaves {self._first_run.path} as it is, so choose an output_dir outside it.")
        before = {name: value for name, value, _ in settings(from_yaml(self.checkpoint / "config.yaml"))}
        for name, value, _ in settings(config):
            if name.startswith(SHAPE_THE_WEIGHTS) and value != before[name]:
                raise UserError(
                    f"A branch goes on with the checkpoint's weights, so {name} cannot change. "
                    "Write them as a model with gspo-export, and start a new run from that."
                )
            is_of_the_warm_start = name.startswith("warm_start.") and (self.step >= 0 or name != "warm_start.lr")
            if is_of_the_warm_start and value != before[name]:
                raise UserError(f"A warm start comes before {self.checkpoint.name}, so a branch cannot change {name}.")
        if not config.epochs and config.steps <= self.step:
            raise UserError(f"{self.checkpoint} is at step {self.step}, so steps must be larger than that.")
        if not self.is_pending(folder):
            if read_record(folder.path / RUN_MARKER).get("branched_from") != self._origin:
                raise UserError(f"{folder.path} holds a run that is not this branch. Choose another output_dir.")
        elif not folder.is_run:
            folder.require_empty()

    def is_pending(self, folder: RunFolder) -> bool:
        """Whether the folder has yet to be filled. Its config is written last."""
        return not (folder.is_run and folder.config_file.exists())

    def fill(self, folder: RunFolder, config: Config, provenance: Provenance) -> None:
        """Make a claimed folder look like a run that was stopped at the checkpoint, with the new settings."""
        find_checkpoint(self.checkpoint, warn=print)
        state = self.state
        for log in LOGS:
            if self._first_run.is_run and (self._first_run.path / log).exists():
                shutil.copyfile(self._first_run.path / log, folder.path / log)  # resuming cuts it to the checkpoint
                flush_to_disk(folder.path / log)

        state["progress"] = asdict(replace(checkpoint_progress(self.checkpoint), best=None, kept=[]))
        state["fingerprints"] |= provenance.fingerprints
        state["code"] = provenance.recorded()["code"]
        state["run_id"] = folder.run_id
        del state["format_version"]
        target = folder.checkpoints / f"step-{self.step}"
        shutil.rmtree(folder.checkpoints, ignore_errors=True)
        if self.step > 0 and (warm_started := self._first_run.saved_steps().get(0)):  # the KL term's reference
            copy_checkpoint(warm_started, folder.checkpoints / warm_started.name)
        copy_checkpoint(self.checkpoint, partial_path(target))
        write_atomically(partial_path(target) / CHECKPOINT_STATE, record(**state))
        write_atomically(partial_path(target) / "config.yaml", to_yaml(config))
        publish(target)
        write_atomically(folder.path / RUN_MARKER, record(run_id=folder.run_id, branched_from=self._origin))
        write_atomically(folder.config_file, to_yaml(config))
