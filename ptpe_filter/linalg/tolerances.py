"""Relative sizes at which the algebra tells rounding error from information. Each is for the type of its argument.

native/core/vector.h has the same numbers.
"""

import torch
from torch import Tensor


def rounding(like: Tensor) -> float:
    """What a few dozen operations can lose. A pivot below this share of its row is rounding error."""
    return 32 * torch.finfo(like.dtype).eps


def exactness(like: Tensor) -> float:
    """The share of a quantity that can be left after it has cancelled exactly, over a whole run of steps.

    Errors build up from step to step, so this is well above `rounding`. It gives up a quarter of the digits, which
    still tells sensors apart that differ in only half of them.
    """
    return float(torch.finfo(like.dtype).eps ** 0.75)


def half_digits(like: Tensor) -> float:
    """√ε. A standard deviation that was found from variances is no more accurate than this."""
    return float(torch.finfo(like.dtype).eps ** 0.5)


def negligible(like: Tensor) -> float:
    """An absolute size below which a variance counts as zero: the slope of 1/√x, which is x^−1.5, would overflow."""
    return float(torch.finfo(like.dtype).tiny ** 0.6)


def safe_pivot(like: Tensor) -> float:
    """The share of its row above which a pivot keeps most of its digits, in a QR step that does not pivot."""
    return float(rounding(like) ** 0.3)
