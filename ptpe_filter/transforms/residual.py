"""The residual covariance Ω = T R Tᵀ, with R_ij = Σ_k a_k^i a_k^j ρ_ij^k over all pairs of units (Mehler's series)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_TILE = {"cpu": 2**19}  # entries of R at a time: within the cache on a CPU
_DEVICE_TILE = 2**26


class Source(NamedTuple):
    """The residuals of a block of units."""

    direction: Tensor  # (batch, r, size): each input's gain over its standard deviation
    dual: Tensor  # the metric times `direction`, so that ρ = directionᵀ dual
    orders: list[Tensor]  # a_2, a_3, ..., each (batch, size)
    lone: Tensor  # (batch, size): variance that is correlated with nothing


def residual_covariance(sources: Sequence[Source], slopes: Sequence[Tensor]) -> Tensor:
    """Ω (batch, m, m), from the slopes T (batch, m, size) of the output against each source."""
    count = max(len(source.orders) for source in sources)
    padded = [[*s.orders, *[torch.zeros_like(s.lone)] * (count - len(s.orders))] for s in sources]
    orders = torch.cat([torch.stack(each, 1) for each in padded], -1)
    direction, dual, lone = (torch.cat([s[i] for s in sources], -1) for i in (0, 1, 3))  # type: ignore[misc]
    slope = torch.cat(tuple(slopes), -1)
    cov = contract(direction, dual, orders, slope) + (slope * lone[:, None]) @ slope.mT
    return (cov + cov.mT) / 2


def contract(direction: Tensor, dual: Tensor, orders: Tensor, slope: Tensor) -> Tensor:
    """T R Tᵀ, a tile of R at a time. `direction`, `dual`: (batch, r, N); `orders`: (batch, K, N); T: (batch, m, N)."""
    size, budget = slope.shape[-1], _TILE.get(slope.device.type, _DEVICE_TILE)
    rows = min(size, max(1, budget // size))
    tracks = max(1, budget // (rows * size))
    parts = []
    for d, e, a, t in zip(*(x.split(tracks) for x in (direction, dual, orders, slope)), strict=True):
        total: Tensor | float = 0.0
        for start in range(0, size, rows):
            tile = slice(start, start + rows)
            rho = d[..., tile].mT @ e
            series = a[:, -1, tile, None] * a[:, -1, None]
            for k in range(a.shape[1] - 2, -1, -1):
                series = torch.addcmul(series * rho, a[:, k, tile, None], a[:, k, None])
            total = total + t[..., tile] @ ((series * rho * rho) @ t.mT)
        parts.append(torch.as_tensor(total))
    return torch.cat(parts)
