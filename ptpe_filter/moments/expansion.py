"""The expansion of one unit φ(z), for z = μ + s ξ and a standard normal ξ:

    φ(z) = mean + gain s ξ + Σ_{k≥2} a_k He_k(ξ) / √k!,      a_k = s^k E[φ⁽ᵏ⁾(z)] / √k!

These a_k are the PTPE coefficients A_k times s^k √k!. Their squares are shares of the variance, so none can overflow.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Expansion(NamedTuple):
    mean: Tensor
    gain: Tensor
    orders: list[Tensor]  # a_2, a_3, ...
    residual: Tensor  # the variance of all orders from 2 on, or a lower bound


def rounding_allowance(z: Tensor) -> float:
    """A bound on the relative rounding error of a closed form, in the dtype of `z`."""
    return 16 * torch.finfo(z.dtype).eps


def hermite(first: Tensor, t: Tensor, ratio: Tensor | float, count: int) -> list[Tensor]:
    """first · ratio^(k/2) He_k(t / √ratio) / √k!, for k below `count`."""
    terms = [first, first * t]
    for k in range(1, count - 1):
        terms.append((t * terms[k] - math.sqrt(k) * ratio * terms[k - 1]) / math.sqrt(k + 1))
    return terms[:count]
