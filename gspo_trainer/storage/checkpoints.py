"""Checkpoints: whole tensors in safetensors files, so that any number of ranks can read them, and the rest in JSON."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gspo_trainer.config.schema import CheckpointConfig
from gspo_trainer.errors import RunError, UserError
from gspo_trainer.learn.optimizer import Optimizer, OptimizerCounters
from gspo_trainer.runtime.ranks import Ranks, buckets
from gspo_trainer.runtime.sharding import local_part, local_rows, whole
from gspo_trainer.storage.atomic import flush_to_disk, partial_path, publish, write_atomically
from gspo_trainer.storage.checksums import checksum, damage, newest_sound
from gspo_trainer.storage.formats import CHECKPOINT_STATE, read_record, record
from gspo_trainer.storage.origins import Origins
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.types import Progress

PART_BYTES = 256 << 20
WEIGHTS = "weights"


@dataclass
class Checkpoints:
    """Saves and restores the weights, the optimizer and the progress of a run."""

    config: CheckpointConfig
    folder: RunFolder
    optimizer: Optimizer
    ranks: Ranks
    origins: Origins
    warn: Callable[[str], None]
    _saved: Progress | None = None
    _checksums: dict[str, str] = field(default_factory=dict)  # of the files of the checkpoint for `_saved`

    def is_due(self, step: int) -> bool:
        """Whether `checkpoint.every` asks for a checkpoint after this step."""
        return self.config.every > 0 and step % self.config.every == 0

    def restore(self) -> tuple[Progress, dict[str, int]]:
        """Load the newest sound checkpoint, if any. Returns how far the run was, and how long its logs were."""
        saved = self.ranks.gather(self.folder.saved_steps())[0]
        if not saved:
            return Progress(), {}
        path = newest_sound(list(saved.values()), self.warn, self._damage)
        state = read_record(path / CHECKPOINT_STATE)
        self.origins.compare(path, state, self.config.allow_changes, self.warn)
        # A run that was allowed to change from SGD to AdamW starts with fresh moments.
        same_optimizer = state["optimizer"] == self.optimizer.config.name
        if same_optimizer:
            load_tensors(path, self._tensors())
            self.optimizer.resume(OptimizerCounters(**state["counters"]))
        else:
            load_tensors(path, keyed(WEIGHTS, self.optimizer.weights))
        self._saved = Progress.from_json(state["progress"])
        self._checksums = state["checksums"]
        self._set_aside_later_than(self._saved.step)
        return self._saved, state["log_sizes"]

    def save(self, progress: Progress) -> None:
        """Write a checkpoint, unless it would equal the last one. All ranks call this together."""
        if progress == self._saved or progress.step == 0:
            return
        path = self.folder.checkpoints / f"step-{progress.step}"
        try:
            if self._saved and self._saved.step == progress.step:  # saved before its evaluation, which is now done
                self._write_state(path / CHECKPOINT_STATE, progress)
            else:
                self._checksums = self._write_files(partial_path(path))
                self._write_state(partial_path(path) / CHECKPOINT_STATE, progress)
                if self.ranks.is_main:
                    publish(path)
            self._prune(progress)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial_path(path), ignore_errors=True)
            raise RunError(f"Cannot save {path}: {error}. Earlier checkpoints are untouched.") from None
        self._saved = progress
        self.ranks.barrier()

    def _damage(self, checkpoint: Path) -> str | None:
        problems = self.ranks.gather(damage(checkpoint, self.ranks.rank, self.ranks.count))
        return next(filter(None, problems), None)

    def _set_aside_later_than(self, step: int) -> None:
        """Those are damaged. Under another name they neither count towards `checkpoint.keep` nor block a save."""
        if self.ranks.is_main:
            for later_step, path in self.folder.saved_steps().items():
                if later_step > step:
                    aside = path.with_name(f"damaged-{path.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = keyed(WEIGHTS, self.optimizer.weights)
        for kind, moments in self.optimizer.moments.items():
            tensors |= keyed(kind, moments)
        return tensors

    def _write_files(self, folder: Path) -> dict[str, str]:
        """Write the tensors and the config, and return the checksum of each file of tensors."""
        folder.mkdir(parents=True, exist_ok=True)
        own_files = self._write_tensors(folder)
        if self.ranks.is_main:
            shutil.copy(self.folder.config_file, folder)
        checksums: dict[str, str] = {}
        for found in self.ranks.gather({file.name: checksum(file) for file in own_files}):
            checksums |= found
        return checksums

    def _write_tensors(self, folder: Path) -> list[Path]:
        """The ranks take turns to keep a part, and then all write at once. None holds more than a part."""
        own_files = []
        tensors = self._tensors()
        keys = {id(tensor): key for key, tensor in tensors.items()}
        parts = list(buckets(tensors.values(), PART_BYTES))
        for first in range(0, len(parts), self.ranks.count):
            own = {}
            for turn, part in enumerate(parts[first : first + self.ranks.count]):
                for tensor in part:
                    gathered = whole(tensor)
                    if turn == self.ranks.rank:
                        own[keys[id(tensor)]] = gathered.cpu().contiguous()
            if own:
                file = folder / f"part-{first + self.ranks.rank:05}.safetensors"
                save_file(own, file)
                flush_to_disk(file)
                own_files.append(file)
        return own_files

    def _write_state(self, file: Path, progress: Progress) -> None:
        if self.ranks.is_main:
            state: dict[str, Any] = {
                "progress": asdict(progress),
                "optimizer": self.optimizer.config.name,
                "counters": asdict(self.optimizer.counters),
                "checksums": self._checksums,
                "log_sizes": self.folder.log_sizes(),
                "run_id": self.folder.run_id,
            }
            write_atomically(file, record(**state, **self.origins.recorded()))

    def _prune(self, progress: Progress) -> None:
        if not (self.ranks.is_main and self.config.keep):
            return
        for step, old in list(self.folder.saved_steps().items())[: -self.config.keep]:
            if not (progress.best and progress.best.step == step):
                shutil.rmtree(old.rename(partial_path(old)))  # a half-deleted folder must not look whole


def keyed(kind: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the keys that a checkpoint gives them."""
    return {f"{kind}/{name}": tensor for name, tensor in tensors.items()}


def load_tensors(path: Path, targets: Mapping[str, Tensor]) -> None:
    """Fill each target in place. A rank reads only the rows that it holds."""
    missing = set(targets)
    advice = "If an earlier checkpoint is beside it, remove this one to use that."
    try:
        for part in sorted(path.glob("part-*.safetensors")):
            with safe_open(part, "pt") as file:
                for key in missing.intersection(file.keys()):
                    _load_own_rows(file, key, targets[key], path)
                    missing.remove(key)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged: {error}. {advice}") from None
    if missing:
        raise UserError(f"{path} is damaged, or is of another model: it lacks {min(missing)}. {advice}")


def _load_own_rows(file: Any, key: str, target: Tensor, checkpoint: Path) -> None:
    stored = file.get_slice(key)
    if tuple(stored.get_shape()) != target.shape:
        raise UserError(f"{checkpoint} does not fit the model: {key} has the shape {stored.get_shape()}.")
    if not target.ndim:
        local_part(target).copy_(file.get_tensor(key))
    elif local_part(target).numel():
        local_part(target).copy_(stored[local_rows(target)])
