"""`table[i]`, for an integer tensor `i` with no axes. PyTorch reads that into Python, where no tape follows."""

import torch
from torch import Tensor


def _entries(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_scalar(entry: object) -> bool:
    return isinstance(entry, Tensor) and not entry.ndim and entry.dtype in (torch.int32, torch.int64)


def _axes_taken(entry: object) -> int:
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    if isinstance(entry, slice):
        return 1
    positions = torch.as_tensor(entry)
    return positions.ndim if positions.dtype == torch.bool else 1


def scalar_indices(index: object) -> list[Tensor]:
    return [entry for entry in _entries(index) if isinstance(entry, Tensor) and _is_scalar(entry)]


def read_by_scalars(source: Tensor, index: object) -> Tensor:
    """The values of `source[index]`, by operations on tensors. It is a copy, where PyTorch may give a view."""
    entries = _entries(index)
    by_axis: list[object] = []
    for entry in entries:
        count = source.ndim - sum(map(_axes_taken, entries)) if entry is Ellipsis else _axes_taken(entry)
        by_axis += [entry if _is_scalar(entry) else None] * count
    read: Tensor = torch.ops.aten.index(source, by_axis)
    rest = tuple(entry for entry in entries if not _is_scalar(entry))
    return read[rest]  # type: ignore[index]
