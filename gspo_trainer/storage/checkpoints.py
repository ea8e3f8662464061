"""Checkpoints: each rank's rows of the tensors in safetensors files, and the rest in JSON. Any ranks can read them."""

import math
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from gspo_trainer.config.schema import CheckpointConfig
from gspo_trainer.config.yaml_files import from_yaml
from gspo_trainer.distributed.communicator import Communicator
from gspo_trainer.distributed.data_parallel import DataParallelGroup
from gspo_trainer.distributed.tensor_files import Shard, read_rows, stored_shapes, write_rows
from gspo_trainer.errors import RunError, UserError, Warn
from gspo_trainer.learn.optimizer import Optimizer, OptimizerCounters
from gspo_trainer.learn.step_size import AutoRate
from gspo_trainer.learn.weight_copies import PreviousWeights, Reference
from gspo_trainer.storage.atomic import copy_checkpoint, partial_path, publish, write_atomically
from gspo_trainer.storage.checksums import checksum, damage, newest_sound
from gspo_trainer.storage.formats import CHECKPOINT_STATE, Progress, Record, checkpoint_progress, read_record, record
from gspo_trainer.storage.provenance import Provenance
from gspo_trainer.storage.run_folder import RunFolder

WEIGHTS, PREVIOUS = "weights", "previous"


@dataclass
class Checkpoints:
    """Saves and restores the weights, the optimizer and the progress of a run. Files are written on another thread."""

    config: CheckpointConfig
    folder: RunFolder
    optimizer: Optimizer
    previous: PreviousWeights | None
    reference: Reference | None
    ranks: DataParallelGroup
    writers: Communicator  # the same ranks, for that thread alone
    provenance: Provenance
    warn: Warn
    first_step: int = 0  # the starting model's, which needs no checkpoint
    _saved: Progress | None = None
    _checksums: dict[str, str] = field(default_factory=dict)  # of the files of the newest checkpoint
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _writing: Future[None] | None = None

    def restore(self) -> tuple[Progress, dict[str, int]]:
        """Load the newest sound checkpoint, if any. Returns how far the run was, and how long its logs were."""
        saved = self.ranks.broadcast_result(self.folder.saved_steps)
        if not saved:
            return Progress(self.first_step), {}
        path = newest_sound(list(saved.values()), self.warn, self._damage)
        state = read_record(path / CHECKPOINT_STATE)
        self.provenance.compare(path, state, self.config.allow_changes, self.warn)
        self._saved = checkpoint_progress(path)
        if self.reference and self._saved.step >= 0 and self.first_step:
            self._take_reference(saved)
        if self.previous and state.get("has_previous"):
            self.previous.make_room_for(self._saved.step - 1)
        # A run that was allowed to change from SGD to AdamW starts with fresh moments.
        same_optimizer = state["optimizer"] == self.optimizer.config.name
        load_rows(path, self._rows(with_moments=same_optimizer))
        if same_optimizer:
            self.optimizer.resume(OptimizerCounters(**state["counters"]))
            # A rate that was found for another target is searched for again.
            if state["auto_rate"] and (state["target_kl"] == self._target_kl or self._saved.step < 0):
                self.optimizer.auto_rate = AutoRate(**state["auto_rate"])
        self._checksums = state["checksums"]
        self._set_aside_later_than(self._saved.step)
        if self._saved.best and self.provenance.evaluates_differently(state):
            self._saved = self._without_its_best(self._saved, self._saved.best.step)
        kept = sorted({*self._saved.kept, *self._kept_by_other_settings(path, self._saved)})
        return replace(self._saved, kept=kept), state["log_sizes"]

    def save(self, progress: Progress) -> None:
        """Start to write a checkpoint, unless it would equal the last one. All trainers call this together."""
        if progress == self._saved or progress.step == self.first_step:
            return
        rows = None
        if not self._saved or self._saved.step != progress.step:  # otherwise it was saved before its evaluation
            self.check(wait=True)  # so that there is never more than one copy
            rows = self._own_share()
        state = self._state(progress)
        if self.config.background:
            self._writing = self._thread.submit(self._write, self._writing, progress, state, rows)
        else:
            self._write(None, progress, state, rows)
        self._saved = progress

    def check(self, wait: bool = False) -> None:
        """Raise if a checkpoint could not be written. With `wait`, all are on the disk when this returns."""
        if self._writing and (wait or self._writing.done()):
            self._writing.result()

    @property
    def _target_kl(self) -> float | str | None:
        config = self.optimizer.config
        return config.target_kl if config.lr == "auto" else None

    def _take_reference(self, saved: Mapping[int, Path]) -> None:
        """The KL term's reference is the model after the warm start."""
        if problem := self._damage(saved[0]) if 0 in saved else "it has been removed":
            raise UserError(f"gspo.kl_coef needs {self.folder.checkpoints / 'step-0'} as its reference: {problem}.")
        load_rows(saved[0], keyed(WEIGHTS, self.optimizer.weights))
        assert self.reference
        self.reference.retake()

    def _damage(self, checkpoint: Path) -> str | None:
        problems = self.ranks.all_gather(damage(checkpoint, self.ranks.rank, self.ranks.count))
        return next(filter(None, problems), None)

    def _kept_by_other_settings(self, checkpoint: Path, progress: Progress) -> list[int]:
        """The steps that the earlier settings kept, and that the present ones would delete."""
        keep = from_yaml(checkpoint / "config.yaml").checkpoint.keep or math.inf
        steps = list(self.folder.saved_steps()) if keep > (self.config.keep or math.inf) else []
        if progress.best and progress.best.metric != self.config.best_metric:
            steps.append(progress.best.step)
        return self.ranks.broadcast_object(steps)

    def _set_aside_later_than(self, step: int) -> None:
        """Those are damaged. Under another name they neither count towards `checkpoint.keep` nor block a save."""
        if self.ranks.is_main:
            for later_step, path in self.folder.saved_steps().items():
                if later_step > step:
                    aside = path.with_name(f"damaged-{path.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    path.rename(aside)
                    self.warn(f"{path.name} is kept as {aside.name}.")

    def _without_its_best(self, progress: Progress, best_step: int) -> Progress:
        """That step won another contest. Under another name it is never pruned."""
        kept = self.folder.checkpoints / f"earlier-best-step-{best_step}"
        if self.ranks.is_main and best_step in self.folder.saved_steps() and not kept.exists():
            shutil.rmtree(partial_path(kept), ignore_errors=True)
            copy_checkpoint(self.folder.saved_steps()[best_step], partial_path(kept))
            publish(kept)
        return replace(progress, best=None)

    def _rows(self, with_moments: bool = True) -> dict[str, Shard]:
        rows = keyed(WEIGHTS, self.optimizer.weights)
        for kind, moments in self.optimizer.moments.items() if with_moments else []:
            rows |= {f"{kind}/{name}": replace(rows[f"{WEIGHTS}/{name}"], values=own) for name, own in moments.items()}
        if self.previous:
            rows |= {f"{PREVIOUS}/{name}": own for name, own in self.previous.rows.items()}
        return rows

    def _own_share(self) -> dict[str, Shard]:
        """Ranks that hold the same rows share the writing of them."""
        copy = self.ranks.rank // self.ranks.shard_size
        shares = {}
        for key, rows in self._rows().items():
            shares[key] = rows.share(copy, self.ranks.copies)
            if self.config.background and not key.startswith(PREVIOUS):  # those are replaced, and never changed
                shares[key] = shares[key].copied_to_the_host()
        return shares

    def _state(self, progress: Progress) -> Record:
        return {
            "progress": asdict(progress),
            "optimizer": self.optimizer.config.name,
            "counters": asdict(self.optimizer.counters),
            "auto_rate": self.optimizer.auto_rate and asdict(self.optimizer.auto_rate),
            "target_kl": self._target_kl,
            "has_previous": bool(self.previous and self.previous.rows),
            "log_sizes": self.folder.log_sizes(),
            "run_id": self.folder.run_id,
            **self.provenance.recorded(),
        }

    def _write(
        self, earlier: Future[None] | None, progress: Progress, state: Record, rows: dict[str, Shard] | None
    ) -> None:
        """A whole checkpoint or, with no rows, a new state for the newest one."""
        if earlier:
            earlier.result()
        path = self.folder.checkpoints / f"step-{progress.step}"
        target = path if rows is None else partial_path(path)
        try:
            if rows is not None:
                own_files = write_rows(target, rows, self.writers)
                rows.clear()  # which frees the copy
                by_rank = self.writers.all_gather({file.name: checksum(file) for file in own_files})
                self._checksums = {name: value for found in by_rank for name, value in found.items()}
            if self.writers.is_main:
                self.folder.flush_logs()
                write_atomically(target / CHECKPOINT_STATE, record(**state, checksums=self._checksums))
                if rows is not None:
                    shutil.copy(self.folder.config_file, target)
                    publish(path)
                self._prune(progress)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial_path(path), ignore_errors=True)
            raise RunError(f"Cannot save {path}: {error}. Earlier checkpoints are untouched.") from None

    def _prune(self, progress: Progress) -> None:
        """Step 0 is the model after a warm start, which stays."""
        if not self.config.keep:
            return
        for step, old in list(self.folder.saved_steps().items())[: -self.config.keep]:
            if step not in (0, *progress.kept) and not (progress.best and progress.best.step == step):
                shutil.rmtree(old.rename(partial_path(old)))  # a half-deleted folder must not look whole


def keyed(kind: str, tensors: Mapping[str, Tensor]) -> dict[str, Shard]:
    """This rank's rows of the tensors, under the keys that a checkpoint gives them."""
    return {f"{kind}/{name}": Shard.held_of(tensor) for name, tensor in tensors.items()}


def load_rows(path: Path, targets: Mapping[str, Shard]) -> None:
    """Fill each target in place."""
    advice = "If an earlier checkpoint is beside it, remove this one to use that."
    try:
        shapes = stored_shapes(path)
        for key, target in targets.items():
            if key not in shapes:
                raise UserError(f"{path} is damaged, or is of another model: it lacks {key}. {advice}")
            if shapes[key] != target.whole_shape:
                raise UserError(f"{path} does not fit the model: {key} has the shape {list(shapes[key])}.")
        read_rows(path, targets)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} is damaged: {error}. {advice}") from None
