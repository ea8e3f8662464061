"""Makes, resets and closes the user's environments: subclasses of `Environment`, and classes in TRL's form."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gspo_trainer.data.columns import BadRow, Row, find_column, missing_column, required_cell
from gspo_trainer.environments.interface import Environment, Turn
from gspo_trainer.environments.threads import BackgroundLoop, Outcome, UserThread
from gspo_trainer.environments.tools import Function, schemas_of, shown_by
from gspo_trainer.errors import EpisodeFailed, UserError
from gspo_trainer.pictures import opened
from gspo_trainer.rewards.calls import Broken, as_float, plain_result
from gspo_trainer.types import Routine
from gspo_trainer.user_code import Binder, find_callable

CHOOSING_COLUMN = "environment"
NOT_TOOLS = ("reset", "get_reward")
SECONDS_TO_CLOSE_AFTER_A_SIGNAL = 5


class Environments:
    """What `environment` names: a factory, or a dict of them from which each row's `environment` column chooses."""

    def __init__(self, name: str, plain_tools: Sequence[Function], loop: BackgroundLoop, seconds: float) -> None:
        found = find_callable(name, "environment", or_else=Mapping)
        self._is_chosen_by_row = isinstance(found, Mapping)
        makers = found if self._is_chosen_by_row else {name: found}
        self.factories = {key: Factory(make, key, plain_tools, loop, seconds) for key, make in makers.items()}
        self._closings: list[Future[Outcome]] = []

    def factory_for(self, row: Row) -> Factory:
        """Raises `BadRow` if the row names none."""
        if not self._is_chosen_by_row:
            return next(iter(self.factories.values()))
        key = required_cell(row, CHOOSING_COLUMN, "the data: that column chooses among the environments")
        if not isinstance(key, str) or key not in self.factories:
            raise BadRow(f"there is no environment {key!r:.60}. The environments are {', '.join(self.factories)}.")
        return self.factories[key]

    def open(self, row: Row, seed: int) -> Routine[tuple[Instance, dict[str, Any]]]:
        """An instance that has been reset for the row, and what it shows. No other user code may run meanwhile."""
        factory = self.factory_for(row)
        with _seeded(seed):
            instance = yield from factory.take()
        if self._is_chosen_by_row:
            row = {name: value for name, value in row.items() if name != CHOOSING_COLUMN}
        with _seeded(seed + 1):  # anew, because an instance that is used again drew nothing above
            text = yield from instance.reset(factory.arguments.of(row))
        return instance, text

    def put_away(self) -> None:
        """End the use of every instance that has been opened. It does not wait for their `close`."""
        for factory in self.factories.values():
            self._closings += factory.put_away()

    def closed(self) -> Routine[None]:
        """Wait until those that were put away have closed."""
        yield from self._closings
        closings, self._closings = self._closings, []
        for closing in closings:
            closing.result().required("The environment's close")

    def end_idle_threads(self) -> None:
        """Drop the instances that were kept."""
        for factory in self.factories.values():
            while factory.idle:
                factory.idle.pop().thread.stop()

    def close(self) -> None:
        """End all threads. A `close` is still under way only after a signal, and the run has saved by now."""
        self.end_idle_threads()
        wait(self._closings, SECONDS_TO_CLOSE_AFTER_A_SIGNAL)


class Factory:
    """One class or factory. It is tried once at start-up, to learn what its instances ask for and offer."""

    def __init__(
        self, make: Callable[[], Any], name: str, plain_tools: Sequence[Function], loop: BackgroundLoop, seconds: float
    ) -> None:
        self._make = make
        title = name.rpartition(":")[2]
        self._caller = f"Making the environment '{title}'"
        self._loop = loop
        self._seconds = seconds
        self.idle: list[Instance] = []
        thread = UserThread(loop)
        sample = Instance(thread.call(make, seconds).result().required(self._caller), thread, seconds)
        self._in_use = [sample]
        for closing in self.put_away():
            closing.result().required("The environment's close")
        if not callable(getattr(sample.value, "reset", None)):
            raise UserError(f"The environment '{title}' has no reset method, and is no gspo_trainer.Environment.")
        if not sample.talks and "step" in dir(sample.value) and not inspect.getdoc(sample.value.step):
            raise UserError(f"The environment '{title}' has a step method, so make it a gspo_trainer.Environment.")
        if sample.talks and hasattr(sample.value, "get_reward"):
            raise UserError(f"The environment '{title}' gives its reward in each step's Turn, so drop get_reward.")
        self.gives_reward = sample.talks or hasattr(sample.value, "get_reward")
        self.arguments = Arguments(sample.value.reset, f"the environment's {type(sample.value).__name__}.reset")
        self.schemas = schemas_of([*plain_tools, *sample.tools])

    def take(self) -> Routine[Instance]:
        """An instance that no other episode is using."""
        if self.idle:
            instance = self.idle.pop()
        else:
            thread = UserThread(self._loop)
            outcome = yield from thread.run(self._make, self._seconds)
            instance = Instance(outcome.required(self._caller), thread, self._seconds)
        self._in_use.append(instance)
        return instance

    def put_away(self) -> list[Future[Outcome]]:
        """Start to close each `Environment` in use. Those in TRL's form have no clean-up, and are kept to be reset."""
        closings = []
        in_use, self._in_use = self._in_use, []
        for instance in in_use:
            if instance.talks or instance.thread.may_be_stuck:
                # To TRL, a method called `close` is a tool like any other.
                close = instance.value.close if instance.talks else lambda: None
                closings.append(instance.thread.call(close, self._seconds))
                instance.thread.stop()
            else:
                self.idle.append(instance)
        return closings


@dataclass(frozen=True)
class Instance:
    """The user's object, with the thread that all its methods run on."""

    value: Any
    thread: UserThread
    seconds: float  # for one call

    @property
    def talks(self) -> bool:
        """Whether it answers the model's replies, where one in TRL's form offers tools."""
        return isinstance(self.value, Environment)

    @property
    def tools(self) -> list[Function]:
        """As in TRL, its public methods in alphabetical order."""
        if self.talks:
            return []
        names = [name for name, _ in inspect.getmembers(type(self.value), inspect.isroutine)]
        return [getattr(self.value, name) for name in names if not name.startswith("_") and name not in NOT_TOOLS]

    def reset(self, arguments: dict[str, Any]) -> Routine[dict[str, Any]]:
        """What joins the prompt, as the fields of a message."""
        text = yield from self._call("reset", **arguments)
        if shown := shown_by(text, self._name_of("reset")):
            return shown
        if isinstance(text, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in text):
            text = "".join(part["text"] for part in text)
        if not isinstance(text, str | None):
            raise EpisodeFailed(f"{self._name_of('reset')} returned {text!r:.80}. It must return text, images or None.")
        return {"content": text or ""}

    def step(self, reply: str) -> Routine[Turn]:
        """Its answer to the model's reply, with a float for the reward and a message's fields for the text."""
        turn = yield from self._call("step", reply)
        reward = as_float(turn.reward) if isinstance(turn, Turn) else None
        shown = None
        if reward is not None and math.isfinite(reward):
            shown = {"content": turn.text} if isinstance(turn.text, str) else shown_by(turn.text, self._name_of("step"))
        if reward is None or shown is None:
            raise EpisodeFailed(
                f"{self._name_of('step')} returned {turn!r:.200}. "
                "It must return a gspo_trainer.Turn, with text and a finite reward."
            )
        return Turn(shown, reward, bool(turn.done))

    def final_reward(self) -> Routine[Any]:
        """What `get_reward` gives, if there is such a method."""
        if not hasattr(self.value, "get_reward"):
            return None
        had_a_late_tool = self.thread.may_be_stuck
        try:
            return plain_result((yield from self._call("get_reward")))
        except EpisodeFailed:
            if had_a_late_tool:  # which may still hold the instance's thread, or a lock
                return Broken("get_reward failed after one of the environment's tools had run late")
            raise

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Routine[Any]:
        function = partial(getattr(self.value, method), *args, **kwargs)
        outcome = yield from self.thread.run(function, self.seconds)
        return outcome.required(self._name_of(method))

    def _name_of(self, method: str) -> str:
        return f"The environment's {type(self.value).__name__}.{method}"


class Arguments(Binder):
    """What a `reset` or an agent asks for by name: any of `fields`, which the trainer supplies, or else columns."""

    def __init__(self, function: Callable[..., Any], owner: str, fields: Collection[str] = ()) -> None:
        super().__init__(function)
        self._owner = owner
        self._fields = fields

    def check_row(self, row: Row) -> None:
        """Raise `BadRow` if the row lacks a column that the function needs."""
        for name in self.missing(self._fields):
            if find_column(name, row) is None:
                advice = f" It can also ask for {', '.join(self._fields)}." if self._fields else ""
                raise BadRow(f"{self._owner} asks for '{name}', but there is {missing_column(name, row)}{advice}")

    def of(self, row: Row, **fields: Any) -> dict[str, Any]:
        """The keyword arguments for a call. They are copies, because the episodes of a group share the row."""
        named = {name: row[column] for name in self.parameters if (column := find_column(name, row))}
        return deepcopy(opened(self.bind(row | named | fields)))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of `random` and NumPy for the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
