"""Reinforcement learning for Hugging Face causal language models with GSPO."""

from importlib import import_module
from typing import Any

from gspo_trainer.errors import RunError, UserError
from gspo_trainer.tasks.environments.interface import Environment, Turn

__all__ = ["Environment", "Result", "RunError", "Turn", "UserError", "run"]


def __getattr__(name: str) -> Any:
    """On first use, because every reward worker imports this package."""
    if name in ("Result", "run"):
        return getattr(import_module("gspo_trainer.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
