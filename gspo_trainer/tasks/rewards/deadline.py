"""Gives a batch reward a deadline. It runs in the trainer's own process, so it is interrupted and not killed."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

from gspo_trainer.runtime.watchdog import breaking_off


class Overdue(KeyboardInterrupt):
    """The deadline has passed. As a `KeyboardInterrupt`, it gets through `except Exception` and an event loop."""


def call_with_deadline(call: Callable[[], Any], seconds: float, loop: asyncio.AbstractEventLoop) -> Any:
    """Return what the call returns, awaited if need be, or raise `Overdue`."""
    deadline = time.monotonic() + seconds

    def lateness() -> Overdue | None:
        return Overdue() if time.monotonic() > deadline else None

    with breaking_off(lateness):
        returned = call()
        if not inspect.isawaitable(returned):
            return returned
        task = asyncio.ensure_future(returned, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # or one that was broken off would go on during the next call
