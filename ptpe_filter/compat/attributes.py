"""Attributes that behave as plain ones, though networks stay out of `__dict__` and some results are found on demand."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar, cast

import numpy as np
from typing_extensions import Self

_Method = TypeVar("_Method", bound=Callable[..., Any])


class _WithDict:
    """Has Python's own `__dict__`, which `Attributes` covers."""


class _CompleteDict:
    """A `__dict__` that first gets every deferred result. It is no `property`, since `Saver` would record that."""

    def __init__(self, complete: Callable[["Attributes"], dict[str, Any]]) -> None:
        self._complete = complete

    def __get__(self, instance: "Attributes | None", owner: type | None = None) -> object:
        return self if instance is None else self._complete(instance)

    def __set__(self, instance: "Attributes", values: dict[str, Any]) -> None:
        values, attributes = dict(values), vars(instance)
        attributes.clear()
        attributes.update(values)


class Attributes(_WithDict):
    """filterpy's `Saver` deep-copies a filter's `__dict__` at each step, and programs read, assign and edit anything.

    So callable objects, such as networks, are held apart, where `Saver` does not copy them. A *deferred* result is
    computed when it or `__dict__` is first read, and is an ordinary attribute from then on.
    """

    __slots__ = ("_attributes", "_deferred", "_networks", "_turn_lock")
    _attributes: dict[str, Any]  # the real `__dict__`
    _deferred: dict[str, Callable[[], np.ndarray]]
    _networks: dict[str, Callable[..., Any]]
    _turn_lock: threading.RLock  # held for a step, and while a deferred result is computed

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_attributes", vars(_WithDict)["__dict__"].__get__(self))
        object.__setattr__(self, "_deferred", {})
        object.__setattr__(self, "_networks", {})
        object.__setattr__(self, "_turn_lock", threading.RLock())
        return self

    def __getattr__(self, name: str) -> Any:
        """Python calls this only for what it does not find in `__dict__`."""
        if name not in Attributes.__slots__:
            if name in self._networks:
                return self._networks[name]
            with self._turn_lock:
                if name in self._deferred:
                    self._attributes[name] = self._deferred[name]()
                    del self._deferred[name]
                if name in self._attributes:  # also if another thread has just put it there
                    return self._attributes[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        self._deferred.pop(name, None)
        is_plain = not callable(value) or isinstance(value, FunctionType | BuiltinFunctionType | np.ufunc)
        if is_plain or hasattr(type(self), name):
            object.__setattr__(self, name, value)
            self._networks.pop(name, None)
        else:
            self._attributes.pop(name, None)
            self._networks[name] = value  # type: ignore[assignment]

    def __delattr__(self, name: str) -> None:
        if self._networks.pop(name, None) is None and self._deferred.pop(name, None) is None:
            object.__delattr__(self, name)

    def _complete(self) -> dict[str, Any]:
        with self._turn_lock:
            for name in list(self._deferred):
                getattr(self, name)
        return self._attributes

    __dict__ = _CompleteDict(_complete)  # type: ignore[assignment]

    def _defer(self, name: str, compute: Callable[[], np.ndarray]) -> None:
        """`compute` must depend on nothing that can change."""
        self._attributes.pop(name, None)
        self._deferred[name] = compute

    @contextmanager
    def _attributes_restored_on_failure(self) -> Iterator[None]:
        saved = [(table, table.copy()) for table in (self._attributes, self._deferred, self._networks)]
        try:
            yield
        except BaseException:
            for table, content in saved:
                table.clear()
                table.update(content)
            raise


def takes_turns(method: _Method) -> _Method:
    """Make calls on one object from several threads run one after another."""

    @functools.wraps(method)
    def in_turn(self: Attributes, /, *args: object, **kwargs: object) -> object:
        with self._turn_lock:
            return method(self, *args, **kwargs)

    return cast(_Method, in_turn)
