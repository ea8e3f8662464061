"""Weights & Biases. It is a copy of what the run folder holds, so its failures are warnings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import wandb

from gspo_trainer.config.schema import Config
from gspo_trainer.config.secrets import masked
from gspo_trainer.errors import Warn
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.logs import logged_groups
from gspo_trainer.tracking.text import shown_prompt, shown_response
from gspo_trainer.types import Metrics, SampleRow, Tracker

CONNECT_SECONDS = 30
UPLOAD_SECONDS = 120


class WandbRun(Tracker):
    """Sends metrics and tables of responses to Weights & Biases, or logs them offline if it cannot connect."""

    def __init__(self, config: Config, folder: RunFolder, warn: Warn) -> None:
        self._warn = warn
        self._sample_groups = config.log.sample_groups
        self._tables: dict[str, wandb.Table] = {}
        self._run: Any = None
        with self._warn_on_failure():
            try:
                self._run = _start(config, folder, config.wandb.mode)
            except wandb.Error as error:
                wandb.teardown()
                self._run = _start(config, folder, "offline")
                reason = str(error).partition("\n")[0]
                warn(
                    f"wandb is logging offline ({reason}). Upload later with: wandb sync {folder.path}/wandb/offline-*"
                )
            # wandb's own step may never go back, but a resumed run repeats the steps after its checkpoint.
            self._run.define_metric("*", step_metric="step")

    def log_samples(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._add_table("samples", step, logged_groups(step, rows, self._sample_groups))

    def log_held_out(self, step: int, rows: Sequence[SampleRow]) -> None:
        self._add_table("eval/samples", step, rows)

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if self._run:
            present = {name: value for name, value in metrics.items() if value is not None}
            with self._warn_on_failure():
                self._run.log({"step": step, **present, **self._tables})
        self._tables = {}

    def close(self, failed: bool) -> None:
        """Upload what is left, and mark the wandb run as finished or failed."""
        if self._run:
            with self._warn_on_failure():
                self._run.finish(exit_code=int(failed))

    def _add_table(self, name: str, step: int, rows: Sequence[SampleRow]) -> None:
        if self._run and rows:
            columns: list[Any] = ["step", "prompt", "group", "completion", "finish_reason", "reward"]
            data = []
            for row in rows:
                shown = row | {"step": step, "prompt": shown_prompt(row), "completion": shown_response(row)}
                data.append([shown[column] for column in columns])
            with self._warn_on_failure():
                self._tables[name] = wandb.Table(columns=columns, data=data)

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        """Turn any failure in the block into a warning, and stop using wandb."""
        try:
            yield
        except Exception as error:
            self._run = None
            self._warn(f"wandb failed, and the run goes on without it: {error}")


def _start(config: Config, folder: RunFolder, mode: Any) -> Any:
    return wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        name=config.wandb.name or folder.path.name,
        mode=mode,
        id=folder.run_id,
        resume="allow",
        dir=folder.path,
        config=masked(asdict(config)),
        allow_val_change=True,
        settings=wandb.Settings(
            x_disable_meta=True,  # which holds the command line, and so any key in it
            silent=True,
            console="off",
            init_timeout=CONNECT_SECONDS,
            login_timeout=1,
            finish_timeout=UPLOAD_SECONDS,
        ),
    )
