"""The optimisers that use autograd: L-BFGS on the exact gradient, and Adam block by block."""

import math
import numbers

import numpy as np
import torch
from scipy.optimize import minimize

from .search import NEGLIGIBLE, Search

_MOST_SETBACKS = 8


def lbfgs(search: Search, epochs: int) -> None:
    """Take L-BFGS steps from the best point, until they gain nothing or `epochs` are spent in all."""
    parameters, start, level, first = search.parameters, search.best, search.highest, search.epochs
    scale, count = parameters.scale, sum(search.likelihood.readings.track_lengths)

    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        vector = start + scale * torch.from_numpy(position).to(scale)
        try:
            result = search.visit(vector)
            slopes = search.likelihood.gradient(vector, result)
        except ValueError:
            if not position.any():
                raise
            return 1.0, np.zeros_like(position)  # worse than the start, so the line search steps back
        return (level - result.total) / count, -(slopes * scale).cpu().double().numpy() / count

    def after_epoch(_: np.ndarray) -> None:
        search.end_epoch(search.highest)
        if search.has_settled(first):
            raise StopIteration

    options = {"maxiter": epochs - first, "maxcor": 50, "ftol": 0, "gtol": NEGLIGIBLE / count}
    minimize(loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", callback=after_epoch, options=options)
    if search.epochs == first:
        search.end_epoch(search.highest)


def require_rate(value: object) -> None:
    """Raise unless `value` can be a learning rate."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"learning_rate must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"learning_rate must be positive and finite, got {value}")


def schedule(done: float) -> float:
    """The share of the peak learning rate when a share `done` of the work is over: a warm-up, then half a cosine."""
    return min(1, 0.02 + done / 0.05) * (1 + math.cos(math.pi * done)) / 2


def adam(search: Search, epochs: int, rate: float, seed: int) -> None:
    """Make an update for each block, in random order. A failure returns to the best point, at half the rate."""
    likelihood, parameters, shuffler = search.likelihood, search.parameters, np.random.default_rng(seed)
    scale = parameters.scale.clone()
    scale[: parameters.first_weight] *= 10  # the noise has further to go than any one weight
    start, position, setbacks = search.best, torch.zeros_like(scale), 0
    optimiser, typical_length = torch.optim.Adam([position], betas=(0.9, 0.99)), 0.0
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
                typical_length = (
                    0.8 * typical_length + 0.2 * min(length, 3 * typical_length) if typical_length else length
                )
                position.grad = -slopes / max(typical_length, length / 3)
                optimiser.param_groups[0]["lr"] = rate * schedule((search.epochs + done / len(blocks)) / epochs)
                optimiser.step()
            latest = search.visit(start + scale * position)
        except ValueError:
            if (setbacks := setbacks + 1) > _MOST_SETBACKS:
                raise
            start, rate = search.best, rate / 2
            position.zero_()
            optimiser.state.clear()
            latest = search.visit(start)
        search.end_epoch(latest.total)
