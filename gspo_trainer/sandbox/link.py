"""Lets a program and its tests use each other's functions and objects, though each has a process of its own."""

import builtins
import copy
import io
import sys
import threading
from collections.abc import Callable, ItemsView, KeysView
from contextlib import suppress
from functools import cache, partialmethod
from importlib import import_module
from types import CoroutineType, GeneratorType, ModuleType
from typing import Any, BinaryIO

from gspo_trainer.sandbox.plain import MUTABLE, SEQUENCES, Channel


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


def _trusted_if(condition: bool, value: Any) -> Any:
    if condition and isinstance(value, Remote):
        vars(value)["_is_trusted_"] = True
    return value


class Link:
    """One end. While it waits for an answer, it answers the other end's requests. `actions` adds to those."""

    def __init__(self, stream: BinaryIO, is_tests: bool, actions: dict[str, Callable[..., Any]]) -> None:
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
