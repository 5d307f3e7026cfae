"""Piecewise polynomials that stand for an elementwise function, so that both engines can evaluate it."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..nests import substitute
from ..program.tables import DEGREE
from .builder import Constant, Value
from .recipe import LIKE
from .tape import Call, Ref, Unsupported

Elementwise = Callable[[Tensor], Tensor]

_REACH = 2.0**24
_MOST_PIECES = 256  # for each doubling of the range
_TOLERANCE = 1e-11
_TAIL_DEPTH = 1e-30  # how far below its size near the origin a function's tail is followed to relative precision
_NEAR_ROOT = [16.0**-k for k in range(1, 16)]  # more edges about a root at zero: each piece spans four bits of size


@functools.cache
def _interpolation() -> tuple[Tensor, Tensor]:
    """Chebyshev nodes on [−1, 1], and the matrix that turns values there into coefficients, highest power first."""
    nodes = np.cos(np.pi * (np.arange(DEGREE + 1) + 0.5) / (DEGREE + 1))
    with torch.inference_mode(False):
        return torch.tensor(nodes), torch.tensor(np.linalg.inv(np.vander(nodes)).T)


def _sample(function: Elementwise, low: Tensor, high: Tensor, at: Tensor) -> Tensor:
    points = torch.lerp(low[:, None], high[:, None], (at.to(low) + 1) / 2)
    return function(points.reshape(-1, 1)).reshape(points.shape).to(points)


def polynomials(function: Elementwise, low: Tensor, high: Tensor) -> Tensor:
    """Coefficients (pieces, DEGREE + 1) of `function` on each piece, in a coordinate that runs from −1 to 1."""
    nodes, solve = _interpolation()
    values = _sample(function, low, high, nodes)
    centre = values.mean(-1, keepdim=True)
    return (values - centre) @ solve.to(low) + torch.nn.functional.pad(centre, (DEGREE, 0))


def _pieces(function: Elementwise, low: Tensor, high: Tensor, floor: float) -> Tensor | None:
    """Left edges of pieces that cover the intervals, halved until each fits. None if that takes too many."""
    trial = torch.tensor([-1, -0.55, 0, 0.3, 1], dtype=low.dtype, device=low.device)
    done: list[Tensor] = []
    for _ in range(40):
        truth = _sample(function, low, high, trial)
        if not truth.isfinite().all() or len(low) + sum(map(len, done)) > _MOST_PIECES:
            return None
        error = polynomials(function, low, high) @ torch.vander(trial, DEGREE + 1).T - truth
        fits = error.abs().amax(-1) <= _TOLERANCE * (truth.abs().amax(-1) + floor)
        done.append(low[fits])
        if fits.all():
            return torch.cat(done)
        low, high = low[~fits], high[~fits]
        low, high = torch.cat([low, (low + high) / 2]), torch.cat([(low + high) / 2, high])
    return None


@torch.no_grad()
def choose_edges(function: Elementwise, name: str, device: torch.device) -> Tensor:
    """Edges of pieces that fit `function` from −reach to reach, with the reach doubled for as long as it stays tame."""
    ends = torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64, device=device)
    if (values := function(ends[:, None])).shape != (3, 1):
        raise Unsupported(f"{name} is not the same function for every element")
    floor = float(values.abs().max())
    floors = [floor * _TAIL_DEPTH, floor]

    def cover(low: Tensor, high: Tensor) -> Tensor | None:
        edges = _pieces(function, low, high, floors[0])
        if edges is None and len(floors) > 1:  # its own rounding hides its tail, or that needs too many pieces
            del floors[0]
            return cover(low, high)
        return edges

    found, reach = [_pieces(function, ends[:2], ends[1:], floor)], 1.0
    while found[-1] is not None and reach < _REACH:
        found.append(cover(ends.new_tensor([-2, 1]) * reach, ends.new_tensor([-1, 2]) * reach))
        reach *= 1 if found[-1] is None else 2
    if reach < 8:
        raise Unsupported(f"{name} is not smooth and finite from -8 to 8")
    if values[1] == 0:
        found += [ends.new_tensor(_NEAR_ROOT), -ends.new_tensor(_NEAR_ROOT)]
    return torch.cat([*(edges for edges in found if edges is not None), ends.new_tensor([reach])]).unique()


def tabulate(call: Call, x: Value, device: torch.device) -> Value:
    """`call`, whose only tensor is `x`, as one unit."""

    def function(z: Tensor) -> Tensor:
        args = substitute(call.args, Ref, lambda _: z.clone())
        result: Tensor = call.function(*args, **call.kwargs)
        return result

    edges = choose_edges(function, "the registered function" if call.name == "elementwise" else call.name, device)
    fitted = x.builder.journal.derive(lambda like: polynomials(function, edges[:-1], edges[1:]).to(like), LIKE)
    return x.unit("table", constants=[x.builder.literal(edges), Constant(x.builder, fitted)])
