"""Makes, resets and closes the user's environments: subclasses of `Environment`, and classes in TRL's form."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gspo_trainer.data.columns import BadRow, Row, find_column, missing_column, required_cell
from gspo_trainer.environments.interface import Environment, Turn
from gspo_trainer.environments.slots import calls
from gspo_trainer.environments.threads import BackgroundLoop, Outcome, UserThread
from gspo_trainer.environments.tools import Function, schemas_of, shown_by
from gspo_trainer.errors import EpisodeFailed, UserError, Warn
from gspo_trainer.pictures import opened
from gspo_trainer.rewards.calls import Broken, plain_result
from gspo_trainer.types import Routine
from gspo_trainer.user_code import Binder, find_callable

CHOOSING_COLUMN = "environment"
SEEDS = 2**31  # any library takes one below this
NOT_TOOLS = ("reset", "get_reward")
SECONDS_TO_CLOSE_AFTER_A_SIGNAL = 5


class Environments:
    """What `environment` names: a factory, or a dict of them from which each row's `environment` column chooses."""

    def __init__(
        self, name: str, args: Row, plain_tools: Sequence[Function], loop: BackgroundLoop, seconds: float, warn: Warn
    ) -> None:
        found = find_callable(name, "environment", or_else=Mapping)
        self._is_chosen_by_row = isinstance(found, Mapping)
        makers = found if self._is_chosen_by_row else {name: found}
        self.factories = {
            key: Factory(partial(make, **args), key, plain_tools, loop, seconds) for key, make in makers.items()
        }
        self._closings: list[Future[Outcome]] = []
        self._warn: Warn | None = warn

    def factory_for(self, row: Row) -> Factory:
        """Raises `BadRow` if the row names none."""
        if not self._is_chosen_by_row:
            return next(iter(self.factories.values()))
        key = required_cell(row, CHOOSING_COLUMN, "the data: that column chooses among the environments")
        if not isinstance(key, str) or key not in self.factories:
            raise BadRow(f"there is no environment {key!r:.60}. The environments are {', '.join(self.factories)}.")
        return self.factories[key]

    def open(self, row: Row, seed: int) -> Routine[tuple[Instance, dict[str, Any]]]:
        """An instance that has been reset for the row, and what it shows.

        Resets run side by side, unless they draw from the global generators. Those are seeded for one at a time.
        """
        factory = self.factory_for(row)
        if self._is_chosen_by_row:
            row = {name: value for name, value in row.items() if name != CHOOSING_COLUMN}
        is_suspect = False
        while True:
            if (factory.draws or is_suspect) and (alone := (yield from factory.open_alone(row, seed, is_suspect))):
                return alone
            before = _generators()
            instance, shown = yield from factory.open(row, seed)
            if _generators() == before:
                return instance, shown
            is_suspect = True
            yield from self.release(instance)

    def release(self, instance: Instance) -> Routine[None]:
        """End the use of one instance, and wait until it has closed."""
        for factory in self.factories.values():
            for closing in factory.put_away([instance]):
                self._closings.append(closing)
                yield closing

    def put_away(self) -> None:
        """End the use of every instance that has been opened. It does not wait for their `close`."""
        for factory in self.factories.values():
            self._closings += factory.put_away()

    def closed(self) -> Routine[None]:
        """Wait until those that were put away have closed. Their episodes are over, so a failure only warns, once."""
        yield from self._closings
        closings, self._closings = self._closings, []
        for closing in closings:
            try:
                closing.result().required("The environment's close")
            except EpisodeFailed as error:
                if self._warn:
                    self._warn(str(error))
                self._warn = None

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
        self.draws = True  # whether its resets use the global generators, as far as is known
        self._in_use = {id(sample): sample}
        for closing in self.put_away():
            closing.result().required("The environment's close")
        if not callable(getattr(sample.value, "reset", None)):
            raise UserError(f"The environment '{title}' has no reset method, and is no gspo_trainer.Environment.")
        if not sample.talks and "step" in dir(sample.value) and not inspect.getdoc(sample.value.step):
            raise UserError(f"The environment '{title}' has a step method, so make it a gspo_trainer.Environment.")
        if sample.talks and hasattr(sample.value, "get_reward"):
            raise UserError(f"The environment '{title}' gives its reward in each step's Turn, so drop get_reward.")
        self.gives_reward = sample.talks or hasattr(sample.value, "get_reward")
        self.arguments = Arguments(
            sample.value.reset, f"the environment's {type(sample.value).__name__}.reset", ["seed"]
        )
        self.schemas = schemas_of([*plain_tools, *sample.tools])

    def open(self, row: Row, seed: int, is_alone: bool = False) -> Routine[tuple[Instance, dict[str, Any]]]:
        """Reset an instance that no other episode is using. If that fails, it is closed."""
        if self.idle:
            instance = self.idle.pop()
        else:
            thread = UserThread(self._loop)
            try:
                outcome = yield from thread.run(self._make, self._seconds, is_alone)
                instance = Instance(outcome.required(self._caller), thread, self._seconds)
            except BaseException:
                thread.stop()
                raise
        self._in_use[id(instance)] = instance
        if is_alone:
            self.draws = _generators() != _seeded(seed)
            seeded = _seeded(seed + 1)  # anew, because an instance that is used again drew nothing above
        try:
            shown = yield from instance.reset(self.arguments.of(row, {"seed": seed % SEEDS}), is_alone)
        except EpisodeFailed:
            instance.has_failed = True
            yield from self.put_away([instance])
            raise
        if is_alone:
            self.draws |= _generators() != seeded
        return instance, shown

    def open_alone(self, row: Row, seed: int, must: bool) -> Routine[tuple[Instance, dict[str, Any]] | None]:
        """`open` with the global generators seeded, while no other call runs. None if that has proved needless."""
        turn = calls.turns.ask()
        try:
            yield turn
            if not (self.draws or must):
                return None
            calls.pause = pause = Future[None]()
            python_state, numpy_state = random.getstate(), np.random.get_state()
            try:
                yield from list(calls.under_way)
                _seeded(seed)
                return (yield from self.open(row, seed, is_alone=True))
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)
                calls.pause = None
                pause.set_result(None)
        finally:
            calls.turns.release(turn)

    def put_away(self, instances: Sequence[Instance] | None = None) -> list[Future[Outcome]]:
        """Start to close each `Environment` in use. Those in TRL's form have no clean-up, and are kept to be reset."""
        closings = []
        for instance in list(self._in_use.values()) if instances is None else instances:
            if not self._in_use.pop(id(instance), None):
                continue
            if instance.talks or instance.has_failed or instance.thread.may_be_stuck:
                # To TRL, a method called `close` is a tool like any other.
                close = instance.value.close if instance.talks else lambda: None
                closings.append(instance.thread.call(close, self._seconds))
                instance.thread.stop()
            else:
                self.idle.append(instance)
        return closings


@dataclass
class Instance:
    """The user's object, with the thread that all its methods run on."""

    value: Any
    thread: UserThread
    seconds: float  # for one call
    has_failed: bool = False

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

    def reset(self, arguments: dict[str, Any], is_alone: bool) -> Routine[dict[str, Any]]:
        """What joins the prompt, as the fields of a message."""
        outcome = yield from self.thread.run(partial(self.value.reset, **arguments), self.seconds, is_alone)
        text = outcome.required(self._name_of("reset"))
        if shown := shown_by(text, self._name_of("reset")):
            return shown
        if isinstance(text, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in text):
            text = "".join(part["text"] for part in text)
        if not isinstance(text, str | None):
            raise EpisodeFailed(f"{self._name_of('reset')} returned {text!r:.80}. It must return text, images or None.")
        return {"content": text or ""}

    def step(self, reply: str) -> Routine[Turn]:
        """Its answer to the model's reply, with a plain reward, and a message's fields for the text."""
        turn = yield from self._call("step", reply)
        reward = plain_result(turn.reward) if isinstance(turn, Turn) else None
        score = reward["score"] if isinstance(reward, dict) else reward
        shown = None
        if isinstance(score, float) and math.isfinite(score):
            shown = {"content": turn.text} if isinstance(turn.text, str) else shown_by(turn.text, self._name_of("step"))
        if shown is None:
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

    def _call(self, method: str, *args: Any) -> Routine[Any]:
        outcome = yield from self.thread.run(partial(getattr(self.value, method), *args), self.seconds)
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

    def of(self, row: Row, unless_columns: Row | None = None, **fields: Any) -> dict[str, Any]:
        """The keyword arguments for a call. They are copies, because the episodes of a group share the row.

        `unless_columns` go only to a function that names them, and give way to columns of those names.
        """
        named = {name: value for name, value in (unless_columns or {}).items() if name in self.parameters}
        named |= {name: row[column] for name in self.parameters if (column := find_column(name, row))}
        return deepcopy(opened(self.bind(row | named | fields)))


def _generators() -> tuple[Any, ...]:
    """The state of the global generators of `random` and NumPy."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _seeded(seed: int) -> tuple[Any, ...]:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return _generators()
