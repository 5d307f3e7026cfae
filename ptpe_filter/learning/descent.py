"""The optimisers that use autograd: L-BFGS on the exact gradient, and Adam block by block."""

import math

import numpy as np
import torch
from scipy.optimize import minimize

from .search import NEGLIGIBLE, Search

_MOST_SETBACKS = 8


def lbfgs(search: Search, epochs: int) -> None:
    """Climb until the steps gain nothing."""
    unknowns, start, level, first = search.unknowns, search.summit, search.highest, search.epochs
    scale, count = unknowns.scale, sum(search.likelihood.log.lengths)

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
