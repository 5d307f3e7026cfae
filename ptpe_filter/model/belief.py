"""A belief as users hold it, and the one from which a run starts."""

import torch

from ..arrays import Array, ArrayLike, Kind, as_covariance, broadcast_batches, require_finite
from ..gaussian.covariance import CovGaussian
from ..gaussian.distributions import Distribution, as_gaussian, whole_mean
from ..gaussian.space import Space
from ..nests import map_tensors
from .definition import Definition


class Belief:
    """A Gaussian over a filter's whole state: the model's `n` states, then any hidden state. It never changes.

    One that comes from a filter with `components` also keeps those, and a filter that starts from it goes on with them.

    Args:
        mean: (..., N)
        cov: A scalar, the diagonal (N,), or matrices (..., N, N).
    """

    def __init__(self, mean: ArrayLike, cov: ArrayLike) -> None:
        kind = Kind.of(mean, "mean")
        self._distribution: Distribution = map_tensors(_gaussian(mean, cov, ("mean", "cov"), kind), torch.clone)
        self._kind = kind

    @property
    def mean(self) -> Array:
        """(..., N)"""
        return self._kind.give(whole_mean(self._distribution).clone())

    @property
    def cov(self) -> Array:
        """(..., N, N)"""
        return self._kind.give(as_gaussian(self._distribution).cov.clone())

    def __repr__(self) -> str:
        return f"Belief(mean={self.mean!r}, cov={self.cov!r})"


def belief_of(distribution: Distribution, kind: Kind) -> Belief:
    """For the user. Nothing may write to `distribution` afterwards."""
    belief = Belief.__new__(Belief)
    belief._distribution, belief._kind = distribution, kind  # noqa: SLF001
    return belief


def kind_of_start(definition: Definition, start: Belief | None) -> Kind:
    """The type of results that follow a belief, or else x0."""
    return start._kind if isinstance(start, Belief) else definition.kind  # noqa: SLF001


def starting_belief(definition: Definition, start: Belief | None, kind: Kind, name: str = "start") -> Distribution:
    """The user's `start`, or else N(x0, P0), in the type of `kind` and the model's space. It may lack hidden states."""
    if start is None:
        return _gaussian(definition.x0, definition.P0, ("x0", "P0"), kind).in_space(definition.space)
    if not isinstance(start, Belief):
        raise TypeError(f"{name} must be a Belief, such as track.final or kf.belief, got {type(start).__name__}")
    distribution = start._distribution  # noqa: SLF001
    if distribution.size < definition.size:
        raise ValueError(f"{name} has {distribution.size} values, and the model has {definition.size} states")
    return map_tensors(distribution, lambda x: x.to(kind.device, kind.dtype)).in_space(definition.space)


def _gaussian(mean: ArrayLike, cov: ArrayLike, names: tuple[str, str], kind: Kind) -> CovGaussian:
    """Checked. It may share the caller's memory."""
    centre = require_finite(kind.take(mean, names[0]), names[0])
    centre = centre if centre.ndim else centre[None]
    matrix = as_covariance(cov, size := centre.shape[-1], names[1], kind)
    batch = broadcast_batches({names[0]: centre.shape[:-1], names[1]: matrix.shape[:-2]})
    if batch:
        centre, matrix = centre.expand(*batch, -1), matrix.expand(*batch, -1, -1)
    return CovGaussian(centre, matrix, Space(size))
