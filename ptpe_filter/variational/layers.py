"""Layers with independent Gaussian weights, and the moments of what they give."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..linalg import diagonal
from ..moments.residual import contract
from ..moments.units import expand, series, sum_of_squares
from ..program.ir import Level, Op

_ORDER = 3
_FIRST_LOG_STD = -5.0  # Weights start nearly certain, so that units find a use before the prior can switch them off.
_SHAPE, _SCALE = 1.0, 10.0  # of the inverse gamma distribution that holds a fitted prior's variance away from zero


class Activation(NamedTuple):
    """An activation as PyTorch computes it on points, and as the unit whose moments PTPE knows."""

    function: Callable[[Tensor], Tensor]
    op: Op


def _activation(function: Callable[[Tensor], Tensor], unit: str, *params: float) -> Activation:
    return Activation(function, Op("unit", 0, Level.NONLINEAR, params=params, unit=unit))


ACTIVATIONS = {
    "tanh": _activation(torch.tanh, "tanh"),
    "sigmoid": _activation(torch.sigmoid, "sigmoid"),
    "softplus": _activation(functional.softplus, "softplus"),
    "relu": _activation(torch.relu, "clamp", 0, math.inf, 0),
    "leaky_relu": _activation(functional.leaky_relu, "clamp", 0, math.inf, 0.01),
    "gelu": _activation(functional.gelu, "gelu"),
    "silu": _activation(functional.silu, "silu"),
}


class Gaussian(NamedTuple):
    """A layer's output over the draws of all weights so far."""

    mean: Tensor  # (batch, size)
    var: Tensor  # (batch, size)
    cov: Tensor | None  # (batch, size, size), or None where the values are independent
    input_mean: Tensor  # (batch, inputs)


class Linear(nn.Module):
    """z = W h + b, where each weight is N(`weight`, exp(2 `weight_log_std`)), and each bias likewise.

    Under the prior all of them are N(0, `prior`). With `prior` None, that variance is fitted to the layer.
    """

    def __init__(self, inputs: int, outputs: int, prior: float | None) -> None:
        super().__init__()
        self.prior = prior
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.randn(outputs) / 2)
        self.weight_log_std = nn.Parameter(torch.full((outputs, inputs), _FIRST_LOG_STD))
        self.bias_log_std = nn.Parameter(torch.full((outputs,), _FIRST_LOG_STD))

    @property
    def weight_var(self) -> Tensor:
        return (2 * self.weight_log_std).exp()

    def _added_variance(self, square: Tensor) -> Tensor:
        """What this layer's weights add to each output's variance, given E[h²]. It is correlated with nothing."""
        return functional.linear(square, self.weight_var, (2 * self.bias_log_std).exp())

    def forward(self, h: Tensor) -> Gaussian:
        """The output's moments for known inputs (batch, inputs)."""
        return Gaussian(functional.linear(h, self.weight, self.bias), self._added_variance(h * h), None, h)

    def after(self, op: Op, z: Gaussian) -> Gaussian:
        """The output for the inputs h = φ(z): Cov = W Cov(h) Wᵀ + diag(Var(W) E[h²] + Var(b)), with Cov(h) by PTPE."""
        weight = self.weight
        if z.cov is None:
            h = series(op, z.mean, z.var, 2)
            var = h.gain**2 * z.var + h.residual.clamp(min=0)
            passed = (weight * var[:, None]) @ weight.T
        else:
            h = expand(op, z.mean, z.var, _ORDER)
            var, inverse = h.gain**2 * z.var + h.residual, z.var.rsqrt()
            correlation = z.cov * inverse[:, None] * inverse[..., None]
            axes = torch.eye(var.shape[1], dtype=var.dtype, device=var.device).expand_as(correlation)
            uncorrelated = (h.residual - sum_of_squares(h.orders)).clamp(min=0)
            curved = contract(
                axes, correlation, torch.stack(h.orders, 1), weight.expand(len(var), -1, -1), uncorrelated
            )
            passed = weight @ (z.cov * h.gain[:, None] * h.gain[..., None]) @ weight.T + curved
        cov = passed + torch.diag_embed(self._added_variance(var + h.mean**2))
        return Gaussian(functional.linear(h.mean, weight, self.bias), diagonal(cov), cov, h.mean)

    def divergence(self) -> Tensor:
        """The Kullback-Leibler divergence of the weights from their prior."""
        log_var = 2 * torch.cat([self.weight_log_std.flatten(), self.bias_log_std])
        count, square = len(log_var), self.weight.square().sum() + self.bias.square().sum() + log_var.exp().sum()
        if self.prior is None:  # the most probable variance, where the slope against it is zero
            prior = (square.detach() + 2 * _SCALE) / (count + 2 * _SHAPE + 2)
        else:
            prior = square.new_tensor(self.prior)
        return (square / prior + count * (prior.log() - 1) - log_var.sum()) / 2
