"""Sorting, and the positions of extremes. Among equals, the first comes first."""

import torch
from torch import Tensor

from . import functions as fn
from .builder import Value
from .choices import where
from .logic import greater
from .tape import Unsupported

MOST_SORTED = 16  # n values take n (n − 1) / 2 comparisons, and the cost of moments goes with the square of that


def _positions(x: Value) -> Value:
    """The position of each element along the first axis."""
    count = torch.arange(x.shape[0]).reshape(-1, *[1] * (len(x.shape) - 1))
    return x.builder.value(x.builder.literal(count), x.shape)


def _overtakes(later: Value, earlier: Value, sign: int) -> Value:
    return greater(later, earlier) if sign > 0 else greater(earlier, later)


def position_of_extreme(sign: int, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """argmax for a `sign` of 1, and argmin for −1, by a knockout among neighbours."""
    x = fn.stacked(x, dim, keepdim)
    count, positions = x.shape[0], _positions(x)
    while paired := x.shape[0] // 2 * 2:
        wins = _overtakes(x[1:paired:2], x[:paired:2], sign)
        x, positions = (fn.join([where(wins, y[1:paired:2], y[:paired:2]), y[paired:]], 0) for y in (x, positions))
    return x.builder.whole(positions[0], 0, count - 1)


def _exchange(x: Value, first: Tensor, swaps: Value) -> Value:
    """Swap the rows `first` with those that follow them, where `swaps` holds."""
    ids = x.ids.clone()
    ids[first], ids[first + 1] = where(swaps, x[first + 1], x[first]).ids, where(swaps, x[first], x[first + 1]).ids
    return Value(x.builder, ids)


def sort(x: Value, dim: int, descending: bool) -> list[Value]:
    """The sorted values and their former positions, by rounds in which neighbours swap."""
    x = x.map(Tensor.movedim, dim, 0)
    if (count := x.shape[0]) > MOST_SORTED:
        raise Unsupported(f"it sorts {count} values, and the limit is {MOST_SORTED}")
    positions = _positions(x)
    for turn in range(count):
        if len(first := torch.arange(count - 1)[turn % 2 :: 2]):
            swaps = _overtakes(x[first + 1], x[first], 1 if descending else -1)
            x, positions = _exchange(x, first, swaps), _exchange(positions, first, swaps)
    return [y.map(Tensor.movedim, 0, dim) for y in (x, x.builder.whole(positions, 0, count - 1))]


def top(x: Value, count: int, dim: int, largest: bool, *_: object) -> list[Value]:
    return [y.map(Tensor.narrow, dim, 0, count) for y in sort(x, dim, largest)]


def smallest(x: Value, rank: int, dim: int, keepdim: bool) -> list[Value]:
    """The value that is number `rank` from below, counted from 1, and its position."""
    found = [y.map(Tensor.narrow, dim, rank - 1, 1) for y in sort(x, dim, False)]
    return found if keepdim else [y.map(Tensor.squeeze, dim) for y in found]


def median(x: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    """The lower of two middle values. Along an axis, its position too."""
    if dim is None:
        return median(x.reshape(-1), 0)[0]
    return smallest(x, (x.shape[dim] + 1) // 2, dim, keepdim)
