"""Gaussian sums: split where the function is too nonlinear for one Gaussian, and merge again after the reading."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import linalg
from ..moments.linearise import wrap
from .algebra import Feed, TorchStage, spread_of
from .belief import pack, unpack

# A split gives three parts at −√3 a, 0 and √3 a standard deviations, which keeps the moments up to the fifth.
_WEIGHTS = (1 / 6, 2 / 3, 1 / 6)
_WIDEST = 0.85  # a, at most
_TOO_NONLINEAR = 0.01  # the share of a variance in Ω at which a split is widest


class Mixture(NamedTuple):
    weights: Tensor  # (..., K), which add up to 1
    packed: Tensor  # (..., K, N + 1, N), means and covariances

    @classmethod
    def of(cls, packed: Tensor, count: int) -> "Mixture":
        """One Gaussian, as `count` equal components."""
        batch = packed.shape[:-2]
        return cls(packed.new_full((*batch, count), 1 / count), packed[..., None, :, :].expand(*batch, count, -1, -1))


def collapse(mixture: Mixture, angles: Sequence[bool]) -> Tensor:
    """The Gaussian of the same mean and covariance, packed."""
    weights, (means, covs) = mixture.weights[..., None], unpack(mixture.packed)
    heaviest = means.take_along_dim(weights.argmax(-2, keepdim=True), -2)
    offsets = wrap(means - heaviest, angles)
    shift = (weights * offsets).sum(-2, keepdim=True)
    cov = (weights[..., None] * covs).sum(-3) + (weights * (offsets - shift)).mT @ (offsets - shift)
    return pack(wrap((heaviest + shift)[..., 0, :], angles), linalg.symmetric(cov))


def each_component(feed: Feed, count: int) -> Feed:
    return Feed(*(None if x is None else x[:, None].expand(-1, count, *x.shape[1:]).flatten(0, 1) for x in feed))  # type: ignore[arg-type]


@torch.no_grad()
def _split_offsets(stage: TorchStage, packed: Tensor, feed: Feed) -> Tensor:
    """(batch, r): a times the whitened direction of the input along which the gain changes most."""
    (mean, cov, known), size, linearise = stage.input_of(packed, feed), stage.stage.size, stage.curved
    root, noise = linalg.cholesky(cov), stage.noise(packed[:, 0], feed)[0]
    out = linearise(mean, root, None, known)
    assert out.residual is not None
    # A predict is judged against the new state's covariance, and an update against what blurs the reading.
    residual = out.residual[:, :size, :size]
    scale = noise + (residual if stage.stage.measures else spread_of(out, None, size))
    if feed.z is not None:
        seen = ~feed.z.isnan()
        scale = torch.where(seen[:, None] & seen[..., None], scale, 0)
    whiten = linalg.inverse_lower(linalg.cholesky(scale + 1e-9 * torch.diag_embed(linalg.diagonal(scale))))
    nonlinearity = linalg.diagonal(whiten @ residual @ whiten.mT).sum(-1).nan_to_num(0, 0, 0).clamp(min=0)
    # Power iteration on the second differences, from the direction that the outputs see most of.
    direction, columns = _strongest(whiten @ out.gain[:, :size]), torch.cat([root.mT, -root.mT], 1)
    for _ in range(2):
        along = (root @ direction[..., None]).mT
        points = mean[:, None] + torch.cat([columns + along, columns - along], 1)
        values = linearise.function.evaluate(
            linearise.constants, points, known[:, None].expand(-1, points.shape[1], -1)
        )
        a, b, c, d = values[..., :size].chunk(4, 1)
        direction = _strongest(whiten @ wrap(a - b - c + d, stage.stage.angles).mT)
    return direction * (_WIDEST * (nonlinearity / _TOO_NONLINEAR).clamp(max=1).sqrt())[:, None]


def _strongest(matrix: Tensor) -> Tensor:
    """The first right singular vector, by repeated squaring."""
    matrix = matrix.nan_to_num(0, 0, 0)
    power = matrix.mT @ matrix + torch.finfo(matrix.dtype).tiny ** 0.25
    for _ in range(6):
        power = power / linalg.diagonal(power).sum(-1)[:, None, None]
        power = power @ power
    column = power.take_along_dim(linalg.diagonal(power).argmax(-1)[:, None, None], -1)[..., 0]
    return column / column.norm(dim=-1, keepdim=True)


def split(stage: TorchStage, mixture: Mixture, feed: Feed) -> Mixture:
    """Three parts for each component. They coincide where the function is linear over it."""
    tracks, count = mixture.weights.shape
    packed, feed = mixture.packed.flatten(0, 1), each_component(feed, count)
    (mean, cov), own = unpack(packed), len(stage.inputs)
    inverse = linalg.inverse_lower(linalg.cholesky(stage.input_of(packed, feed)[1][:, :own, :own]))
    slopes = torch.stack([cov[..., i] for i in stage.inputs], -1) @ inverse.mT  # of the state against the white input
    shift = slopes @ _split_offsets(stage, packed, feed)[:, :own, None]
    parts = [pack(mean + side * math.sqrt(3) * shift[..., 0], cov - shift @ shift.mT) for side in (-1, 0, 1)]
    weights = torch.cat([weight * mixture.weights for weight in _WEIGHTS], 1)
    return Mixture(weights, torch.cat([part.unflatten(0, (tracks, count)) for part in parts], 1))


def _pooled(a: Mixture, b: Mixture, angles: Sequence[bool]) -> Mixture:
    """Merge each component of `a` with the matching one of `b`. Their axes broadcast."""
    (mean_a, cov_a), (mean_b, cov_b), total = unpack(a.packed), unpack(b.packed), a.weights + b.weights
    share = torch.where(total > 0, b.weights / torch.where(total > 0, total, 1), 0.5)[..., None]
    apart = wrap(mean_b - mean_a, angles)
    between = (share * (1 - share) * apart)[..., None] * apart[..., None, :]
    return Mixture(total, pack(mean_a + share * apart, cov_a + share[..., None] * (cov_b - cov_a) + between))


def merge(mixture: Mixture, count: int, size: int, angles: Sequence[bool]) -> Mixture:
    """Down to `count` components. Each merge takes the pair that loses least, by Runnalls's bound on the divergence.

    The loss is judged on the first `size` states.
    """
    jitter = torch.diag_embed(linalg.diagonal(collapse(mixture, angles)[:, 1 : size + 1, :size].detach()))
    jitter = linalg.rounding(jitter) ** 0.5 * jitter + torch.diag_embed((linalg.diagonal(jitter) <= 0).to(jitter))

    def cost(parts: Mixture) -> Tensor:
        root = torch.linalg.cholesky_ex(parts.packed[..., 1:, :] + jitter[:, None, None])[0]
        return parts.weights * linalg.diagonal(root).log().sum(-1)

    while (held := mixture.weights.shape[1]) > count:
        weights, corners = mixture.weights.detach(), mixture.packed.detach()[..., : size + 1, :size]
        costs = cost(
            _pooled(
                Mixture(weights[:, None], corners[:, None]), Mixture(weights[..., None], corners[:, :, None]), angles
            )
        )
        alone = linalg.diagonal(costs) / 2
        losses = (costs - alone[:, None] - alone[..., None]).nan_to_num(1e30, 1e30, 1e30)
        losses = losses + torch.full_like(losses, math.inf).tril()
        pair = losses.flatten(1).argmin(1, keepdim=True)
        first, second = pair // held, pair % held
        places = torch.arange(held, device=pair.device)
        others = ((places == first) | (places == second)).to(torch.int8).argsort(stable=True)[:, : held - 2]
        pooled = _pooled(_pick(mixture, first), _pick(mixture, second), angles)
        mixture = Mixture(*(torch.cat(parts, 1) for parts in zip(_pick(mixture, others), pooled, strict=True)))
    return mixture


def _pick(mixture: Mixture, indices: Tensor) -> Mixture:
    return Mixture(mixture.weights.gather(1, indices), mixture.packed.take_along_dim(indices[..., None, None], 1))


def with_passengers(mixture: Mixture, angles: Sequence[bool]) -> Mixture:
    """As for one Gaussian, with each component's error measured from the mean of the whole."""
    means, covs = unpack(mixture.packed)
    offsets = wrap(means - collapse(mixture, angles)[..., :1, :], angles)
    return Mixture(mixture.weights, pack(torch.cat([means, offsets], -1), covs.tile(2, 2)))
