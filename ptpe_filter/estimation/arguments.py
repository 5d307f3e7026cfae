"""Check the arguments of online steps and of whole sequences, and give them their full shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import ArrayLike, Kind, require_finite
from .model import StateSpaceModel


def require_model(model: Any) -> None:
    if not isinstance(model, StateSpaceModel):
        raise TypeError(f"model must be a StateSpaceModel, got {type(model).__name__}")


def by_sensor(model: StateSpaceModel, z: Any, R: Any) -> list[tuple[str | None, Any, Any]]:
    """(sensor, its z, its R or None) for each sensor that `z` names, in the model's order."""
    if not model._sensors:
        if isinstance(z, Mapping) or isinstance(R, Mapping):
            raise TypeError("z and R can be dicts only where the model's h is a dict of named sensors")
        return [(None, z, R)]
    if not isinstance(z, Mapping):
        raise TypeError(f"z must be a dict by sensor name, among {list(model._sensors)}, got {type(z).__name__}")
    noises = R if isinstance(R, Mapping) else dict.fromkeys(z, R)
    model._require_sensors(z, "z")
    model._require_sensors(noises, "R")
    return [(sensor, z[sensor], noises.get(sensor)) for sensor in model._sensors if sensor in z]


def time_steps(dt: ArrayLike, kind: Kind) -> Tensor:
    """(..., 1)"""
    steps = require_finite(kind.take(dt, "dt"), "dt")
    if (steps < 0).any():
        raise ValueError(f"dt must not be negative, got {steps.min().item():g}")
    return steps[..., None]


def require_within(shape: Sequence[int], batch: Sequence[int], name: str) -> None:
    """An online filter keeps its number of tracks."""
    if len(shape) > len(batch) or any(a not in (1, b) for a, b in zip(shape[::-1], batch[::-1], strict=False)):
        raise ValueError(f"{name} has the leading axes {tuple(shape)}, and the filter's are {tuple(batch)}")


def step_vector(value: ArrayLike, name: str, kind: Kind, batch: tuple[int, ...], size: int | None = None) -> Tensor:
    """(..., size), for one step of the tracks `batch`. A column, or one number for each track, has only one meaning."""
    given = kind.take(value, name)
    vector = torch.atleast_1d(given)
    if vector.ndim == 2 and not batch and 1 in vector.shape:
        vector = vector.flatten()
    elif size == 1 and vector.shape == batch and batch[-1] > 1:
        vector = vector[..., None]
    if size not in (None, vector.shape[-1]):
        raise ValueError(f"{name} must have shape {(*batch, size)}, got {tuple(given.shape)}")
    require_within(vector.shape[:-1], batch, name)
    return vector


def ragged_lengths(z: Any) -> list[int] | None:
    """The lengths of a list of tracks (T_i, m), if they differ."""
    if not isinstance(z, list | tuple) or not z or not all(_is_track(track) for track in z):
        return None
    lengths = [len(track) for track in z]
    return lengths if len(set(lengths)) > 1 else None


def _is_track(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in item)
    return getattr(item, "ndim", 0) == 2


def pad_tracks(value: Any, name: str, kind: Kind, lengths: Sequence[int] | None, axes: int = 1) -> Any:
    """Stack a list of tracks of the given lengths, each with at least `axes` axes. Anything else is left as it is.

    Each track repeats its last step, which keeps every function in range.
    """
    if lengths is None or not isinstance(value, list | tuple):
        return value
    tracks = [kind.take(item, name) for item in value]
    if any(track.ndim < axes for track in tracks):
        return value
    if (found := [len(track) for track in tracks]) != list(lengths):
        raise ValueError(f"{name} must hold tracks of the same lengths as z, {list(lengths)}, got {found}")
    if len(shapes := {tuple(track.shape[1:]) for track in tracks}) > 1:
        raise ValueError(f"the tracks of {name} must have steps of one shape, got {sorted(shapes)}")
    longest = tracks[int(np.argmax(lengths))]
    steps = torch.arange(len(longest), device=kind.device)
    stacked = torch.stack([track[steps.clamp(max=len(track) - 1)] if len(track) else longest for track in tracks])
    return stacked[..., None] if name == "u" and stacked.ndim == 2 else stacked


def require_steps(tensor: Tensor, name: str, steps: int, axis: int, given: Sequence[int]) -> None:
    """The time axis, where there is one, must match z or be a single step that serves for all."""
    if tensor.ndim >= -axis and tensor.shape[axis] not in (1, steps):
        layout = {"u": "(..., T, k)", "dt": "(..., T)"}.get(name, "(..., T, size, size)")
        raise ValueError(f"{name} must have shape {layout} with T = {steps}, as in z, got {tuple(given)}")
