"""Reinforcement learning for Hugging Face causal language models with GSPO."""

from importlib import import_module
from typing import Any

from gspo_trainer.environments.interface import Environment, Turn
from gspo_trainer.errors import RunError, UserError

_LAZY = dict.fromkeys(("Result", "Scores", "evaluate", "run"), "gspo_trainer.api")
_LAZY |= dict.fromkeys(("Execution", "Verdict", "run_python", "run_tests"), "gspo_trainer.sandbox.running")
_LAZY["program_in"] = "gspo_trainer.rewards.builtin.code"
__all__ = [
    "Environment",
    "Execution",
    "Result",
    "RunError",
    "Scores",
    "Turn",
    "UserError",
    "Verdict",
    "evaluate",
    "program_in",
    "run",
    "run_python",
    "run_tests",
]


def __getattr__(name: str) -> Any:
    """On first use, because every reward worker imports this package."""
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
