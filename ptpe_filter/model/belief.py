"""A belief as users hold it, and the one from which a run starts."""

import torch

from ..arrays import Array, ArrayLike, Kind, as_covariance, broadcast_batches, require_finite
from ..gaussian.covariance import CovGaussian
from ..gaussian.distributions import Distribution, as_gaussian, whole_mean
from ..gaussian.mixtures import Mixture
from ..gaussian.space import Space
from ..nests import map_tensors
from .definition import Definition


class Belief:
    """A Gaussian over a filter's whole state: the model's `n` states, any unknowns, then any hidden state.

    It never changes. One that comes from a filter with `components` also keeps those, and a filter that starts from it
    goes on with them.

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
    """The user's `start`, or else N(x0, P0), in the type of `kind` and the model's space. It may lack hidden states.

    Where it is over x alone, the unknowns join it as they start.
    """
    if start is None:
        prior = _gaussian(definition.x0, definition.P0, ("x0", "P0"), kind)
        return definition.unknowns.with_prior(prior, definition.space)
    if not isinstance(start, Belief):
        raise TypeError(f"{name} must be a Belief, such as track.final or kf.belief, got {type(start).__name__}")
    distribution = start._distribution  # noqa: SLF001
    distribution = map_tensors(distribution, lambda x: x.to(kind.device, kind.dtype))
    if definition.unknowns:
        distribution = _with_unknowns(definition, distribution, name)
    if distribution.size < definition.size:
        raise ValueError(f"{name} has {distribution.size} values, and the model has {definition.sizes_in_words}")
    return distribution.in_space(definition.space)


def _with_unknowns(definition: Definition, belief: Distribution, name: str) -> Distribution:
    unknowns, space = definition.unknowns, definition.space
    if belief.size == definition.state_size and isinstance(belief, Mixture):
        return Mixture(belief.weights, unknowns.with_prior(CovGaussian.of(belief.components), space))
    if belief.size == definition.state_size:
        return unknowns.with_prior(CovGaussian.of(as_gaussian(belief)), space)
    if belief.space.size not in (definition.size, belief.size):  # its hidden values would be taken for unknowns
        raise ValueError(f"{name} comes from a model with other unknowns: this one has {definition.sizes_in_words}")
    return belief


def _gaussian(mean: ArrayLike, cov: ArrayLike, names: tuple[str, str], kind: Kind) -> CovGaussian:
    """Checked. It may share the caller's memory."""
    centre = require_finite(kind.take(mean, names[0]), names[0])
    centre = centre if centre.ndim else centre[None]
    matrix = as_covariance(cov, size := centre.shape[-1], names[1], kind)
    batch = broadcast_batches({names[0]: centre.shape[:-1], names[1]: matrix.shape[:-2]})
    if batch:
        centre, matrix = centre.expand(*batch, -1), matrix.expand(*batch, -1, -1)
    return CovGaussian(centre, matrix, Space(size))
