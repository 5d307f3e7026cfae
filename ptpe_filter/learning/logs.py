"""Logs as `train` and `identify` take them."""

from torch import Tensor

from ..arrays import ArrayLike, Kind, require_finite
from ..model.readings import ragged_lengths

_KIND = Kind(True)


def paired_logs(values: ArrayLike, name: str, u: ArrayLike) -> tuple[list[Tensor], list[Tensor]]:
    """Each log's values (T_i, size) and inputs (T_i, k), in float64 on the CPU. Without `u`, k is 0."""
    ragged = ragged_lengths(values) is not None
    tracks = _tracks(values, name, ragged)
    inputs = [track[:, :0] for track in tracks] if u is None else _tracks(u, "u", ragged)
    if len(inputs) == 1:
        inputs *= len(tracks)
    if (found := [len(track) for track in inputs]) != (lengths := [len(track) for track in tracks]):
        raise ValueError(f"u must have a row for each row of {name}, {lengths}, got {found}")
    return tracks, inputs


def _tracks(value: ArrayLike, name: str, ragged: bool) -> list[Tensor]:
    """Tracks (T_i, size), from a list of them or from (T,) or (..., T, size)."""
    headers = [list(item.columns) for item in _items(value) if hasattr(item, "columns")]
    for header in headers:
        if header != headers[0] and set(header) == set(headers[0]):
            raise ValueError(
                f"{name} has the columns {headers[0]} in one log and {header} in another: order them alike"
            )
    if len({len(item) for item in _items(value) if getattr(item, "ndim", None) == 1}) > 1:
        raise ValueError(f"{name} is a list of vectors of different lengths: give each log the shape (T, 1)")
    tracks = []
    for item in _items(value) if ragged else [value]:
        array = require_finite(_KIND.take(item, name).detach(), name, missing=True)
        if not array.ndim or (not array.shape[-1] and array.ndim > 1):
            raise ValueError(f"{name} must have shape (..., T, size), got {tuple(array.shape)}")
        tracks += list(array.flatten(0, -3)) if array.ndim > 2 else [array if array.ndim == 2 else array[:, None]]
    if len(sizes := {track.shape[1] for track in tracks}) != 1:
        raise ValueError(f"{name} must hold one or more logs with the same columns, got widths {sorted(sizes)}")
    return tracks


def _items(value: ArrayLike) -> list[ArrayLike]:
    return list(value) if isinstance(value, list | tuple) and value else [value]


def column_names(value: ArrayLike) -> list[str] | None:
    """The name of a series, or the columns of a frame or of the first in a list, if they are distinct texts."""
    first = _items(value)[0]
    names = list(getattr(first, "columns", [getattr(value, "name", None)]))
    usable = all(isinstance(name, str) and name for name in names)
    return names if names and usable and len(set(names)) == len(names) else None
