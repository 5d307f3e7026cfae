"""Keep a mean within bounds.

The mean moves to the most probable point of the box, and the covariance stays. Truncating the density instead would
count the bound as fresh evidence at every step, and push a state that rests on it away.
"""

import math

import torch
from torch import Tensor

Bounds = tuple[tuple[float, ...], tuple[float, ...]]  # the lower and the upper ones, for each of the model's states

_SWEEPS = 200
_DEVICE_SWEEPS = 20  # where asking whether it has converged would mean waiting


def project(mean: Tensor, rows: Tensor, bounds: Bounds) -> Tensor:
    """Hildreth's method, one bound at a time. `rows` (batch, n, N) are the first of the covariance of `mean`."""
    limits = {
        i: (low, high) for i, (low, high) in enumerate(zip(*bounds, strict=True)) if low > -math.inf or high < math.inf
    }
    pushes = {i: torch.zeros_like(mean[:, 0]) for i in limits}
    on_cpu, tolerance = mean.device.type == "cpu", torch.finfo(mean.dtype).eps ** 1.5
    for _ in range(1 if len(limits) < 2 else _SWEEPS if on_cpu else _DEVICE_SWEEPS):
        moved = False
        for i, (low, high) in limits.items():
            var, free = rows[:, i, i], mean[:, i] - pushes[i]
            change = (free.clamp(low, high) - free - pushes[i]) * (var > 0)
            mean = mean + rows[:, i] * (change / torch.where(var > 0, var, 1))[:, None]
            pushes[i] = pushes[i] + change
            moved = moved or not on_cpu or bool((change * change > tolerance * var).any())
        if not moved:
            break
    return torch.stack([x.clamp(*limits[i]) if i in limits else x for i, x in enumerate(mean.unbind(-1))], -1)
