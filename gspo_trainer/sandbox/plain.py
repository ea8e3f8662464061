"""The only form in which values pass between a program and its tests: a line of JSON. Nothing is unpickled."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from decimal import Decimal
from fractions import Fraction
from typing import Any, BinaryIO

COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
SMALL = 1 << 63  # a larger number is sent in hex, because Python limits its decimal digits


class Channel:
    """One end of the connection. A value that is not plain data is sent as whatever `describe` makes of it."""

    def __init__(self, stream: BinaryIO, describe: Callable[[Any], Any], resolve: Callable[[Any], Any]) -> None:
        self._stream = stream
        self._describe = describe
        self._resolve = resolve

    def send(self, value: Any) -> None:
        """Write a value. If it cannot be written, nothing is."""
        self._stream.write(json.dumps(self._encoded(value)).encode() + b"\n")
        self._stream.flush()

    def receive(self) -> Any:
        """Read a value. Raises `EOFError` if the other end has gone."""
        line = self._stream.readline()
        if not line:
            raise EOFError
        return self._decoded(json.loads(line))

    def _encoded(self, value: Any) -> Any:
        if type(value).__module__ == "numpy":
            value = value.tolist()
        if isinstance(value, int) and not -SMALL < value < SMALL:
            return ["int", hex(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", [value.real, value.imag]]
        if isinstance(value, Fraction):
            return ["fraction", self._encoded(value.as_integer_ratio())]
        if isinstance(value, Decimal):
            return ["decimal", str(value)]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, Mapping):
            return ["dict", [[self._encoded(key), self._encoded(item)] for key, item in value.items()]]
        for name, kind in (*COLLECTIONS.items(), ("list", range | MappingView), ("iterator", Iterator)):
            if isinstance(value, kind):
                return [name, list(map(self._encoded, value))]
        return ["object", self._describe(value)]

    def _decoded(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        name, content = data
        if name == "int":
            return int(content, 16)
        if name == "complex":
            return complex(*content)
        if name == "fraction":
            return Fraction(*self._decoded(content))
        if name == "decimal":
            return Decimal(content)
        if name == "bytes":
            return bytes.fromhex(content)
        if name == "dict":
            return {self._decoded(key): self._decoded(item) for key, item in content}
        if name == "object":
            return self._resolve(content)
        items = list(map(self._decoded, content))
        if name == "iterator":
            return iter(items)
        return COLLECTIONS[name](items)
