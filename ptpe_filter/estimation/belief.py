"""A Gaussian belief, and the packed form in which the engines hold it."""

from typing import Any

import torch
from torch import Tensor

from ..arrays import Array, ArrayLike, Kind, as_covariance, broadcast_batches, require_finite
from ..linalg import cholesky, gram, inverse_lower, lower_factor


def pack(mean: Tensor, spread: Tensor) -> Tensor:
    """(..., N + 1, N): the mean, then either the lower-triangular factor of the covariance or the covariance."""
    batch = broadcast_batches({"the mean": mean.shape[:-1], "the covariance": spread.shape[:-2]})
    return torch.cat([mean[..., None, :].expand(*batch, 1, -1), spread.expand(*batch, -1, -1)], -2)


def unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    return packed[..., 0, :], packed[..., 1:, :]


def leading_cov(spread: Tensor, size: int, factored: bool) -> Tensor:
    """The covariance of the first `size` variables."""
    corner = spread[..., :size, :size]
    return gram(corner) if factored else corner.clone()


def unfactored(packed: Tensor, factored: bool) -> Tensor:
    """Packed with the covariance itself."""
    return pack(packed[..., 0, :], gram(packed[..., 1:, :])) if factored else packed


def with_known(packed: Tensor, values: Tensor) -> Tensor:
    """Append variables that are known to equal `values`."""
    count, (mean, spread) = len(values), unpack(packed)
    mean = torch.cat([mean, values.to(mean).expand(*mean.shape[:-1], -1)], -1)
    return pack(mean, torch.nn.functional.pad(spread, (0, count, 0, count)))


def with_leading_cov(packed: Tensor, cov: Tensor, factored: bool) -> Tensor:
    """Replace the covariance of the first variables, and keep the distribution of the others given those."""
    size, (mean, spread) = cov.shape[-1], unpack(packed)
    root = spread if factored else cholesky(spread)
    slope = root[..., size:, :size] @ inverse_lower(root[..., :size, :size])
    carry = torch.cat([torch.eye(size).to(slope).expand(*slope.shape[:-2], -1, -1), slope], -2)
    rest = root[..., size:]
    if factored:
        return pack(mean, torch.cat([carry @ lower_factor(cov), rest], -1))
    return pack(mean, carry @ cov @ carry.mT + gram(rest))


class Belief:
    """A Gaussian over a filter's whole state: the model's `n` states, then any hidden state. It never changes.

    Args:
        mean: (..., N)
        cov: A scalar, the diagonal (N,), or matrices (..., N, N).
    """

    _mixture: Any = None  # a Gaussian-sum filter's weights and components, which this Gaussian sums up

    def __init__(self, mean: ArrayLike, cov: ArrayLike) -> None:
        kind = Kind.of(mean, "mean")
        centre = require_finite(torch.atleast_1d(kind.take(mean, "mean")), "mean")
        self._packed = pack(centre, as_covariance(cov, centre.shape[-1], "cov", kind))
        self._factored, self._numpy = False, kind.numpy

    @classmethod
    def _of(cls, packed: Tensor, factored: bool, numpy: bool, mixture: Any = None) -> "Belief":
        belief = cls.__new__(cls)
        belief._packed, belief._factored, belief._numpy, belief._mixture = packed, factored, numpy, mixture
        return belief

    def _as(self, like: Tensor, factored: bool) -> Tensor:
        """Packed, in the form asked for."""
        mean, spread = unpack(self._packed.to(like))
        if factored != self._factored:
            spread = lower_factor(spread) if factored else gram(spread)
        return pack(mean, spread)

    @property
    def mean(self) -> Array:
        """(..., N)"""
        return Kind(self._numpy).give(self._packed[..., 0, :].clone())

    @property
    def cov(self) -> Array:
        """(..., N, N)"""
        return Kind(self._numpy).give(leading_cov(self._packed[..., 1:, :], self._packed.shape[-1], self._factored))

    def __repr__(self) -> str:
        return f"Belief(mean={self.mean!r}, cov={self.cov!r})"
