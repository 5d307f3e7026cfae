"""One use of a callback, and its extra arguments: their layout, and the leaves that may change from call to call."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from inspect import Parameter
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..arrays import ArrayLike
from ..capture.signature import parameters_after_state
from .conversion import as_array

UserFunction = Callable[..., Any]

_NUMBERS = (float, int, np.floating, np.integer)
_PLAIN = (*_NUMBERS, str, type(None))


@dataclass(slots=True)
class Invocation:
    """`fn(x, *args, **kwargs)`, which must give `size` values."""

    name: str
    fn: UserFunction
    args: tuple[object, ...]
    kwargs: dict[str, object]
    size: int
    column: bool = False  # whether filterpy would give it x as (n, 1)

    def on_array(self, x: np.ndarray) -> ArrayLike:
        """Call it as filterpy does, on a copy of x."""
        return self.fn((x[:, None] if self.column else x).copy(), *self.args, **self.kwargs)

    def as_output(self, result: ArrayLike) -> np.ndarray:
        """What it returned, as a new array (size,)."""
        if type(result) is not np.ndarray or result.dtype != float:
            try:
                result = as_array(result, f"the result of {self.name}")
            except ValueError:  # formulas on a column mix numbers with arrays of one number
                result = np.concatenate([as_array(item, f"the result of {self.name}").ravel() for item in result])
        self.require_size(result.size)
        return result.flatten()

    def require_size(self, found: int) -> None:
        if found != self.size:
            raise ValueError(f"{self.name} must return {self.size} values, as many as in x or z, got {found}")


class LeafKind(Enum):
    FLOAT = auto()  # a number or an array, as is the next
    INTEGER = auto()
    OTHER = auto()

    __hash__ = object.__hash__  # layouts are hashed at every step, and Enum's own hash is slow


_KIND_OF_DTYPE = {"f": LeafKind.FLOAT, "i": LeafKind.INTEGER, "u": LeafKind.INTEGER}
_FLOAT_LAYOUT = LeafKind.FLOAT, ()

# (kind, shape) for a leaf, (type, layouts) for a list or a tuple, and (dict, layouts, keys) for a dict.
Layout = tuple[Any, ...]


class Arguments(NamedTuple):
    """The arguments after x, taken apart."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    layouts: tuple[Layout, ...]  # of `args`, and then of the values of `kwargs`
    leaves: list[Any]  # numbers, arrays and any other objects
    kinds: list[LeafKind]

    @classmethod
    def of(cls, args: tuple[object, ...], kwargs: dict[str, object]) -> "Arguments":
        leaves: list[object] = []
        kinds: list[LeafKind] = []
        layouts = tuple([_split(value, leaves, kinds) for value in (*args, *kwargs.values())])
        return cls(args, kwargs, layouts, leaves, kinds)

    def positions_of(self, kind: LeafKind) -> set[int]:
        return {i for i, found in enumerate(self.kinds) if found is kind}

    def with_leaves(self, leaves: Sequence[object]) -> tuple[Sequence[object], dict[str, object]]:
        """`args` and `kwargs`, put together again from other leaves."""
        supply, count = iter(leaves), len(self.args)
        values = [_join(layout, supply) for layout in self.layouts]
        return values[:count], dict(zip(self.kwargs, values[count:], strict=True))


NO_ARGUMENTS = Arguments.of((), {})


def _split(value: Any, leaves: list[object], kinds: list[LeafKind]) -> Layout:
    """The layout of `value`. Its leaves and their kinds are appended to the lists."""
    layout: Layout = LeafKind.OTHER, ()
    if isinstance(value, _NUMBERS) and not isinstance(value, bool):
        layout = _FLOAT_LAYOUT if isinstance(value, (float, np.floating)) else (LeafKind.INTEGER, ())
    else:
        if isinstance(value, Tensor):
            value = value.detach().cpu().numpy()
        elif type(value) in (list, tuple) and value and all(isinstance(item, _NUMBERS) for item in value):
            numbers = np.array(value)
            value = numbers if type(value) is list or numbers.dtype.kind == "f" else value
        if type(value) is np.ndarray:
            layout = _KIND_OF_DTYPE.get(value.dtype.kind, LeafKind.OTHER), value.shape
        elif type(value) is dict:
            return dict, tuple([_split(item, leaves, kinds) for item in value.values()]), tuple(value)
        elif type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
            return type(value), tuple([_split(item, leaves, kinds) for item in value])
    leaves.append(value)
    kinds.append(layout[0])
    return layout


def _join(layout: Layout, supply: Iterator[object]) -> object:
    container = layout[0]
    if isinstance(container, LeafKind):
        return next(supply)
    items = [_join(part, supply) for part in layout[1]]
    if container is dict:
        return dict(zip(layout[2], items, strict=True))
    return container._make(items) if hasattr(container, "_make") else container(items)


def fingerprint(value: object) -> Hashable:
    """Plain data by value, and other objects by identity."""
    if type(value) is np.ndarray:
        return value.dtype.char, value.shape, value.tobytes()
    return value if isinstance(value, _PLAIN) else (id(value),)


_signatures: dict[tuple[CodeType, type], list[Parameter]] = {}


def parameters_of(fn: UserFunction) -> list[Parameter]:
    """The named parameters after x. Those of plain Python code are looked up once."""
    if type(fn) is functools.partial and not fn.args:
        return [parameter for parameter in parameters_of(fn.func) if parameter.name not in fn.keywords]
    target = fn.forward if isinstance(fn, nn.Module) else fn
    if not hasattr(target, "__code__") or hasattr(target, "__wrapped__"):
        return parameters_after_state(fn)
    key = target.__code__, type(target)
    if (found := _signatures.get(key)) is None:
        found = _signatures[key] = parameters_after_state(fn)
    return found
