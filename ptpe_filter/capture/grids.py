"""`grid_sample` of an image, as lookups and interpolation."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import functions as fn
from . import rounding
from .builder import Constant, Operand, Value
from .lookups import look_up
from .tape import Unsupported

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_MARGIN = 2  # of zeros about the image: one to fade into, and its neighbour. Being even, it leaves ties as they were.


def _position(x: Value, size: int, padding: str, align_corners: bool) -> Value:
    """In pixels of the image with its margin, from a coordinate that runs from −1 to 1."""
    pixels = x * ((size - align_corners) / 2) + ((size - 1) / 2 + _MARGIN)
    overhang = padding == "zeros"
    return fn.clamp(pixels, _MARGIN - overhang, _MARGIN + size - 1 + overhang)


def grid_sample(image: Operand, grid: Operand, mode: int, padding: int, align_corners: bool) -> Value:
    """Read an `image` (batch, channels, height, width) at the points `grid` (batch, rows, columns, 2)."""
    if not isinstance(image, Constant):
        raise Unsupported("grid_sample of an image that depends on the input")
    if _MODES[mode] == "bicubic" or _PADDINGS[padding] == "reflection":
        raise Unsupported(f"grid_sample in the mode {_MODES[mode]}, padded by {_PADDINGS[padding]}")
    x, y = (_position(grid[..., k], image.shape[-1 - k], _PADDINGS[padding], align_corners) for k in range(2))
    framed = image.map(pad, [_MARGIN] * 4)

    def pixel(i: Value, j: Value, down: int = 0, right: int = 0) -> Value:
        shifted = framed.map(Tensor.roll, (-down, -right), (-2, -1))
        return look_up(shifted, _pixels, {2: i, 3: j})

    if _MODES[mode] == "nearest":
        return pixel(rounding.nearest(y), rounding.nearest(x))
    i, j = rounding.floor(y), rounding.floor(x)
    rows = [(left := pixel(i, j, down)) + (pixel(i, j, down, 1) - left) * (x - j)[:, None] for down in (0, 1)]
    return rows[0] + (rows[1] - rows[0]) * (y - i)[:, None]


def _pixels(image: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """(batch, channels, rows, columns), by the indices (batch, rows, columns) of axes 2 and 3."""
    return image[torch.arange(len(image))[:, None, None], :, indices[2], indices[3]].movedim(-1, 1)
