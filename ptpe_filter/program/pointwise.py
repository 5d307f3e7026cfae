"""Each unit's value and slope at a point."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .ir import Op, Program, run
from .tables import table_value_and_slope

Pair = tuple[Tensor, Tensor]  # a value and a slope

_DOMINANT_RATIO = 32  # of two sizes, up to which their sum loses at most five bits of the smaller


def _sigmoid(z: Tensor) -> Pair:
    value = z.sigmoid()
    return value, value * (-z).sigmoid()


def _tanh(z: Tensor) -> Pair:
    value = z.tanh()
    return value, 1 - value * value


def _softplus(z: Tensor) -> Pair:
    return -functional.logsigmoid(-z), z.sigmoid()


def _gated(z: Tensor, gate: Tensor, gate_slope: Tensor) -> Pair:
    return z * gate, gate + z * gate_slope


def _mish(z: Tensor) -> Pair:
    soft, soft_slope = _softplus(z)
    gate, slope = _tanh(soft)
    return _gated(z, gate, slope * soft_slope)


def _gelu_tanh(z: Tensor) -> Pair:
    scale, square = math.sqrt(8 / math.pi), 0.044715 * z * z
    gate, slope = _sigmoid(scale * z * (1 + square))
    return _gated(z, gate, slope * scale * (1 + 3 * square))


def normal_density(t: Tensor) -> Tensor:
    return torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)


def normal_tail(t: Tensor) -> Tensor:
    """Φ(−t), accurate far into the tail."""
    return 0.5 * torch.erfc(t / math.sqrt(2))


def _clamp(z: Tensor, low: float, high: float, leak: float) -> Pair:
    inside = ((z > low) & (z < high)).to(z.dtype)
    if not leak:  # z may be infinite
        return z.clamp(low, high), inside
    return leak * z + (1 - leak) * z.clamp(low, high), leak + (1 - leak) * inside


def _elu(z: Tensor, alpha: float) -> Pair:
    return functional.elu(z, alpha), torch.where(z > 0, 1, alpha * z.clamp(max=0).exp())


def _capped_exp(z: Tensor) -> Pair:
    value = z.clamp(max=0).exp()
    return value, torch.where(z > 0, 0, value)


def _log1p(z: Tensor) -> Pair:
    """The slope at the pole and beyond counts as 0, as in `_pole`."""
    inside = z > -1
    return z.log1p(), inside / torch.where(inside, 1 + z, 1)


def _dominance(angle: Tensor) -> Pair:
    """Of atan2(a − b, a + b): 1 where b is negative and dwarfs a, −1 where a is and dwarfs b, and elsewhere 0.

    Those two cases lie at ±3π/4, and the distance from there is the ratio of the sizes. The steps are ramps.
    """
    weight = (2 - _DOMINANT_RATIO * (angle.abs() - 3 * math.pi / 4).abs()).clamp(0, 1)
    return weight * angle.sign(), torch.zeros_like(angle)


def _sin(z: Tensor, quarter_turns: float) -> Pair:
    return (z.cos(), -z.sin()) if quarter_turns else (z.sin(), z.cos())


def _pole(z: Tensor, exponent: float) -> Pair:
    """z to a real power, or its logarithm for exponent 0. The slope at 0 counts as 0, to keep known values known."""
    zero = z == 0
    safe = torch.where(zero, 1, z)
    value = safe**exponent if exponent else safe.log()
    slope = exponent * value / safe if exponent else 1 / safe
    at_zero = 0.0 if exponent > 0 else math.inf if exponent else -math.inf
    return torch.where(zero, at_zero, value), torch.where(zero | value.isnan(), 0, slope)


UNITS: dict[str, Callable[..., Pair]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "softplus": _softplus,
    "silu": lambda z: _gated(z, *_sigmoid(z)),
    "gelu": lambda z: _gated(z, normal_tail(-z), normal_density(z)),
    "clamp": _clamp,  # leak z + (1 − leak) clamp(z, low, high): ReLU, LeakyReLU and abs too
    "elu": _elu,
    "sin": _sin,
    "exp": lambda z: (z.exp(), z.exp()),
    "capped_exp": _capped_exp,  # exp(min(z, 0))
    "expm1": lambda z: (z.expm1(), z.exp()),
    "log1p": _log1p,
    "power": lambda z, exponent: (z**exponent, exponent * z ** (exponent - 1)),
    "pole": _pole,
    "wrap": lambda z, period: (z.remainder(period), torch.ones_like(z)),
    "behind": lambda z: (torch.zeros_like(z), torch.zeros_like(z)),  # only adds variance: see `atan2`
    "step": lambda z: ((z > 0).to(z.dtype), torch.zeros_like(z)),
    "floor": lambda z: (z.floor(), torch.zeros_like(z)),
    "dominance": _dominance,  # takes only known values
    "mish": _mish,
    "gelu_tanh": _gelu_tanh,
    "atan": lambda z: (z.atan(), 1 / (1 + z * z)),
    "table": table_value_and_slope,
}

_VALUES: dict[str, Callable[..., Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
}


def value_and_slope(op: Op, z: Tensor, constants: Sequence[Tensor]) -> Pair:
    return UNITS[op.unit](z, *(constants[i] for i in op.constants), *op.params)


def value(op: Op, z: Tensor, constants: Sequence[Tensor]) -> Tensor:
    return _VALUES[op.unit](z) if op.unit in _VALUES else value_and_slope(op, z, constants)[0]


def evaluate(program: Program, constants: Sequence[Tensor], state: Tensor, known: Tensor) -> Tensor:
    """The output (..., m) at the points `state` (..., n), given `known` (..., k) with the same leading axes."""
    return run(program, constants, state, known, value)
