"""SIGTERM, SIGHUP and Ctrl-C. While training they are noted, and acted on where the weights are whole.

Signals also break off a user's code that runs on the main thread and does not return. Imports no torch.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from gspo_trainer.runtime import gil

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Rewards use SIGALRM themselves. A thread sends the first of these, to end a wait. The system sends the second as the
# process computes, because a regular expression that backtracks lets no other thread run.
WAKE_UP, TICK = signal.SIGURG, signal.SIGVTALRM
SECONDS_BETWEEN_CHECKS = 0.5
SECONDS_FOR_THREADS = 5

Reason = Callable[[], BaseException | None]
_reasons: list[Reason] = []  # of the open blocks, the outermost first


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


@contextmanager
def breaking_off(reason: Reason) -> Iterator[None]:
    """Raise whatever `reason` returns inside the block, even in a sleep, and again if the block holds on.

    Only the main thread can be interrupted. On any other, the block runs to its end.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with nullcontext() if _reasons else _checking_often():
        _reasons.append(reason)
        try:
            yield
        finally:
            _reasons.remove(reason)


def exit_despite_stuck_threads(status: int) -> None:
    """Call this as the process ends. Python would wait for ever for a thread that a reward left hanging."""
    if all(thread.daemon or thread is threading.main_thread() for thread in threading.enumerate()):
        return

    def exit_now() -> None:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)

    timer = threading.Timer(SECONDS_FOR_THREADS, exit_now)
    timer.daemon = True
    timer.start()


def _on_main_thread(handler: Callable[[int, Any], None], number: int, frame: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        handler(number, frame)
    else:  # one that holds the GIL, where an exception would pass for that of a tool
        gil.restore_main_thread()
        signal.raise_signal(number)


@contextmanager
def _checking_often() -> Iterator[None]:
    ended = threading.Event()
    main_thread = threading.get_ident()

    def watch() -> None:
        while not ended.wait(SECONDS_BETWEEN_CHECKS):
            if any(reason() for reason in list(_reasons)):
                signal.pthread_kill(main_thread, WAKE_UP)

    gil.restore_main_thread()  # no other may set a handler
    # The handlers stay afterwards, when they do nothing, since a signal may still be on its way.
    signal.signal(WAKE_UP, _raise_if_due)
    signal.signal(TICK, _raise_if_due)
    signal.siginterrupt(TICK, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_BETWEEN_CHECKS, SECONDS_BETWEEN_CHECKS)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        ended.set()


def _raise_if_due(number: int, frame: Any) -> None:
    for reason in _reasons:
        if error := reason():
            raise error
