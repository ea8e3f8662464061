"""Lets a program and its tests use each other's functions and objects, though each has a process of its own.

A `Link` asks and answers requests, a `Remote` stands for an object at the other end, and a `Channel` carries values.
Each message is a line of JSON: nothing is unpickled. SandboxFusion gets this file, so it needs no installed package.
"""

import builtins
import copy
import io
import itertools
import json
import sys
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, ItemsView, Iterable, KeysView
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache, partialmethod
from importlib import import_module
from types import CoroutineType, GeneratorType, ModuleType
from typing import Any

SCALARS = {type(None), bool, int, float, str}
SEQUENCES = (tuple, frozenset, bytes)
REBUILT = (complex, Fraction, Decimal, range, slice, date, datetime, time, timedelta, timezone)
MUTABLE = (Counter, OrderedDict, dict, list, set, deque, bytearray)
KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*SEQUENCES, *REBUILT, *MUTABLE)}
CONSTANTS = (NotImplemented, ..., type(None), bool, int, float, str, object, *KINDS.values())
SMALL = 1 << 63  # a larger number is sent in hex, because decimal digits take quadratic time


def _special(names: str) -> set[str]:
    return {f"__{name}__" for name in names.split()}


# With these, a program could agree with whatever the tests expect. So they are done on its object's plain data.
COMPARISONS = _special("eq ne lt le gt ge sub rsub")
# The same, except on an instance of a class that the tests name, where they are what is being tested.
OPERATORS = _special("contains add radd iadd mul rmul truediv floordiv mod pow matmul and or xor")
PREDICATES = {name for name in dir(str) + dir(set) + dir(float) if name.startswith("is") or "difference" in name}
PREDICATES |= {"startswith", "endswith", "count", "find", "index", "all", "any", "equals"}
SPECIAL = COMPARISONS | OPERATORS | _special("call bool len iter next reversed getitem setitem delitem enter exit")
SPECIAL |= _special("str repr format int float index neg abs instancecheck subclasscheck")
BASES: tuple[type, ...] = (*MUTABLE, *SEQUENCES, int, float, str, GeneratorType, CoroutineType)
# Attributes that lead to frames and globals, and so to the expected values.
HIDDEN = ("_", "gi_", "cr_", "ag_", "tb_", "format")


class Link:
    """One end. While it waits for an answer, it answers the other end's requests. `actions` adds to those."""

    def __init__(self, stream: io.BufferedIOBase, is_tests: bool, actions: dict[str, Callable[..., Any]]) -> None:
        self._channel = Channel(stream, int(is_tests), self._describe, self._resolve)
        self._actions: dict[str, Callable[..., Any]] = {"get": getattr, "set": setattr, "plain": _plain, **actions}
        self._actions["deepcopy"] = copy.deepcopy
        self._actions["await"] = lambda coroutine: _event_loop().run_until_complete(coroutine)
        self._lent: dict[int, Any] = {}
        self._lock = threading.RLock()
        self.is_tests = is_tests
        self.printed = io.StringIO()  # goes to the other end's standard output, with the next answer
        self.last_error: BaseException | None = None
        self.fault: BaseException | None = None  # why the other end is of no more use

    def ask(self, *request: Any) -> Any:
        """The other end's answer. What it raises is raised here."""
        try:
            with self._lock:
                self._channel.send(request)
                has_raised, answer, printed = self.serve()
            sys.stdout.write(printed)
            if not has_raised:
                return answer
            self.last_error = _exception(*answer)
        except Exception as error:  # it has died, or it sent nonsense
            self.last_error = self.fault = error
        if isinstance(self.last_error, StopIteration) and request[0] != "__next__":
            self.last_error = RuntimeError()  # or it would end a loop over the tests as if all were well
        raise self.last_error

    def serve(self) -> tuple[Any, ...]:
        """Answer requests until an answer comes, and return that. Raises `EOFError` if the other end has gone."""
        while isinstance((message := self._channel.receive())[0], str):
            try:
                message = False, self._do(*message)
            except BaseException as error:
                message = True, (type(error), error.args, str(error), *vars(error).items())
            self._channel.send((*message, self.printed.getvalue()))
            self.printed.truncate(self.printed.seek(0))
        return message

    def _do(self, action: str, target: Any, *arguments: Any) -> Any:
        if self.is_tests:
            is_hidden = action in ("get", "set") and (type(arguments[0]) is not str or arguments[0].startswith(HIDDEN))
            if is_hidden or type(action) is not str or id(target) not in self._lent or isinstance(target, ModuleType):
                raise AttributeError("the program may only use what the tests give it")
        if action in SPECIAL:
            return getattr(type(target), action)(target, *arguments[0], **dict(arguments[1:]))
        return self._actions[action](target, *arguments)

    def _describe(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = tuple(base for base in value.__bases__ if issubclass(base, BaseException))
            return "exception", value.__module__, value.__name__, bases
        self._lent[id(value)] = value
        hashed = None
        with suppress(Exception):
            hashed = hash(value)
        kind: type = type(value)
        return "object", hashed, *_outline(kind)

    def _resolve(self, kind: str, *description: Any) -> Any:
        if kind == "exception":
            return _exception_class(*description)
        if description[2] == "coroutine":
            coroutine: Any = _awaited(lambda: self.ask("await", coroutine))
            return coroutine
        remote = _remote_class(*description[1:])()
        vars(remote).update(_link_=self, _hash_=description[0], _is_trusted_=not self.is_tests, _is_class_=False)
        return remote


class Remote:
    """Stands for an object that stays in the other process."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        value = self._link_.ask("get", self, name)
        if name in PREDICATES and callable(value) and not self._is_trusted_:
            return getattr(self._link_.ask("plain", self), name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._link_.ask("set", self, name, value)

    def __deepcopy__(self, _: Any) -> Any:
        return _trusted_if(self._is_trusted_, self._link_.ask("deepcopy", self))

    def _forward_(self, name: str, /, *arguments: Any, **named: Any) -> Any:
        could_cheat = self._link_.is_tests and (name in COMPARISONS or (name in OPERATORS and not self._is_trusted_))
        if could_cheat and not isinstance(arguments[0], Remote):
            plain = self._link_.ask("plain", self)
            if plain is None:
                return arguments[0] in (each for each in self.__iter__()) if name == "__contains__" else NotImplemented
            return getattr(plain, name)(*arguments) if hasattr(plain, name) else NotImplemented
        result = self._link_.ask(name, self, arguments, *named.items())
        return _trusted_if(self._is_class_ or (self._is_trusted_ and name in OPERATORS | COMPARISONS), result)


class Channel:
    """One end of the connection. A value that is not plain data is sent as whatever `describe` makes of it.

    Such objects and mutable containers have a number, so they keep their identity. For as long as both ends hold a
    container, each message carries its changes. One end counts from 0 and the other from 1.
    """

    def __init__(
        self, stream: io.BufferedIOBase, first: int, describe: Callable[[Any], Any], resolve: Callable[..., Any]
    ):
        self._stream = stream
        self._describe = describe
        self._resolve = resolve
        self._unused = itertools.count(first, 2)
        self._objects: dict[int, Any] = dict(enumerate(CONSTANTS, -len(CONSTANTS)))
        self._numbers = {id(each): number for number, each in self._objects.items()}
        self._contents: dict[int, str] = {}  # of each container, as the other end knows them
        self._unsent: list[int] = []

    def send(self, value: Any) -> None:
        """Write a value."""
        self._unsent = list(self._contents)
        data, changes = self._encoded(value), []
        for number in self._unsent:  # which grows with the containers found inside
            contents = self._contents_of(number)
            if contents != self._contents.get(number):
                self._contents[number] = contents
                changes.append((number, contents))
        released = []
        for number in self._unsent:
            if sys.getrefcount(self._objects[number]) == 2:  # this table's reference, and the argument
                self._forget(number)
                released.append(number)
        self._stream.write(json.dumps([data, changes, released]).encode() + b"\n")
        self._stream.flush()

    def receive(self) -> Any:
        """Read a value. Raises `EOFError` if the other end has gone."""
        line = self._stream.readline()
        if not line:
            raise EOFError
        data, changes, released = json.loads(line.decode())
        value = self._decoded(data)
        for number, contents in changes:
            _refill(self._objects[number], [self._decoded(each) for each in json.loads(contents)])
            self._contents[number] = self._contents_of(number)
        for number in released:
            self._forget(number)
        return value

    def _remember(self, number: int, value: Any) -> int:
        self._objects[number], self._numbers[id(value)] = value, number
        return number

    def _forget(self, number: int) -> None:
        del self._contents[number], self._numbers[id(self._objects.pop(number))]

    def _contents_of(self, number: int) -> str:
        items = self._objects[number]
        if isinstance(items, dict):
            items = itertools.chain.from_iterable(items.items())
        return json.dumps(self._all_encoded(items.ravel().tolist() if hasattr(items, "ravel") else items))

    def _all_encoded(self, items: Iterable[Any]) -> list[Any]:
        items = list(items)
        return items if SCALARS.issuperset(map(type, items)) else list(map(self._encoded, items))

    def _encoded(self, value: Any) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if kind in SCALARS:
            return ["int", hex(value)] if kind is int and abs(value) > SMALL else value
        if id(value) in self._numbers:
            return ["known", self._numbers[id(value)]]
        if kind in SEQUENCES:
            return [kind.__name__, *self._all_encoded(value)]
        if kind in REBUILT:
            arguments = value.__getnewargs__() if kind is complex else value.__reduce__()[1]
            return [kind.__name__, *self._all_encoded(arguments)]
        if numpy and isinstance(value, numpy.number | numpy.bool_):
            return self._encoded(value.item())
        number = self._remember(next(self._unused), value)
        empty: tuple[Any, ...]
        if kind in MUTABLE:
            empty = (kind, (), value.maxlen) if kind is deque else (kind,)
        elif numpy and kind is numpy.ndarray and value.dtype.kind in "biufcU":
            empty = (None, value.shape, value.dtype.str)
        else:
            return ["object", number, *self._all_encoded(self._describe(value))]
        self._unsent.append(number)
        return ["container", number, *self._all_encoded(empty)]

    def _decoded(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        name, *parts = data[0], *map(self._decoded, data[1:])
        if name == "int":
            return int(parts[0], 16)
        if name == "known":
            return self._objects[parts[0]]
        if name in KINDS:
            return KINDS[name](parts) if KINDS[name] in SEQUENCES else KINDS[name](*parts)
        number, kind, *arguments = parts
        if name == "object":
            value = self._resolve(kind, *arguments)
        else:
            value = KINDS[kind.__name__](*arguments) if kind else import_module("numpy").zeros(*arguments)
        self._remember(number, value)
        return value


def _trusted_if(condition: bool, value: Any) -> Any:
    if condition and isinstance(value, Remote):
        vars(value)["_is_trusted_"] = True
    return value


async def _awaited(result: Callable[[], Any]) -> Any:
    return result()


@cache
def _outline(kind: type) -> tuple[str, str, str]:
    """Its name, the plain type that it extends, and its special methods."""
    base = next((each for each in BASES if issubclass(kind, each)), object)
    methods = SPECIAL.intersection(name for each in kind.__mro__ for name in vars(each))
    return kind.__name__, base.__name__, " ".join(methods)


@cache
def _remote_class(name: str, base: str, methods: str) -> type:
    members: dict[str, Any] = {each: partialmethod(Remote._forward_, each) for each in SPECIAL & set(methods.split())}
    members["__class__"] = next((each for each in BASES if each.__name__ == base), Remote)  # for `isinstance`
    return type(name, (Remote,), members | {"__hash__": lambda self: self._hash_})


def _plain(value: Any) -> Any:
    """What an instance of a subclass holds, such as a named tuple. None for any other object."""
    if isinstance(value, KeysView | ItemsView):
        return set(value)
    if isinstance(value, str):
        return str.__str__(value)
    return next((kind(value) for kind in BASES[:-2] if isinstance(value, kind)), None)


def _exception_class(module: str, name: str, bases: tuple[type, ...]) -> type:
    """A library's own if this end has imported it, and otherwise a likeness."""
    kind = vars(sys.modules.get(module, builtins)).get(name)
    if isinstance(kind, type) and issubclass(kind, BaseException) and kind.__module__ == module:
        return kind
    if not bases or not all(issubclass(base, BaseException) for base in bases):
        raise TypeError(name)
    return type(name, bases, {"__str__": lambda self: vars(self).get("_text_", "")})


def _exception(kind: Any, arguments: tuple[Any, ...], text: str, *attributes: tuple[str, Any]) -> BaseException:
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise TypeError(kind)
    error = kind(*arguments) if kind.__module__ == "builtins" else kind.__new__(kind, *arguments)
    vars(error).update(attributes, _text_=text)
    return error


@cache
def _event_loop() -> Any:
    return import_module("asyncio").new_event_loop()


def _refill(container: Any, items: list[Any]) -> None:
    if type(container) not in MUTABLE:
        import_module("numpy").put(container, range(len(items)), items)
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
