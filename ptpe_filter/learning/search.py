"""The optimisers: quasi-Newton for a few unknowns, and Adam for networks."""

import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from .likelihood import Likelihood, Pass

_NEGLIGIBLE = 1e-3  # in log-likelihood: what moving 0.05 standard errors from the maximum costs
_MOST_SETBACKS = 8


class Search:
    """Remembers the best point seen, and the log-likelihood after each epoch."""

    def __init__(self, likelihood: Likelihood, first: Pass, bar: Any) -> None:
        self.likelihood, self.unknowns, self._bar = likelihood, likelihood.unknowns, bar
        self.best: Tensor | None = None  # None while nothing has beaten the model as it was given
        self.highest, self.history = first.total, [first.total]

    def visit(self, vector: Tensor) -> Pass:
        result = self.likelihood.run(vector)
        if result.total > self.highest:
            self.best, self.highest = vector.detach().clone(), result.total
        return result

    def height(self, vector: Tensor) -> float:
        """The log-likelihood, or −∞ where the filter fails."""
        try:
            return self.visit(vector).total
        except ValueError:
            return -math.inf

    @property
    def summit(self) -> Tensor:
        return (self.unknowns.origin if self.best is None else self.best).clone()

    @property
    def epochs(self) -> int:
        return len(self.history) - 1

    def end_epoch(self, value: float) -> None:
        self.history.append(value)
        self._bar.set_postfix_str(f"log-likelihood {self.highest:.7g}", refresh=False)
        self._bar.update()


def _moved(vector: Tensor, where: int | list[int], change: float) -> Tensor:
    moved = vector.clone()
    moved[where] += change
    return moved


def _differences(search: Search, vector: Tensor, centre: float, steps: Tensor) -> Tensor:
    """The gradient by central differences, or one-sided ones next to where the filter fails."""
    slopes = torch.zeros_like(vector)
    for i, step in enumerate(steps.tolist()):
        sides = []
        for change in (step, -step):
            point = search.unknowns.set_weights(_moved(vector, i, change))
            height = search.height(point)
            sides.append((float(point[i]), height) if math.isfinite(height) else (float(vector[i]), centre))
        (right, high), (left, low) = sides
        slopes[i] = (high - low) / (right - left) if right != left else 0
    return slopes


def _weight_scale(search: Search, vector: Tensor, centre: float, i: int, drop: float) -> float:
    """The change of one weight that would cost about `drop`, judged by the curvature. This makes units irrelevant."""
    size = abs(float(vector[i])) or 1.0
    step = 1e-2 * size
    for _ in range(6):
        bend = abs(centre - sum(search.height(_moved(vector, i, change)) for change in (step, -step)) / 2)
        if bend < drop:
            break
        step /= 30
    return min(10 * size, step * math.sqrt(drop / bend)) if 0 < bend < math.inf else size


def _raise_variances(search: Search, groups: list[list[int]]) -> None:
    """A variance that is far too small has no slope in its log, so try it tenfold larger for as long as that does no harm."""
    for group in groups:
        start = search.summit
        for decades in range(1, 25):
            if search.height(_moved(start, group, decades * math.log(10) / 2)) < search.highest - _NEGLIGIBLE:
                break


def quasi_newton(search: Search, epochs: int, *, by_differences: bool) -> bool:
    """L-BFGS, restarted with fresh scales until that gains nothing. Returns whether it converged."""
    covariances = [group for group in search.unknowns.deviations if group]
    if covariances:
        _raise_variances(search, [[i for group in covariances for i in group]])
    while search.epochs < epochs:
        before = search.highest
        _climb(search, epochs - search.epochs, by_differences)
        _raise_variances(search, [[i] for group in covariances for i in group])
        if search.highest - before < 10 * _NEGLIGIBLE:
            return True
    return False


def _climb(search: Search, epochs: int, by_differences: bool) -> None:
    unknowns, start, level = search.unknowns, search.summit, search.highest
    scale, count = unknowns.scale.clone(), sum(search.likelihood.log.lengths)
    least = torch.zeros_like(scale)
    if by_differences:
        for i in range(unknowns.first_weight, len(scale)):
            scale[i] = _weight_scale(search, start, level, i, count)
        if unknowns.weights:
            rounding = max(torch.finfo(weight.dtype).eps for weight in unknowns.weights)
            least[unknowns.first_weight :] = 4 * rounding * start[unknowns.first_weight :].abs()

    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        vector = unknowns.set_weights(start + scale * torch.from_numpy(position).to(scale))
        try:
            result = search.visit(vector)
            if by_differences:
                slopes = _differences(search, vector, result.total, torch.maximum(1e-4 * scale, least))
            else:
                slopes = search.likelihood.gradient(vector, result)
        except ValueError:
            if not position.any():
                raise
            return (search.highest - level) / count + 1, np.zeros_like(position)  # worse than the start: step back
        return (level - result.total) / count, -(slopes * scale).double().numpy(force=True) / count

    def after_epoch(_: np.ndarray) -> None:
        search.end_epoch(search.highest)
        if search.epochs - first >= 3 and search.highest - search.history[-4] < _NEGLIGIBLE:
            raise StopIteration

    first, options = search.epochs, {"maxiter": epochs, "maxcor": 50, "ftol": 0, "gtol": _NEGLIGIBLE / count}
    minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", callback=after_epoch, options=options)
    if search.epochs == first:
        search.end_epoch(search.highest)


def schedule(done: float) -> float:
    """The share of the learning rate: a short warm-up, then half a cosine."""
    return min(1, 0.02 + done / 0.05) * (1 + math.cos(math.pi * done)) / 2


def adam(search: Search, epochs: int, rate: float, seed: int) -> None:
    """An update for each block, in random order. A setback returns to the best point, at half the rate."""
    likelihood, unknowns, shuffler = search.likelihood, search.unknowns, np.random.default_rng(seed)
    scale = unknowns.scale.clone()
    scale[: unknowns.first_weight] *= 10  # the noise has further to go than any one weight
    start, position, setbacks = search.summit, torch.zeros_like(scale), 0
    optimiser, usual = torch.optim.Adam([position], betas=(0.9, 0.99)), 0.0
    latest, blocks = search.visit(start), likelihood.blocks
    while search.epochs < epochs:
        try:
            for done, i in enumerate(shuffler.permutation(len(blocks))):
                vector = start + scale * position
                slopes = scale * likelihood.block_gradient(
                    vector, blocks[i], latest.starts[i], {}, tolerance=0.2, sweeps=3
                )
                # Gradients shrink a millionfold as the noise settles, so measure each against the recent ones.
                length = float(slopes.norm()) or 1.0
                usual = 0.8 * usual + 0.2 * min(length, 3 * usual) if usual else length
                position.grad = -slopes / max(usual, length / 3)
                optimiser.param_groups[0]["lr"] = rate * schedule((search.epochs + done / len(blocks)) / epochs)
                optimiser.step()
            latest = search.visit(start + scale * position)
        except ValueError:
            if (setbacks := setbacks + 1) > _MOST_SETBACKS:
                raise
            start, rate = search.summit, rate / 2
            position.zero_()
            optimiser.state.clear()
            latest = search.visit(start)
        search.end_epoch(latest.total)
