"""The backward pass. Going forward, each step carries *passengers*: a copy of the previous state's error."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import linalg
from ..linalg import product
from ..moments.linearise import wrap
from .belief import pack, unpack
from .bounds import Bounds, project
from .graphs import replayed


def with_passengers(packed: Tensor, factored: bool) -> Tensor:
    """Append a copy of the state's error (whitened, if factored), to ride along through one step for the smoother."""
    mean, spread = unpack(packed)
    size = mean.shape[-1]
    rows = torch.cat([spread, linalg.identity(size, mean) if factored else spread], 1)
    return pack(pad(mean, (0, size)), pad(rows, (0, size)) if factored else rows.repeat(1, 1, 2))


def without_passengers(packed: Tensor) -> Tensor:
    size = packed.shape[-1] // 2
    return packed[..., : size + 1, :size]


def _step_back(joint: Tensor, error: Tensor | None, factored: bool) -> Tensor:
    """The packed distribution of the previous step's error, from that of this step's, or None at the last step.

    `joint` is this step's filtered belief with its passengers. Factored, the errors are whitened and the filter's own
    orthogonal steps have already expressed one in terms of the next, so nothing is inverted.
    """
    mean, spread = unpack(joint)
    size = mean.shape[-1] // 2
    if error is None:
        error = pack(
            torch.zeros_like(mean[:, :size]), linalg.identity(size, mean) if factored else spread[:, :size, :size]
        )
    offset, later = unpack(error)
    if factored:
        slope = spread[:, size:, :size]
        earlier = linalg.triangularise(torch.cat([slope @ later, spread[:, size:, size:]], -1))
    else:
        # Rounding has built up over the steps, so a pivot must stand well clear of it to count.
        cov = spread[:, :size, :size]
        root = linalg.cholesky(cov, torch.finfo(cov.dtype).eps ** 0.75 * linalg.diagonal(cov).detach())
        slope = product(linalg.solve_lower(root, spread[:, :size, size:]).mT, linalg.inverse_lower(root))
        left = torch.cat([-slope, linalg.identity(size, mean)], -1)
        earlier = linalg.sandwich(left, spread) + linalg.sandwich(slope, later)
    return pack(mean[:, size:] + product(slope, offset[..., None])[..., 0], earlier)


def backwards(start: Tensor, joints: list[Tensor], factored: bool) -> Iterator[Tensor]:
    """The smoothed mean and covariance, packed, before each of `joints`, from the last back. Empties the list.

    `start` is the belief before the first of them.
    """
    error, step_back = None, replayed(functools.partial(_step_back, factored=factored), len(joints), start.device)
    while joints:
        error = step_back(joints.pop(), error)
        (mean, spread), (offset, later) = unpack(without_passengers(joints[-1]) if joints else start), unpack(error)
        if factored:
            offset, later = (spread @ offset[..., None])[..., 0], linalg.gram(spread @ later)
        yield pack(mean + offset, later)


def reported(smoothed: Tensor, angles: tuple[bool, ...], bounds: Bounds | None) -> tuple[Tensor, Tensor]:
    """The model's own states, as many as `angles` has flags, within their bounds and with their angles wrapped."""
    mean, cov = smoothed[:, 0, : len(angles)], smoothed[:, 1 : 1 + len(angles), : len(angles)]
    return wrap(project(mean, cov, bounds) if bounds else mean, angles), cov
