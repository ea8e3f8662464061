"""SIGTERM, SIGHUP and Ctrl-C. While training they are noted, and acted on where the weights are whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from gspo_trainer.runtime import gil

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A signal that asks the run to stop, with its number."""

    def __init__(self, number: int, message: str = "Interrupted.") -> None:
        super().__init__(number, message)
        self.number = number
        self.message = message

    def __str__(self) -> str:
        return self.message


class StoppedAtOnce(Interrupted):
    """It is raised at any point of the work, so neither the engine nor the other ranks can be relied on afterwards."""


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle those signals inside this context. One that this process was told to ignore stays ignored."""
    with ExitStack() as undo:
        for number in SIGNALS:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, partial(_on_main_thread, handler)))
        undo.callback(gil.restore_main_thread)  # no other may set a handler
        yield


def _on_main_thread(handler: Callable[[int, Any], None], number: int, frame: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        handler(number, frame)
    else:  # one that holds the GIL, where an exception would pass for that of a tool
        gil.restore_main_thread()
        signal.raise_signal(number)


def stop_at_once(number: int, frame: Any) -> None:
    """A signal handler for when there is nothing to save."""
    raise StoppedAtOnce(number)


class StopRequest:
    """A signal handler that only takes note. A second Ctrl-C gives up on saving."""

    def __init__(self) -> None:
        self.number = 0

    def __call__(self, number: int, frame: Any) -> None:
        if self.number and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = self.number or number

    def interruption(self) -> Interrupted | None:
        """The exception to stop with, if a signal has come."""
        return Interrupted(self.number) if self.number else None

    def honour(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if interruption := self.interruption():
            raise interruption
