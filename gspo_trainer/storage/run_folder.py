"""The folders of runs and evaluations: what is where, and which config may write or continue one. Imports no torch."""

import json
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import Timeout

from gspo_trainer.config.rewards import reward_entries
from gspo_trainer.config.schema import Config, settings
from gspo_trainer.config.secrets import masked
from gspo_trainer.config.tasks import task_weights
from gspo_trainer.config.yaml_files import from_yaml, to_yaml
from gspo_trainer.errors import UserError, Warn
from gspo_trainer.runtime.file_lock import locked
from gspo_trainer.storage.atomic import PARTIAL, flush_to_disk, write_atomically
from gspo_trainer.storage.formats import EXPORT_MARKER, RUN_MARKER, read_record, record
from gspo_trainer.types import SampleRow

LOCK = ".lock"
SEARCH_BYTES = 1 << 16
METRICS, SAMPLES, HELD_OUT = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
HELD_OUT_REWARDS = "eval_rewards.jsonl"
TRAINED = "trained_prompts.jsonl"
LOGS = (METRICS, SAMPLES, HELD_OUT, HELD_OUT_REWARDS, TRAINED)
WARNINGS = "warnings.jsonl"  # not among the logs that a resume cuts back: it may say why the run stopped


class RunFolder:
    """A path that holds a run, or is to hold one."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.best = self.path / "best"
        self.report = self.path / "report.html"
        self.token_file = self.path / ".token"

    @property
    def is_run(self) -> bool:
        """Whether a run has claimed this folder."""
        return (self.path / RUN_MARKER).is_file()

    @property
    def run_id(self) -> str:
        """The id that the run keeps when it resumes, and by which wandb knows it."""
        return read_record(self.path / RUN_MARKER)["run_id"]

    @property
    def final_step(self) -> int | None:
        """The step of `final/`, or None if the run has not finished."""
        return exported_step(self.final)

    @property
    def has_weights(self) -> bool:
        """Whether there is a checkpoint or a final model."""
        return bool(self.saved_steps()) or self.final_step is not None

    @property
    def first_step(self) -> int:
        """The starting model's step, by the logs: 0, or below that with a warm start."""
        first = next(self.rows(METRICS), {"step": 0})
        return min(first["step"] - ("time/warm_start" in first), 0)

    def saved_steps(self) -> dict[int, Path]:
        """The whole checkpoints, oldest first."""
        saved = {}
        for path in self.checkpoints.glob("step-*"):
            if match := re.fullmatch(r"step-(-?\d+)", path.name):
                saved[int(match[1])] = path
        return dict(sorted(saved.items()))

    def rows(self, log: str) -> Iterator[dict[str, Any]]:
        """The rows of one of the logs, without lines that are unfinished or damaged."""
        if not (self.path / log).is_file():
            return
        with (self.path / log).open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                    yield row

    def needs_training(self, config: Config) -> bool:
        """False for a finished run. Refuses a folder that this config must not write. Changes nothing."""
        if not self.is_run:
            self.require_empty()
            return True
        read_record(self.path / RUN_MARKER)
        saved = max(self.saved_steps(), default=-math.inf)
        first_step, final_step = self.first_step, self.final_step
        if self.has_weights or any(row["step"] > first_step for row in self.rows(METRICS)):
            self._refuse_changes(config)
        if config.epochs:  # the number of steps is not known until the data has been read
            return True
        if final_step is not None and config.steps <= final_step:
            return False
        if final_step is not None and saved < final_step:
            raise UserError(
                f"The run in {self.path} cannot be extended: its last checkpoint is gone. "
                f"Start a new run with model.name={self.final}"
            )
        if saved > config.steps:
            raise UserError(f"The run in {self.path} is already at step {saved}, so steps cannot be {config.steps}.")
        return True

    def rate_to_go_on_with(self, config: Config) -> float | str:
        """A run that began with a number keeps it under `auto`. That number may have been an earlier default."""
        is_bound = self.saved_steps() and not may_change("optim.lr", config.checkpoint.allow_changes)
        return from_yaml(self.config_file).optim.lr if config.optim.lr == "auto" and is_bound else config.optim.lr

    @contextmanager
    def claimed(self, warn: Warn) -> Iterator[None]:
        """Lock the folder for this run. The system drops the lock when its holder dies, so none is ever stale."""
        held = ExitStack()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            has_lock = held.enter_context(locked(self.path / LOCK, blocking=False))
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or choose another output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot write to output_dir={self.path}: {error.strerror}.") from None
        with held:
            if not has_lock:
                warn(f"The file system of {self.path} has no locks, so nothing stops a second run from writing there.")
            if not self.is_run:
                write_atomically(self.path / RUN_MARKER, record(run_id=secrets.token_hex(8)))
            yield

    def write_token(self) -> str:
        """Leave a random word, by which other machines can tell this folder from a copy of it."""
        token = secrets.token_hex(8)
        write_atomically(self.token_file, token)
        return token

    def shows_token(self, token: str, seconds: float) -> bool:
        """Whether that word arrives here in time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(OSError):
                os.listdir(self.path.parent)  # these make NFS forget that a name was missing
                if self.token_file.name in os.listdir(self.path) and self.token_file.read_text() == token:
                    return True
            time.sleep(0.5)
        return False

    def start(self, config: Config, log_sizes: dict[str, int], warn: Warn) -> None:
        """Record the config, and drop what was written after the checkpoint that the run starts from."""
        strict = config.changed({"checkpoint.allow_changes": []})  # the permission was for this command only
        write_atomically(self.config_file, to_yaml(strict))
        for log in LOGS:
            size = log_sizes.get(log, 0)
            try:
                if _cut_to_whole_lines(self.path / log, size) < size:
                    warn(f"{log} is shorter than when the checkpoint was saved, so some of its rows are lost.")
            except OSError as error:
                warn(f"Cannot write {self.path / log}: {error.strerror}.")
        for leftover in self.checkpoints.glob(f"*{PARTIAL}"):
            shutil.rmtree(leftover)

    def log_sizes(self) -> dict[str, int]:
        """The lengths of the logs, for a checkpoint to record."""
        sizes = {}
        for log in LOGS:
            with suppress(OSError):  # a lost log must not cost the checkpoint
                sizes[log] = (self.path / log).stat().st_size
        return sizes

    def flush_logs(self) -> None:
        """Before a checkpoint that records their lengths is published."""
        for log in LOGS:
            with suppress(OSError):
                flush_to_disk(self.path / log)

    def require_empty(self) -> None:
        """Refuse a path that holds anything but what a claim leaves before it is a run."""
        if not self.path.exists():
            return
        ours = {LOCK, RUN_MARKER + PARTIAL}
        if not self.path.is_dir() or any(entry.name not in ours for entry in self.path.iterdir()):
            raise UserError(f"output_dir={self.path} is not empty and is not a run. Choose a new or empty folder.")

    def _recorded_config(self) -> Config:
        """The newest checkpoint's. The run's own file may be the very one that was edited."""
        for checkpoint in reversed(self.saved_steps().values()):
            with suppress(UserError):
                return from_yaml(checkpoint / "config.yaml")
        return from_yaml(self.config_file)

    def _refuse_changes(self, config: Config) -> None:
        config = config.changed({"optim.lr": self.rate_to_go_on_with(config)})
        before = {name: value for name, value, _ in settings(_what_is_trained(self._recorded_config()))}
        changed = {}
        for name, value, declared in settings(_what_is_trained(config)):
            is_free = declared.metadata.get("free") or may_change(name, config.checkpoint.allow_changes)
            is_free = is_free or (name == "optim.target_kl" and config.optim.lr != "auto")  # it has no effect
            if not is_free and not _means_the_same(name, before[name], value):
                changed[name] = f"\n  {name}: {before[name]!r} -> {value!r}"
        if changed:
            raise UserError(
                f"{self.path} holds a run with other settings:{''.join(changed.values())}\n"
                f"Choose another output_dir, or continue with them: 'checkpoint.allow_changes=[{','.join(changed)}]'"
            )


class EvaluationFolder:
    """A path that holds what `gspo-eval` wrote for one model, or is to hold it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.responses = self.path / "responses.jsonl"
        self._metrics = self.path / "figures.json"
        self._rewards = self.path / "rewards.json"

    def require_new(self) -> None:
        """Refuse a folder that holds anything, or that cannot be made."""
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"eval.output={self.path} exists already. Choose a new folder.")
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise UserError(f"Cannot write to {existing}. Set eval.output to a new folder elsewhere.")

    def write(self, responses: Iterable[SampleRow], metrics: dict[str, Any], rewards: dict[str, float]) -> None:
        """`rewards` has each prompt's mean, by which two evaluations are paired."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.responses, "".join(json.dumps(row, default=str) + "\n" for row in responses))
        write_atomically(self._rewards, json.dumps(rewards) + "\n")
        write_atomically(self._metrics, json.dumps(metrics, indent=2) + "\n")

    def metrics(self) -> dict[str, Any]:
        """What `gspo-eval --json` prints."""
        return json.loads(self._metrics.read_text(encoding="utf-8"))

    def rewards(self) -> dict[str, float]:
        """Each prompt's mean reward."""
        return json.loads(self._rewards.read_text(encoding="utf-8"))


def new_output_dir(name: str) -> str:
    """A folder under `runs/` for a run that names none."""
    return str(Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}").absolute())


def exported_step(model: Path) -> int | None:
    """The step of an exported model, or None if the folder holds none."""
    marker = model / EXPORT_MARKER
    return read_record(marker)["step"] if marker.exists() else None


def run_around(path: Path) -> RunFolder | None:
    """The run that the path is, or whose exported model or checkpoint it is."""
    for run in map(RunFolder, [path, *path.parents[:2]]):
        if run.is_run and run.config_file.exists():
            return run
    return None


def run_of_samples(path: object) -> RunFolder | None:
    """The run whose log of training or held-out responses this path or `data.path` is, if it is one."""
    if isinstance(path, str | Path) and Path(path).name in (SAMPLES, HELD_OUT):
        run = RunFolder(Path(path).parent)
        return run if run.is_run else None
    return None


def may_change(name: str, allowed: Sequence[str]) -> bool:
    """Whether `checkpoint.allow_changes` lists the key or its section."""
    return name in allowed or name.partition(".")[0] in allowed


def _what_is_trained(config: Config) -> Config:
    """A task that is only evaluated may come and go, as the other settings of evaluation may."""
    weights = task_weights(config)
    tasks = {name: entry for name, entry in config.tasks.items() if weights[name]}
    given = {"rewards": config.rewards, "tools": config.tools, "env_args": config.env_args, "tasks": tasks}
    return config.changed(masked(given) | {"data.args": masked({"args": config.data.args})["args"]})


def _means_the_same(name: str, before: Any, now: Any) -> bool:
    if name == "rewards":  # an entry has a short form and a long one
        return reward_entries(before) == reward_entries(now)
    if name == "data.last_turn" and "auto" in (before, now):  # if the prompts differ, their fingerprint says so
        return "answer" not in (before, now)
    if name == "model.vision":  # images in the data turn it on
        return before or not now
    if name == "tools":  # one tool needs no list
        return Config(tools=before).tool_entries() == Config(tools=now).tool_entries()
    return before == now


def _cut_to_whole_lines(log: Path, size: int) -> int:
    """Cut a log back to the last line that ends within `size` bytes, and return its new length."""
    with log.open("a+b") as file:
        end = min(file.seek(0, os.SEEK_END), size)
        while end:
            start = file.seek(max(end - SEARCH_BYTES, 0))
            newline = file.read(end - start).rfind(b"\n")
            end = start + newline + 1
            if newline >= 0:
                break
        return file.truncate(end)
