"""Comparisons, rounding and choices. A truth value is held as 0 or 1."""

from collections.abc import Callable

import torch
from torch import Tensor

from .builder import Operand, Value


def _where(condition: Operand, a: Operand, b: Operand) -> Value:
    builder = next(operand.builder for operand in (a, b, condition) if isinstance(operand, Value))
    if isinstance(condition, Tensor):
        return Value(builder, torch.where(condition.cpu(), builder.value(a).ids, builder.value(b).ids))
    parts = (builder.broadcast(x, chosen) for x, chosen in ((a, condition), (b, 1 - condition)))
    first, second = (builder.emit("mask", part[0].shape, part) for part in parts)  # the other may be NaN
    return first + second


def _above(a: Operand, b: Operand) -> Value:
    return (a - b).unit("step")


def _differs(a: Operand, b: Operand = 0) -> Value:
    return _above(a, b) + _above(b, a)


_JUMPS: dict[str, Callable[..., Value]] = {
    "gt": _above,
    "lt": lambda a, b: _above(b, a),
    "ge": lambda a, b: 1 - _above(b, a),
    "le": lambda a, b: 1 - _above(a, b),
    "ne": _differs,
    "eq": lambda a, b: 1 - _differs(a, b),
    **dict.fromkeys(("sign", "sgn"), lambda x: _above(x, 0) - _above(0, x)),
    "floor": lambda x: x.unit("floor"),
    "ceil": lambda x: -(-x).unit("floor"),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: 1 - _differs(x)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _differs(a * b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _differs(a * a + b * b)),
}


RULES: dict[str, Callable[..., Value]] = {"where": _where, **_JUMPS}

# Operations whose result may be a boolean.
LOGICAL = frozenset(_JUMPS)
