"""Lets an update run in the background, on a device that the sampler has first claim to."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from gspo_trainer.runtime.cpu import dismiss_worker_threads

T = TypeVar("T")
SECONDS_TO_END_A_PASS = 30


class _Abandoned(BaseException):
    """The main thread has failed, so nobody waits for the update."""


class DeviceLock:
    """The update works only while the sampler waits for tools or rewards, and gives way between two passes.

    So the waiting starts as early as it can, and a CUDA graph is never recorded beside other work.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._changed = threading.Condition()
        self._background: threading.Thread | None = None
        self._update_has_it = False
        self._is_abandoned = False
        self.sampler_wants_it = False

    def claim(self) -> None:
        """For the sampler: wait for the update's pass to end, and keep the device until `give_up`."""
        with self._changed:
            self.sampler_wants_it = True
            self._changed.wait_for(lambda: not self._update_has_it)

    def give_up(self) -> None:
        """For the sampler, when it has nothing to do."""
        with self._changed:
            if self.sampler_wants_it and self._background:
                dismiss_worker_threads(self._device)
            self.sampler_wants_it = False
            self._changed.notify_all()

    def give_way(self) -> None:
        """For the update, before each pass."""
        if threading.current_thread() is not self._background:
            return
        with self._changed:
            if self.sampler_wants_it:
                dismiss_worker_threads(self._device)
            self._put_down()
            self._changed.wait_for(lambda: not self.sampler_wants_it)
            if self._is_abandoned:
                raise _Abandoned
            self._update_has_it = True

    def start_update(self, update: Callable[[], T]) -> Future[T]:
        """Run the update on another thread. The sampler has the device first."""
        outcome: Future[T] = Future()
        self.claim()
        context = contextvars.copy_context()  # which holds the settings of torch.compile
        self._background = threading.Thread(target=context.run, args=(self._run, update, outcome), daemon=True)
        self._background.start()
        return outcome

    def wait_for_update(self, seconds: float | None = None) -> None:
        """Leave the device to the update until it ends."""
        assert self._background
        self.give_up()
        self._background.join(seconds)

    def abandon_update(self) -> None:
        """End the update after its present pass."""
        self._is_abandoned = True
        self.wait_for_update(SECONDS_TO_END_A_PASS)

    def _run(self, update: Callable[[], T], outcome: Future[T]) -> None:
        try:
            self.give_way()
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)  # each thread has its own
            outcome.set_result(update())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            with self._changed:
                self._put_down()

    def _put_down(self) -> None:
        self._update_has_it = False
        self._changed.notify_all()
