"""The expansion of the unit "table", integrated piece by piece. native/core/tables.h has the same rule.

The belief's range is cut at even steps and at every edge of the table. Between two cuts the integrand is a polynomial
times the density, for which Gauss-Legendre nodes are all but exact. The cuts move smoothly with the mean and the
deviation, so the moments and their gradients are right at kinks and jumps too, and no length but s enters.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..arrays import device_constant
from ..program.pointwise import normal_density
from ..program.tables import TOLERANCE, TableKind, piece_at, value_and_secant
from .expansion import Expansion, hermite, rounding_allowance

_RANGE = 8.0  # standard deviations on each side, beyond which lies 1e-15 of a belief
_FEWEST_STEPS = 8  # across that range. Each order above the usual ones adds one, to follow its polynomial's waves.
_RULE = tuple(map(tuple, np.polynomial.legendre.leggauss(8)))  # nodes and weights on [−1, 1]
_RULE_ERROR = 1e-9  # bounds the rule's relative error in a variance
_MARGINS = {TableKind.REACH: 4.0, TableKind.DOMAIN: 0.0, TableKind.STAND_IN: _RANGE}  # deviations from mean to an end
_ACCELERATOR_CUTS = 64  # at edges. Counting those that a belief covers would wait for the device.
_HOST_INTERVALS, _ACCELERATOR_INTERVALS = 2**14, 2**21  # at once, which keeps to the cache, or bounds the memory


def table_series(mean: Tensor, s: Tensor, top: int, edges: Tensor, coefficients: Tensor, kind: float = 0) -> Expansion:
    """Orders up to `top`. The mean is NaN for a belief that this kind of table does not cover."""
    margin = _MARGINS[TableKind(int(kind))] * s
    covered = (mean - margin >= edges[0]) & (mean + margin <= edges[-1])
    if kind == TableKind.STAND_IN:
        covered = covered & (s > 0)
    means = torch.where(covered, mean, (edges[0] + edges[-1]) / 2).reshape(-1, 1)
    deviations = torch.where(covered, s, 0).reshape(-1, 1)
    first = torch.bucketize((means - _RANGE * deviations).detach(), edges)
    count = torch.bucketize((means + _RANGE * deviations).detach(), edges, right=True) - first
    cuts = int(pad(count.flatten(), (0, 1)).max()) if _on_host(mean) else min(len(edges), _ACCELERATOR_CUTS)
    rows = max(1, (_HOST_INTERVALS if _on_host(mean) else _ACCELERATOR_INTERVALS) // (cuts + _FEWEST_STEPS))
    chunks = zip(*(x.split(rows) for x in (means, deviations, first, count)), strict=True)
    integrate = functools.partial(_integrate, cuts=cuts, top=top, edges=edges, coefficients=coefficients)
    parts = torch.cat([integrate(*chunk) for chunk in chunks], -1)
    centre, gain, residual, *orders = parts.reshape(top + 2, *mean.shape).unbind()
    return Expansion(torch.where(covered, centre, math.nan), gain, orders, residual)


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


def _intervals(mean: Tensor, s: Tensor, chosen: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes ξ and weights (rows, intervals, nodes), and how many of the edges `chosen` lie left of each interval."""
    offsets = chosen - mean
    near = offsets.abs() < _RANGE * s
    at_edges = torch.where(near, offsets, 0) / torch.where(near, s, 1)
    at_edges = torch.where(near, at_edges, torch.where(offsets > 0, _RANGE, -_RANGE))
    even = device_constant(tuple(_RANGE * (2 * i / steps - 1) for i in range(steps + 1)), mean.dtype, mean.device)
    cuts, origin = torch.cat([at_edges, even.expand(len(mean), -1)], -1).sort(stable=True)
    nodes, weights = device_constant(_RULE, mean.dtype, mean.device)
    half = cuts.diff()[..., None] / 2
    xi = torch.addcmul(cuts[:, :-1, None], half, 1 + nodes)
    return xi, half * weights * normal_density(xi), (origin[:, :-1] < chosen.shape[1]).cumsum(-1)


def _integrate(
    mean: Tensor, s: Tensor, first: Tensor, count: Tensor, cuts: int, top: int, edges: Tensor, coefficients: Tensor
) -> Tensor:
    """The mean, gain, residual and orders (top + 2, rows), of beliefs (rows, 1) over `count` edges from `first` on."""
    stride = ((count + cuts - 1) // max(cuts, 1)).clamp(min=1)  # above 1 only on an accelerator
    places = stride * torch.arange(cuts, device=mean.device)
    chosen = torch.where(places < count, edges[(first + places).clamp(max=len(edges) - 1)], math.inf)
    xi, weights, passed = _intervals(mean, s, chosen, max(_FEWEST_STEPS, top + 3))
    piece = (first - 1 + passed).clamp(0, len(edges) - 2)[..., None]
    mean, s = mean[..., None], s[..., None]
    if not _on_host(mean) and cuts < len(edges):  # an interval may hold several pieces
        piece = torch.where(stride[..., None] > 1, piece_at(mean + s * xi, edges), piece)
    value, slope, change = _changes(mean, s * xi, piece, edges, coefficients)
    weighted, s = weights * change, s.flatten()
    shift, linear, *orders = (term.sum((1, 2)) for term in hermite(weighted, xi, 1.0, top + 1))
    square = (weighted * change).sum((1, 2)) * (1 - _RULE_ERROR - rounding_allowance(s))
    gain = torch.where(s > 0, linear / torch.where(s > 0, s, 1), slope.flatten())
    return torch.stack([value.flatten() + shift, gain, square - shift**2 - linear**2, *orders])


def _changes(
    mean: Tensor, offsets: Tensor, piece: Tensor, edges: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """φ(μ), φ'(μ) and φ(μ + offsets) − φ(μ), which keeps its digits however small the offsets are."""
    home = piece_at(mean, edges)
    own, terms, low, high = coefficients[home], coefficients[piece], edges[piece], edges[piece + 1]
    value, slope = value_and_secant(mean, 0.0, edges[home], edges[home + 1], own.unbind(-1))
    start = torch.where(mean < low, low, torch.where(mean >= high, high, mean))  # each piece's nearest point
    offsets = (offsets + (mean - start)).clamp(low - start, high - start)
    there, secant = value_and_secant(start, offsets, low, high, terms.unbind(-1))
    # Pieces meet only to the error of their fit, which a narrow belief would take for a jump.
    seam = (4 * TOLERANCE + 4 * torch.finfo(mean.dtype).eps) * (own.abs().sum(-1) + terms.abs().sum(-1))
    rise, tangent = there - value, (slope * (start - mean)).detach()
    rise = torch.where((rise - tangent).abs() <= seam, tangent + (rise - rise.detach()), rise)
    return value, slope, torch.addcmul(rise, secant, offsets)
