"""The unit "table": piecewise polynomials that stand for an elementwise function.

Its constants are the rising edges (pieces + 1) and the coefficients (pieces, DEGREE + 1), highest power first, in a
coordinate that runs from −1 to 1 over each piece. An edge belongs to the piece on its right.
"""

import math
from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

DEGREE = 11  # of each piece
TOLERANCE = 1e-11  # the relative error to which pieces are fitted


class TableKind(IntEnum):
    """What a table's ends mean. This is the unit's one parameter, which may be left out for the first kind."""

    REACH = 0  # the function goes on past the ends, so a belief that reaches them has no moments
    DOMAIN = 1  # the function stops there: only the mean must lie inside, and past an end its last value holds
    STAND_IN = 2  # gives other operations' moments, and NaN where those are to run: at a point, or near an end


def piece_at(z: Tensor, edges: Tensor) -> Tensor:
    """The number of the piece that holds `z`, or of the nearest one."""
    return (torch.bucketize(z.detach().contiguous(), edges, right=True) - 1).clamp(0, len(edges) - 2)


def value_and_secant(
    start: Tensor, offset: Tensor | float, low: Tensor, high: Tensor, terms: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """p(start) and (p(start + offset) − p(start)) / offset, for the piece p from `low` to `high`.

    Horner's rule gives the quotient without a difference, so it keeps its digits, and is the slope at offset 0.
    """
    scale = 2 / torch.where(high > low, high - low, 1)  # rounding to float32 can leave a piece without width
    here = (start - low) * scale - 1
    there = here + offset * scale
    value, secant = torch.addcmul(terms[1], terms[0], here), terms[0]
    for term in terms[2:]:
        value, secant = torch.addcmul(term, value, here), torch.addcmul(value, secant, there)
    return value, secant * scale


def table_value_and_slope(z: Tensor, edges: Tensor, coefficients: Tensor, kind: float = 0) -> tuple[Tensor, Tensor]:
    """The value is NaN beyond the table's ends."""
    if kind == TableKind.STAND_IN:
        return torch.full_like(z, math.nan), torch.zeros_like(z)
    piece = piece_at(z, edges)
    value, slope = value_and_secant(z, 0.0, edges[piece], edges[piece + 1], coefficients[piece].unbind(-1))
    return torch.where((z >= edges[0]) & (z <= edges[-1]), value, math.nan), slope
