"""A callback's extra arguments, split into a layout and the leaves that may change from call to call."""

import functools
from collections.abc import Hashable, Iterator
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..capture.signature import parameters_after_state

_NUMBERS = (float, int, np.floating, np.integer)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layout: tuple[Any, ...]
    leaves: list[Any]  # numbers, arrays and opaque objects
    kinds: list[str]  # for each leaf: "f" for floats, "i" for integers, "o" for anything else

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        leaves: list[Any] = []
        kinds: list[str] = []
        parts = tuple([_split(value, leaves, kinds) for value in (*args, *kwargs.values())])
        return cls(args, kwargs, (parts, tuple(kwargs)), leaves, kinds)

    def with_leaves(self, leaves: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        supply, count = iter(leaves), len(self.args)
        values = [_join(part, supply) for part in self.layout[0]]
        return values[:count], dict(zip(self.kwargs, values[count:], strict=True))


def _split(value: Any, leaves: list[Any], kinds: list[str]) -> tuple[Any, ...]:
    kind, shape = "o", ()
    if isinstance(value, _NUMBERS) and not isinstance(value, bool):
        kind = "f" if isinstance(value, float | np.floating) else "i"
    else:
        if isinstance(value, Tensor):
            value = value.detach().cpu().numpy()
        elif type(value) in (list, tuple) and value and all(isinstance(item, _NUMBERS) for item in value):
            numbers = np.array(value)
            value = numbers if type(value) is list or numbers.dtype.kind == "f" else value
        if type(value) is np.ndarray:
            kind, shape = {"f": "f", "i": "i", "u": "i"}.get(value.dtype.kind, "o"), value.shape
        elif type(value) is dict:
            return dict, tuple([_split(item, leaves, kinds) for item in value.values()]), tuple(value)
        elif type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return type(value), tuple([_split(item, leaves, kinds) for item in value])
    leaves.append(value)
    kinds.append(kind)
    return kind, shape


def _join(layout: Any, supply: Iterator[Any]) -> Any:
    container = layout[0]
    if isinstance(container, str):
        return next(supply)
    items = [_join(part, supply) for part in layout[1]]
    return (
        dict(zip(layout[2], items, strict=True)) if container is dict else getattr(container, "_make", container)(items)
    )


def fingerprint(value: Any) -> Hashable:
    """Plain data by value, and other objects by identity."""
    if type(value) is np.ndarray:
        return value.dtype.char, value.tobytes()
    return value if value is None or isinstance(value, (*_NUMBERS, str)) else (id(value),)


_signatures: dict[Any, list[Parameter]] = {}


def parameters_of(fn: Any) -> list[Parameter]:
    """The named parameters after x. Those of plain Python code are looked up once."""
    if type(fn) is functools.partial and not fn.args:
        return [parameter for parameter in parameters_of(fn.func) if parameter.name not in fn.keywords]
    target = fn.forward if isinstance(fn, nn.Module) else fn
    if not hasattr(target, "__code__") or hasattr(target, "__wrapped__"):
        return parameters_after_state(fn)
    key = target.__code__, type(target)
    if key not in _signatures:
        _signatures[key] = parameters_after_state(fn)
    return _signatures[key]
