"""The captures that a model keeps from one call to the next."""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from torch import Tensor

from ..capture.function import Function

_MOST_FOR_ONE_NAME = 16  # ways of calling it, and functions that have been assigned in turn
_CAPTURING = threading.RLock()  # a capture saves and restores the attributes of the user's module


class Captured(NamedTuple):
    function: Function
    takes: tuple[str, ...]  # the fields of `Inputs` that it gets, in order


class Captures:
    """By the function's name and how it is called. Each is checked against the function whenever it is reused."""

    def __init__(self, kept: dict[tuple[str, Hashable], Captured] | None = None) -> None:
        self._kept = dict(kept or {})

    def copy(self) -> "Captures":
        return Captures(self._kept)

    def latest_first(self) -> Iterator[Captured]:
        return reversed(list(self._kept.values()))

    def find(self, name: str, way: Hashable, capture: Callable[[], Captured]) -> Captured:
        """The capture of `name` that was made for `way`, if it still stands, or else a new one."""
        with _CAPTURING:
            found = self._kept.pop((name, way), None)
            if found is None or not _still_stands(found.function):
                found = capture()
                for key in [key for key in self._kept if key[0] == name][: 1 - _MOST_FOR_ONE_NAME]:
                    del self._kept[key]
            self._kept[name, way] = found
            return found


def _still_stands(function: Function) -> bool:
    """A matrix has no Python attributes that could have changed."""
    return function.is_current() if isinstance(function.target.source, Tensor) else function.is_unchanged()
