"""The predictive mean in a form that a filter can push its belief through.

The closed forms branch on their inputs, which a Program allows only for known values. So they run at the belief's
mean, the anchor, which is known. How the output moves from there comes from the activation itself, at a few draws of
each unit's input. Given a single point, the anchor is that point and nothing moves.
"""

from collections.abc import Sequence

from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor
from torch.nn import functional

from ..arrays import device_constant
from ..capture.builder import Builder, Value
from ..capture.tape import call_as_one
from .layers import Activation, Gaussian, Linear

_NODES, _WEIGHTS = hermegauss(4)
_RULE = (tuple(_NODES.tolist()), tuple((_WEIGHTS / _WEIGHTS.sum()).tolist()))


class _Mean:
    @staticmethod
    def inline(builder: Builder, x: Value, _: object) -> Value:
        """A bearing is the one operation that turns means into a known value, and tan(atan2(x, 1)) = x."""
        angle = builder.emit("bearing", x.shape, builder.broadcast(x, 1.0))
        return angle.unit("sin", 0) / angle.unit("sin", 1)


def anchor_of(x: Tensor) -> Tensor:
    """`x` itself. In a Program it is the mean of `x`, as a known value."""
    return call_as_one("program", lambda same: same, x, _Mean)


def movement(layers: Sequence[Linear], activation: Activation, anchored: Sequence[Gaussian], shift: Tensor) -> Tensor:
    """The change of the last layer's mean when the input lies `shift` (batch, inputs) away from the anchor."""
    nodes, weights = device_constant(_RULE, shift.dtype, shift.device)[..., None]
    for layer, z in zip(layers[:-1], anchored, strict=False):
        std = z.var.sqrt()
        wider = functional.linear(shift * z.input_mean, layer.weight_var) / std
        draws = z.mean[:, None] + nodes * std[:, None]
        moved = draws + functional.linear(shift, layer.weight)[:, None] + nodes * wider[:, None]
        shift = (weights * (activation.function(moved) - activation.function(draws))).sum(1)
    return functional.linear(shift, layers[-1].weight)
