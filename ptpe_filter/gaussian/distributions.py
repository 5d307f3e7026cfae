"""What can be done with a belief of any form."""

import torch
from torch import Tensor

from ..arrays import flatten_batch
from ..nests import map_tensors
from .covariance import CovGaussian
from .mixtures import Mixture
from .reduced import AnyGaussian, ReducedGaussian
from .space import Space
from .square_root import Gaussian, SqrtGaussian

Distribution = AnyGaussian | Mixture


def as_gaussian(belief: Distribution) -> AnyGaussian:
    """One with the same moments."""
    return belief.collapsed() if isinstance(belief, Mixture) else belief


def own_moments(belief: Distribution) -> tuple[Tensor, Tensor]:
    """The mean (..., n) and covariance (..., n, n) of the model's own states. They may share the belief's memory."""
    own = as_gaussian(belief.leading(belief.space.size))
    return own.mean, own.cov


def with_own_mean(belief: Distribution, mean: Tensor) -> Distribution:
    """Moved so that the model's own states have the `mean` (B, n). The hidden ones stay."""
    size = belief.space.size
    if not isinstance(belief, Mixture):
        return belief._replace(mean=torch.cat([mean, belief.mean[:, size:]], -1))
    own, hidden = belief.components.mean.tensor_split([size], -1)
    moved = belief.space.plus(mean[:, None], belief.space.minus(own, own_moments(belief)[0][:, None]))
    return belief._replace(components=belief.components._replace(mean=torch.cat([moved, hidden], -1)))


def flattened(belief: Distribution, batch: tuple[int, ...]) -> Distribution:
    """Broadcast to the leading axes `batch`, and those merged into one."""
    axes = len(belief.batch)
    return map_tensors(belief, lambda x: flatten_batch(x, batch, x.ndim - axes))


def pack(gaussian: AnyGaussian) -> Tensor:
    """(..., N + 1, N): the mean, and then the factor or the covariance. The C core and files hold Gaussians so.

    A reduced Gaussian gives (..., r + 1, N): the mean, and then the columns of its factor.
    """
    if isinstance(gaussian, ReducedGaussian):
        return torch.cat([gaussian.mean.unsqueeze(-2), gaussian.factor.mT], -2)
    spread = gaussian.chol if isinstance(gaussian, SqrtGaussian) else gaussian.cov
    return torch.cat([gaussian.mean.unsqueeze(-2), spread], -2)


def unpack(packed: Tensor, form: type[SqrtGaussian] | type[CovGaussian], space: Space) -> Gaussian:
    return form(packed.select(-2, 0), packed.narrow(-2, 1, packed.shape[-1]), space)


def unpack_reduced(packed: Tensor, space: Space) -> ReducedGaussian:
    return ReducedGaussian(packed[..., 0, :], packed[..., 1:, :].mT, space)
