"""Logs metrics to TensorBoard. Responses are left out, because it would render them as Markdown."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.types import Metrics, Tracker


def require_tensorboard() -> None:
    """Stop before the run starts if TensorBoard is not installed."""
    if not find_spec("tensorboard"):
        raise UserError("log.tensorboard needs TensorBoard: pip install tensorboard")


class TensorBoardLog(Tracker):
    """Writes each step's metrics as TensorBoard scalars. After a failure it warns once, and writes no more."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._writer: Any = None
        self._failed = False

    def log_metrics(self, step: int, metrics: Metrics) -> None:
        if self._failed:
            return
        try:
            if not self._writer:
                from torch.utils.tensorboard import SummaryWriter

                # This hides what a killed run logged after the checkpoint that it now resumes from.
                self._writer = SummaryWriter(str(self._folder), purge_step=step)
            for name, value in metrics.items():
                if value is not None:
                    self._writer.add_scalar(name, value, step)
            self._writer.flush()
        except Exception as error:
            self._failed = True
            self._warn(f"TensorBoard failed, and the run goes on without it: {error}")

    def close(self) -> None:
        """Finish the event file."""
        if self._writer and not self._failed:
            self._writer.close()
