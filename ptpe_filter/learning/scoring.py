"""Fisher scoring, from finite differences of the filter's predictions. It needs no autograd, so it runs natively."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import linalg
from ..filters.track import Track
from .search import NEGLIGIBLE, Search, moved
from .unknowns import Unknowns

_LONGEST_STEP = 3.0  # in a log standard deviation or a correlation's slope


class _Whitener:
    """Expresses a change in a block's predicted readings N(μ, S) in the metric of the Fisher information.

    With S = L Lᵀ, the information is Σ |L⁻¹ dμ|² + ½ |L⁻¹ dS L⁻ᵀ|² over the readings that are present.
    """

    def __init__(self, track: Track, seen: dict[str | None, Tensor]) -> None:
        self._seen = seen
        self._centres = self._predictions(track)
        self._inverses = [linalg.inverse_lower(linalg.cholesky(cov)) for _, cov in self._centres]

    def _predictions(self, track: Track) -> list[tuple[Tensor, Tensor]]:
        found = []
        for sensor, seen in self._seen.items():
            mean, cov = (x if sensor is None else x[sensor] for x in (track.z_mean, track.z_cov))
            steps = seen.any(-1)
            own = seen[steps]
            found.append((mean[steps].where(own, 0), cov[steps].where(own[:, None] & own[..., None], 0)))
        return found

    def change(self, track: Track) -> Tensor:
        parts = []
        for now, centre, inverse in zip(self._predictions(track), self._centres, self._inverses, strict=True):
            parts += [inverse @ (now[0] - centre[0])[..., None], inverse @ (now[1] - centre[1]) @ inverse.mT / 2**0.5]
        return torch.cat([part.flatten() for part in parts])


def _derivatives(search: Search, vector: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and the Fisher information. The runs advance together, so one block is held at a time."""
    likelihood = search.likelihood
    points = [search.unknowns.set_weights(moved(vector, i, step)) for i, step in enumerate(steps.tolist())]
    taken = torch.stack([point[i] - vector[i] for i, point in enumerate(points)])
    runs = [likelihood.tracks(point, readings=True) for point in points]
    slopes, information = torch.zeros_like(vector), vector.new_zeros(len(vector), len(vector))
    for block, (_, centre) in zip(likelihood.blocks, likelihood.tracks(vector, readings=True), strict=True):
        whitener, changes = _Whitener(centre, likelihood.log.seen(block)), []
        for i, run in enumerate(runs):
            try:
                _, track = next(run)
            except ValueError:  # at the edge of where the filter works: look the other way, or else hold it still
                return _derivatives(search, vector, moved(steps, i, -float(steps[i]) * (2 if steps[i] > 0 else 1)))
            slopes[i] += (track.log_likelihood - centre.log_likelihood).sum()
            changes.append(whitener.change(track))
        information += linalg.gram(torch.stack(changes))
    rate = torch.where(taken != 0, 1 / taken, 0)
    return slopes * rate, information * rate * rate[:, None]


def _probes(unknowns: Unknowns, vector: Tensor, curvature: Tensor) -> Tensor:
    """A small share of each unknown's standard error or size, but enough to change a weight of low precision."""
    sizes, least = unknowns.scale.clone(), torch.zeros_like(vector)
    if unknowns.weights:
        first, rounding = unknowns.first_weight, max(torch.finfo(weight.dtype).eps for weight in unknowns.weights)
        sizes[first:] = torch.where(vector[first:] != 0, vector[first:].abs(), 1)
        least[first:] = 2 * rounding * vector[first:].abs()
    informed = torch.minimum(2e-3 * curvature.rsqrt(), 1e-2 * sizes)
    return torch.where(curvature > 0, informed, 1e-5 * sizes).maximum(least)


def _reach(unknowns: Unknowns, vector: Tensor) -> Tensor:
    """How far one step may move each unknown. Without a limit, a saturated unit's weights would run off to infinity."""
    first, weights = unknowns.first_weight, vector[unknowns.first_weight :]
    parts = [torch.where(unknowns.in_covariances[:first], _LONGEST_STEP, math.inf).to(vector)]
    for own in weights.split([weight.numel() for weight in unknowns.weights]):
        parts.append(own.abs().maximum(own.abs().mean()) if own.any() else torch.full_like(own, math.inf))
    return torch.cat(parts)


def _advance(search: Search, start: Tensor, step: Callable[[float], Tensor], damping: float) -> float:
    """Try dampings around the last one, then longer steps: a run costs far less than the derivatives.

    Returns the damping that did best.
    """
    level = search.highest
    heights = {damping: search.height(start + step(damping))}
    for factor in (1 / 4, 4):
        latest = damping
        while 1e-12 < (trial := latest * factor) < 1e24:
            heights[trial] = search.height(start + step(trial))
            no_better = heights[trial] <= heights[latest] + NEGLIGIBLE / 100
            if (no_better and (factor < 1 or search.highest > level)) or abs(heights[trial] - level) < NEGLIGIBLE / 100:
                break
            latest = trial
    damping = max(heights, key=heights.__getitem__)
    reached, change = heights[damping], 2 * step(damping)
    while math.isfinite(reached) and (further := search.height(start + change)) > reached:
        reached, change = further, 2 * change
    return damping


def _stepper(slopes: Tensor, information: Tensor, metric: Tensor, reach: Tensor) -> Callable[[float], Tensor]:
    """From a damping λ to the step (information + λ metric)⁻¹ gradient, shortened to stay within reach."""
    unit = torch.where(metric > 0, metric.rsqrt(), 0)
    values, axes = torch.linalg.eigh((information * unit * unit[:, None]).cpu().double().nan_to_num(0, 0, 0))
    values, axes = values.clamp(min=0).to(unit), unit[:, None] * axes.to(unit)

    def step(damping: float) -> Tensor:
        change: Tensor = axes @ (slopes @ axes / (values + damping))
        return change / (change / reach).abs().max().clamp(min=1)

    return step


def climb(search: Search, epochs: int) -> None:
    """Scoring steps with Levenberg and Marquardt's damping, until they gain nothing."""
    unknowns, first = search.unknowns, search.epochs
    curvature, metric, damping = torch.zeros_like(unknowns.origin), torch.zeros_like(unknowns.origin), 1e-2
    while search.epochs < epochs and not search.has_settled(first):
        start, level = unknowns.set_weights(search.summit), search.highest
        slopes, information = _derivatives(search, start, _probes(unknowns, start, curvature))
        curvature, reach = information.diagonal(), _reach(unknowns, start)
        # These terms hold back an unknown with next to no effect, whose long step would shorten all the others.
        information = information + torch.diag(slopes.abs() / reach)
        metric = torch.maximum(0.9 * metric, information.diagonal() + unknowns.in_covariances)
        damping = _advance(search, start, _stepper(slopes, information, metric, reach), damping)
        search.end_epoch(search.highest)
        if search.highest - level < NEGLIGIBLE / 10:
            return
