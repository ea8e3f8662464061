"""The only form in which values pass between a program and its tests: a line of JSON. Nothing is unpickled."""

import itertools
import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from typing import Any, BinaryIO

SCALARS = {type(None), bool, int, float, str}
SEQUENCES = (tuple, frozenset, bytes)
REBUILT = (complex, Fraction, Decimal, range, slice, date, datetime, time, timedelta, timezone)
MUTABLE = (Counter, OrderedDict, dict, list, set, deque, bytearray)
KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*SEQUENCES, *REBUILT, *MUTABLE)}
CONSTANTS = (NotImplemented, ..., type(None), bool, int, float, str, object, *KINDS.values())
SMALL = 1 << 63  # a larger number is sent in hex, because decimal digits take quadratic time


class Channel:
    """One end of the connection. A value that is not plain data is sent as whatever `describe` makes of it.

    Such objects and mutable containers have a number, so they keep their identity. For as long as both ends hold a
    container, each message carries its changes. One end counts from 0 and the other from 1.
    """

    def __init__(self, stream: BinaryIO, first: int, describe: Callable[[Any], Any], resolve: Callable[..., Any]):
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
            return [
                kind.__name__,
                *self._all_encoded(value.__getnewargs__() if kind is complex else value.__reduce__()[1]),
            ]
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
