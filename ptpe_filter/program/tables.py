"""The unit "table": piecewise polynomials that stand for an elementwise function."""

import math

import torch
from torch import Tensor

DEGREE = 11  # of each piece


def table_value_and_slope(z: Tensor, edges: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """The value is NaN beyond the table's reach."""
    piece = (torch.bucketize(z.detach().contiguous(), edges, right=True) - 1).clamp(0, len(coefficients) - 1)
    scale = 2 / (edges[piece + 1] - edges[piece])
    t = (z - edges[piece]) * scale - 1
    value, slope = torch.zeros_like(z), torch.zeros_like(z)
    for column in coefficients.unbind(-1):
        slope = slope * t + value
        value = value * t + column[piece]
    return torch.where(z.abs() <= edges[-1], value, math.nan), slope * scale
