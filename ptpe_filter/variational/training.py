"""Climb a network's evidence lower bound."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ..arrays import ArrayLike
from ..errors import require_integer
from ..learning.descent import require_rate, schedule
from ..learning.progress import progress_bar
from .network import Network, examples, lower_bound, standardise


def _batches(count: int, size: int, seed: int) -> Iterator[Tensor]:
    """Row numbers, without end: each pass over the data is shuffled, and cut into nearly equal batches."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator, device="cpu").tensor_split(math.ceil(count / size))


def train(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    u: ArrayLike = None,
    *,
    updates: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 0.02,
    seed: int = 0,
    progress: bool | None = None,
) -> np.ndarray:
    """Train `net` in place, by Adam on its evidence lower bound. The first call also standardises it to the data.

    If training diverges, `net` is left as it was. After Ctrl-C it keeps what it has learned.

    Args:
        net: The network.
        x: (..., inputs).
        y: (..., outputs). For dynamics, the states that follow `x`, also where the network is residual.
        u: (..., controls).
        updates: How many steps Adam takes.
        batch_size: The most rows in one update.
        learning_rate: Adam's highest rate. It warms up, then falls along half a cosine.
        seed: For the order of the rows.
        progress: Whether to draw a progress bar. By default, only on a terminal.

    Returns:
        (updates,), the bound per row as estimated from each batch.
    """
    if not isinstance(net, Network):
        raise TypeError(f"net must be a variational Network, got {type(net).__name__}")
    require_integer("updates", updates, 1, 10**8)
    require_integer("batch_size", batch_size, 1, 2**62)
    require_integer("seed", seed, 0, 2**62)
    require_rate(learning_rate)
    features, targets = (part.detach() for part in examples(net, x, y, u))
    if (count := len(features)) < 2:
        raise ValueError("training needs at least 2 rows, got 1")
    if not (weights := [weight for weight in net.parameters() if weight.requires_grad]):
        raise ValueError("net has no parameters that require gradients")
    before, bounds = copy.deepcopy(net.state_dict()), np.empty(updates)
    standardise(net, features, targets)
    optimiser = torch.optim.Adam(weights, learning_rate, betas=(0.9, 0.99), fused=True)
    with torch.enable_grad(), progress_bar("Training", updates, "updates", progress) as bar:
        for update, rows in zip(range(updates), _batches(count, batch_size, seed), strict=False):
            optimiser.zero_grad()
            bound = lower_bound(net, features[rows], targets[rows], count) / count
            (-bound).backward()
            bounds[update] = bound.item()
            if not math.isfinite(bounds[update] + nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).item()):
                net.load_state_dict(before)
                optimiser.zero_grad()
                raise ValueError(f"training diverged at update {update}: try a learning_rate below {learning_rate}")
            optimiser.param_groups[0]["lr"] = learning_rate * schedule(update / updates)
            optimiser.step()
            bar.set_postfix_str(f"ELBO per row {bounds[update]:.3f}", refresh=False)
            bar.update()
    optimiser.zero_grad()
    return bounds
