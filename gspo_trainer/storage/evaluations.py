"""The folder that `gspo-eval` writes for one model: every response, and the figures. Imports no torch."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gspo_trainer.errors import UserError
from gspo_trainer.storage.atomic import write_atomically
from gspo_trainer.types import SampleRow


class EvaluationFolder:
    """A path that holds one evaluation, or is to hold one."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.responses = self.path / "responses.jsonl"
        self._figures = self.path / "figures.json"
        self._rewards = self.path / "rewards.json"

    def require_new(self) -> None:
        """Refuse a folder that holds anything, or that cannot be made."""
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"eval.output={self.path} exists already. Choose a new folder.")
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise UserError(f"Cannot write to {existing}. Set eval.output to a new folder elsewhere.")

    def write(self, responses: Iterable[SampleRow], figures: dict[str, Any], rewards: dict[str, float]) -> None:
        """`rewards` has each prompt's mean, by which two evaluations are paired."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.responses, "".join(json.dumps(row, default=str) + "\n" for row in responses))
        write_atomically(self._rewards, json.dumps(rewards) + "\n")
        write_atomically(self._figures, json.dumps(figures, indent=2) + "\n")

    def figures(self) -> dict[str, Any]:
        """What `gspo-eval --json` prints."""
        return json.loads(self._figures.read_text(encoding="utf-8"))

    def rewards(self) -> dict[str, float]:
        """Each prompt's mean reward."""
        return json.loads(self._rewards.read_text(encoding="utf-8"))
