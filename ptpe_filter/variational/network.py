"""A network of Gaussian layers: its predictions, its noise and its evidence lower bound."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..arrays import Array, ArrayLike, Kind, covariance_matrix, require_finite
from ..errors import require_integer, require_memory
from ..learning.networks import deviation
from ..linalg import diagonal, symmetric
from ..model.definition import NoisyNetwork
from .anchoring import anchor_of, movement
from .layers import ACTIVATIONS, Gaussian, Linear

_WIDEST = 100_000
_MOST_LOG_VARIANCE = math.log(1e4)  # Far from the data a learned noise would overflow: stop at 100 deviations of y.


class Network(NoisyNetwork):
    """y = network(x, u) + noise, with independent Gaussian weights. Nothing is ever sampled.

    Calling it gives the predictive mean, and `noise` gives the predictive covariance. As a model's `f` or `h`, it adds
    that covariance to `Q` or `R`. Results follow the type of `x`, as elsewhere.

    Args:
        inputs: The size of x.
        outputs: The size of y.
        hidden: The width of each hidden layer. With none, this is Bayesian linear regression.
        activation: "tanh", "sigmoid", "softplus", "relu", "leaky_relu", "gelu" or "silu".
        controls: The size of u. With 0, any u is ignored.
        residual: Whether to learn the change y − x, which suits dynamics.
        heteroscedastic: Whether the network also gives the log variance of each output's noise. Otherwise that is
            one parameter for each output.
        prior: The variance of every weight and bias under the prior, for standardised data. By default each layer's
            is fitted (empirical Bayes).
    """

    centre: Tensor
    spread: Tensor
    y_centre: Tensor
    y_spread: Tensor
    standardised: Tensor
    layers: Any  # a ModuleList of Linear

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        hidden: Sequence[int] = (50,),
        activation: str = "relu",
        controls: int = 0,
        residual: bool = False,
        heteroscedastic: bool = False,
        prior: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence):
            raise TypeError(f"hidden must list the layers' widths, such as (50,), got {hidden!r}")
        for name, size in (("inputs", inputs), ("outputs", outputs), *(("each hidden width", w) for w in hidden)):
            require_integer(name, size, 1, _WIDEST)
        require_integer("controls", controls, 0, _WIDEST)
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
        if residual and inputs != outputs:
            raise ValueError(f"a residual network needs as many outputs as inputs, got {outputs} and {inputs}")
        if prior is not None and not (isinstance(prior, numbers.Real) and 0 < float(prior) < math.inf):
            raise ValueError(f"prior must be a positive variance or None, got {prior!r}")
        shapes = list(itertools.pairwise([inputs + controls, *hidden, outputs * (2 if heteroscedastic else 1)]))
        require_memory(32 * sum(map(math.prod, shapes)), "this network")
        self.inputs, self.outputs, self.controls = inputs, outputs, controls
        self.activation, self.residual = activation, residual
        layers = [Linear(*shape, prior) for shape in shapes]
        self.layers = nn.ModuleList(layers)
        self.log_variance = None if heteroscedastic else nn.Parameter(torch.zeros(outputs))
        with torch.no_grad():  # start from the mean and the variance of y
            layers[-1].weight.div_(10)
            layers[-1].bias.zero_()
        for prefix, size in (("", inputs + controls), ("y_", outputs)):
            self.register_buffer(f"{prefix}centre", torch.zeros(size))
            self.register_buffer(f"{prefix}spread", torch.ones(size))
        self.register_buffer("standardised", torch.tensor(False))

    def forward(self, x: ArrayLike, u: ArrayLike = None) -> Array:
        """The predictive mean (..., outputs), for x (..., inputs) and u (..., controls)."""
        features = _features(self, x, u)
        scaled = _scaled(self, features)
        anchor = anchor_of(scaled)
        anchored = _sweep(self, anchor)
        out = anchored[-1].mean + movement(list(self.layers), ACTIVATIONS[self.activation], anchored, scaled - anchor)
        mean = (self.y_centre + self.y_spread * out[:, : self.outputs]).reshape(*features.shape[:-1], self.outputs)
        return _like(x, mean + features[..., : self.inputs] if self.residual else mean)

    def doubt(self, x: ArrayLike, u: ArrayLike = None) -> Array:
        """The covariance (..., outputs, outputs) that comes from the weights alone."""
        return _covariance(self, x, u, with_noise=False)

    def noise(self, x: ArrayLike, u: ArrayLike = None) -> Array:
        """The predictive covariance (..., outputs, outputs): the doubt, plus the noise learned from the data."""
        return _covariance(self, x, u, with_noise=True)

    def elbo(self, x: ArrayLike, y: ArrayLike, u: ArrayLike = None, *, total: int | None = None) -> Array:
        """The evidence lower bound E[log p(y | x, weights)] − KL(weights ‖ prior), in nats and in the units of y.

        Args:
            x: (..., inputs).
            y: (..., outputs).
            u: (..., controls).
            total: If these rows are a batch, the number of rows in the whole data set.
        """
        if total is not None:
            require_integer("total", total, 1, 2**62)
        features, targets = examples(self, x, y, u)
        return _like(x, lower_bound(self, features, targets, total or len(features)))

    def _noise_with(self, cov: Tensor, name: str) -> nn.Module:
        """What a model uses in place of its plain covariance `name`, when this network is its function."""
        if covariance_matrix(cov, self.outputs, name).ndim > 2:
            raise ValueError(f"with a variational network, {name} must be one covariance, got shape {tuple(cov.shape)}")
        return _NoiseSum(self, cov)


def _columns(net: Network, value: ArrayLike, name: str, size: int) -> Tensor:
    """`value` as (..., size), in the network's type. Single values may also come as (rows,)."""
    tensor = Kind(False, net.centre.dtype, net.centre.device).take(value, name)
    if size == 1 and tensor.ndim < 2 and tensor.shape != (1,):
        return tensor[..., None]
    if tensor.shape[-1:] != (size,):
        raise ValueError(f"{name} must have shape (..., {size}), got {tuple(tensor.shape)}")
    return tensor


def _features(net: Network, x: ArrayLike, u: ArrayLike) -> Tensor:
    """x and u, checked and joined: (..., inputs + controls)."""
    x = _columns(net, x, "x", net.inputs)
    if not net.controls:
        return x
    if u is None:
        raise ValueError(f"the network has {net.controls} controls, so it needs u")
    u = _columns(net, u, "u", net.controls)
    if u.ndim > 1 and u.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"u must have a row for each row of x, got shapes {tuple(u.shape)} and {tuple(x.shape)}")
    return torch.cat([x, u.expand(*x.shape[:-1], -1)], -1)


def examples(net: Network, x: ArrayLike, y: ArrayLike, u: ArrayLike) -> tuple[Tensor, Tensor]:
    """Checked rows of features, and of what the layers have to give for them."""
    if u is not None and not net.controls:
        raise ValueError("u is given, and the network has none: build it with controls=")
    features, targets = _features(net, x, u), require_finite(_columns(net, y, "y", net.outputs), "y")
    states = require_finite(features[..., : net.inputs], "x")
    require_finite(features[..., net.inputs :], "u")
    if targets.shape[:-1] != states.shape[:-1] or not targets.numel():
        found = f"{tuple(states.shape)} and {tuple(targets.shape)}"
        raise ValueError(f"x and y must have the same rows, and at least one, got shapes {found}")
    targets = targets - states if net.residual else targets
    return features.reshape(-1, features.shape[-1]), targets.reshape(-1, net.outputs)


def standardise(net: Network, features: Tensor, targets: Tensor) -> None:
    """Take the scales from the first data, and keep them, so that training can resume."""
    if not net.standardised:
        net.centre, net.spread = features.mean(0), deviation(features)
        net.y_centre, net.y_spread = targets.mean(0), deviation(targets)
        net.standardised.fill_(True)


def _scaled(net: Network, features: Tensor) -> Tensor:
    """The standardised features, as rows."""
    return ((features - net.centre) / net.spread).reshape(-1, len(net.centre))


def _sweep(net: Network, scaled: Tensor) -> list[Gaussian]:
    """The moments of each layer's output in turn."""
    first, *rest = net.layers
    found = [first(scaled)]
    for layer in rest:
        found.append(layer.after(ACTIVATIONS[net.activation].op, found[-1]))
    return found


def _log_variance(net: Network, out: Gaussian) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """The mean and variance of the noise's log variance, and its covariance with the output that it belongs to."""
    if net.log_variance is not None:
        return net.log_variance, 0.0, 0.0
    m = net.outputs
    return out.mean[:, m:], out.var[:, m:], 0.0 if out.cov is None else diagonal(out.cov[:, :m, m:])


def _covariance(net: Network, x: ArrayLike, u: ArrayLike, *, with_noise: bool) -> Array:
    features, m = _features(net, x, u), net.outputs
    out = _sweep(net, anchor_of(_scaled(net, features)))[-1]
    cov = torch.diag_embed(out.var[:, :m]) if out.cov is None else symmetric(out.cov[:, :m, :m])
    if with_noise:
        level, level_var, _ = _log_variance(net, out)
        cov = cov + torch.diag_embed((level + level_var / 2).clamp(max=_MOST_LOG_VARIANCE).exp())
    return _like(x, (cov * torch.outer(net.y_spread, net.y_spread)).reshape(*features.shape[:-1], m, m))


def lower_bound(net: Network, features: Tensor, targets: Tensor, total: int) -> Tensor:
    """The ELBO of `total` rows, estimated from a batch of `examples`.

    For an output m and its noise's log variance ℓ, which are jointly Gaussian,
    E[(m − y)² e^−ℓ] = (Σ_mm + (E m − Σ_mℓ − y)²) exp(Σ_ℓℓ / 2 − E ℓ).
    """
    out, m = _sweep(net, _scaled(net, features))[-1], net.outputs
    level, level_var, level_cov = _log_variance(net, out)
    error = out.mean[:, :m] - level_cov - (targets - net.y_centre) / net.y_spread
    misfit = level + (out.var[:, :m] + error**2) * (level_var / 2 - level).exp()
    each_row = -misfit.sum(1).mean() / 2 - (math.sqrt(2 * math.pi) * net.y_spread).log().sum()
    return total * each_row - sum(layer.divergence() for layer in net.layers)


class _NoiseSum(nn.Module):
    """The noise function that adds a network's predictive covariance to a model's plain one."""

    def __init__(self, net: Network, cov: Tensor) -> None:
        super().__init__()
        self.net, self.cov = net, cov

    def forward(self, x: Tensor, u: Tensor | None = None) -> Tensor:
        predictive: Tensor = self.net.noise(x, u)
        return predictive + covariance_matrix(self.cov, self.net.outputs, "the covariance").to(predictive)


def _like(x: ArrayLike, result: Tensor) -> Array:
    """`result`, in the type of `x`."""
    kind = Kind.of(x, "x")
    return kind.give(result.to(kind.device, kind.dtype))
