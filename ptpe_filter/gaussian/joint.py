"""A stage writes every variable as a linear map of one latent Gaussian. These are the parts of that description."""

from typing import NamedTuple

from torch import Tensor

from .. import linalg


class Latent(NamedTuple):
    """x = mean + basis ξ, where ξ has zero mean and the covariance `cov`. Without that, ξ is white."""

    basis: Tensor  # (B, N, r): the factor if ξ is white, and otherwise the identity. Without a rank, r is N.
    cov: Tensor | None = None  # (B, r, r)

    def extended(self, cov: Tensor) -> "Latent":
        """With more variables, which are independent of these and have the covariance `cov` (B, q, q)."""
        if self.cov is None:
            return Latent(linalg.block_diagonal(self.basis, linalg.cholesky(cov)))
        basis = linalg.block_diagonal(self.basis, linalg.identity(cov.shape[-1], cov))
        return Latent(basis, linalg.block_diagonal(self.cov, cov))


class Joint(NamedTuple):
    """The readings, if any, and then the new state, as mean + slopes ξ + placement (v + e).

    The function has o outputs: m values, which get the noise v, and then its hidden state. e is its residual.
    """

    mean: Tensor  # (B, rows)
    slopes: Tensor  # (B, rows, r)
    latent_cov: Tensor | None  # (B, r, r), of ξ
    placement: Tensor  # (B, rows, o): a 1 where a row is an output
    noise: Tensor  # (B, m, m)
    residual: Tensor | None  # (B, o, o)
    hidden: range = range(0)  # the rows of the state that the function's hidden outputs replace


class Readout(NamedTuple):
    """What decides whether a reading counts."""

    seen: Tensor  # (B, m): false where it is missing
    exact: Tensor | None  # (B,): whether some combination of the readings is free of noise. None if none is.
    term_sizes: Tensor  # (B, m): see `algebra.Linearised`. They are 0 unless the track is `exact`.
    by_points: bool  # whether the slopes come from differences of the function's values, which lose digits


class Regression(NamedTuple):
    """The state's regression on the readings: it moves by `slope` times the whitened innovation."""

    reading_chol: Tensor  # (B, m, m): the factor of their covariance. One that adds nothing has a zero column.
    slope: Tensor  # (B, N, m)
    reading_sizes: Tensor  # (B, m): the scale of the terms that make up each reading's deviation
