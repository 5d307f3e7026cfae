"""The rules for operations whose result jumps: comparisons, choices, rounding, sorting and lookups."""

import math
from collections.abc import Callable
from functools import partial

import torch

from . import functions as fn
from . import grids, logic, lookups, ordering, rounding
from .builder import Constant, Operand, Value, builder_of
from .choices import has_kink, where


def _multiply(a: Operand, b: Operand) -> Value:
    """(x > 0) * x is a choice, with better moments than a product's. So is (x > 0) * k * x, for a known k."""
    builder = builder_of(a, b)
    if builder.level(a) and builder.level(b):
        for factor, other in (builder.broadcast(a, b), builder.broadcast(b, a)):
            kind, operands, _ = builder.origin(factor)
            truth, scale = operands if kind == "product" and not builder.level(operands[1]) else (factor, 1)
            if logic.is_truth(truth) and has_kink(truth, other):
                return where(truth, other, 0) * scale
    return a * b


def _sign(x: Value) -> Value:
    return x.builder.whole(logic.greater(x, 0) - logic.less(x, 0), -1, 1)


def _heaviside(x: Operand, at_zero: Operand) -> Value:
    return logic.greater(x := builder_of(x, at_zero).value(x), 0) * (1 - at_zero) + logic.at_least(x, 0) * at_zero


def _copy_sign(size: Operand, sign: Operand) -> Value:
    """−0 counts as +0, because a Program does not keep the sign of a zero."""
    builder = builder_of(size, sign)
    return fn.ramp(builder.value(size), -1) * (1 - 2 * logic.less(builder.value(sign), 0))


def _hard_shrink(x: Value, width: float) -> Value:
    return where(logic.at_most(x, width), 0, x) + where(logic.less(x, -width), x, 0)


def _replace_non_finite(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    largest: Constant = x.builder.literal(math.inf).map(torch.nan_to_num)
    infinite = where(fn.is_positive_at_mean(x), largest if high is None else high, -largest if low is None else low)
    return where(logic.is_finite(x), x, where(fn.are_numbers(x), infinite, nan or 0))


def _is_close(a: Operand, b: Operand, rtol: float, atol: float, equal_nan: bool) -> Value:
    a, b = builder_of(a, b).broadcast(a, b)
    near = logic.at_most(fn.ramp(a - b, -1), atol + rtol * fn.ramp(b, -1))
    same_infinity = sum(logic.is_infinity(a, sign) * logic.is_infinity(b, sign) for sign in (1, -1))
    both_nan = (1 - fn.are_numbers(a)) * (1 - fn.are_numbers(b)) if equal_nan else 0
    return a.builder.whole(where(logic.is_finite(b), near, same_infinity + both_nan), 0, 1)


# Operations whose result is a truth value.
LOGICAL: dict[str, Callable[..., Value]] = {
    "gt": logic.greater,
    "lt": logic.less,
    "ge": logic.at_least,
    "le": logic.at_most,
    "eq": logic.equal,
    "ne": logic.unequal,
    "isclose": _is_close,
    "signbit": lambda x: logic.less(x, 0),
    "isnan": logic.is_nan,
    "isfinite": logic.is_finite,
    "isinf": logic.is_infinity,
    "isposinf": partial(logic.is_infinity, sign=1),
    "isneginf": partial(logic.is_infinity, sign=-1),
    "logical_not": logic.negation,
    "logical_and": logic.both,
    "logical_or": logic.either,
    "logical_xor": logic.just_one,
    "all": logic.every,
    "any": logic.some,
}

# Operations whose result may be of a whole type.
COUNTING: dict[str, Callable[..., Value | list[Value]]] = {
    **dict.fromkeys(("sign", "sgn"), _sign),
    "where": where,
    "mul": _multiply,
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "trunc": rounding.truncate,
    "round": rounding.nearest,
    "div": rounding.divide,
    "floor_divide": partial(rounding.divide, rounding="floor"),
    "fmod": rounding.signed_remainder,
    "count_nonzero": lambda x, dims: fn.total(logic.nonzero(x), dims),
    "argmax": partial(ordering.position_of_extreme, 1),
    "argmin": partial(ordering.position_of_extreme, -1),
    "sort": lambda x, *settings: ordering.sort(x, *settings[-2:]),  # one overload has `stable` first
    "topk": ordering.top,
    "kthvalue": ordering.smallest,
    "median": ordering.median,
    "_to_copy": lambda x, *_: x,  # the lowering casts every result to its dtype
    **lookups.RULES,
}

RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **LOGICAL,
    **COUNTING,
    "grid_sampler_2d": grids.grid_sample,
    "frac": lambda x: x - rounding.truncate(x),
    "heaviside": _heaviside,
    "copysign": _copy_sign,
    "threshold": lambda x, level, value: where(logic.at_most(x, level), value, x),
    "hardshrink": _hard_shrink,
    "nan_to_num": _replace_non_finite,
}
