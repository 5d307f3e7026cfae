# mypy: disable-error-code="no-untyped-def"
"""Let a kernel read a slice of a wider block where it lies, such as one gate of a cell."""

from collections.abc import Iterable

import triton
import triton.language as tl
from torch import Tensor

Part = tuple[Tensor, int, int]  # values (batch, [rows,] size), and their strides between tracks and between rows


def part_of(tensor: Tensor) -> Part:
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0), tensor.stride(1) if tensor.ndim == 3 else 0


def are_short(tensors: Iterable[Tensor | None]) -> bool:
    """Whether 32 bits reach every place within one track."""
    return all(x.shape[1] * max(x.stride(1), x.shape[-1]) < 2**31 for x in tensors if x is not None and x.ndim == 3)


@triton.jit
def read(part, track, row, column, live):
    return tl.load(part[0] + track * part[1] + row * part[2] + column, live, 0)
