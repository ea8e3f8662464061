"""SIGTERM, SIGHUP and Ctrl-C. While training they are noted, and acted on where the weights are whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A signal that asks the run to stop, with its number."""

    def __init__(self, number: int, message: str = "Interrupted.") -> None:
        super().__init__(number, message)
        self.number = number
        self.message = message

    def __str__(self) -> str:
        return self.message


@contextmanager
def handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle those signals inside this context. One that this process was told to ignore stays ignored."""
    with ExitStack() as undo:
        for number in SIGNALS:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def stop_at_once(number: int, frame: Any) -> None:
    """A signal handler for when there is nothing to save."""
    raise Interrupted(number)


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
