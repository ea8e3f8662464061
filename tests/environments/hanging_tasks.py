"""Tools and environments that do not return in time."""

import os
import re
import signal
import threading

from gspo_trainer import Environment, Turn

EVENTS = []
DOORS = []  # for each that is reset: whether it is slow, and its reward
RELEASE = threading.Event()
LOCK = threading.Lock()


def calculate(expression: str) -> str:
    """Work something out.

    Args:
        expression: In Python.
    """
    with LOCK:
        return eval(expression, {"re": re, "spin": spin})


async def calculate_async(expression: str) -> str:
    """Work something out.

    Args:
        expression: In Python.
    """
    return calculate(expression)


def spin():
    while not RELEASE.is_set():
        pass


class Door:
    """In TRL's form. Its tool takes effect once before it waits, and once after."""

    def reset(self):
        self.is_slow, self.reward = DOORS.pop(0)
        self.earned, self.is_open = 0, False
        self.ended = threading.Event()

    def push(self) -> str:
        """Open it."""
        try:
            self.earned = self.reward
            if self.is_slow:
                RELEASE.wait(60)
            self.is_open = True
        finally:
            self.ended.set()
        return "open"

    def get_reward(self):
        return {"score": float(self.earned), "pushed": 1}


class Signalling(Environment):
    """Once `AFTER` instances have closed, it sends `SIGNAL` from the method `PLACE`, and then hangs."""

    def __init__(self):
        self.lock = threading.Lock()
        self.events = EVENTS  # one that is still closing must not write to the next test's

    def step(self, reply):
        with self.lock:
            if self.signals("step"):
                RELEASE.wait(60)
            if self.signals("power"):
                EVENTS.append(9**9**9 > 0)
        return Turn(reward=len(reply) % 2, done=True)

    def close(self):
        with self.lock:
            if self.signals("close"):
                RELEASE.wait(60)
            self.events.append("closed")

    def signals(self, place):
        with LOCK:
            is_due = os.environ["PLACE"] == place and EVENTS.count("closed") >= int(os.environ["AFTER"])
            if not is_due or "signalled" in EVENTS:
                return False
            EVENTS.append("signalled")
        os.kill(os.getpid(), signal.Signals[os.environ["SIGNAL"]])
        return True


class Greedy(Environment):
    """After its reset, no thread can start."""

    def reset(self):
        threading.stack_size(1 << 60)

    def step(self, reply):
        return Turn(done=True)

    def close(self):
        EVENTS.append("closed")
