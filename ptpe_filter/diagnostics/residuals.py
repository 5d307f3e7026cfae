"""A track's errors against its readings or the truth, in units of its own uncertainty."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from .. import linalg
from ..arrays import ArrayLike, Kind, flatten_batch, require_finite
from ..estimation import arguments
from ..estimation.model import StateSpaceModel, angle_flags
from ..estimation.stages import label
from ..filters.track import Track
from ..moments.linearise import wrap

PLAIN = Kind(True)
COVERAGE = 0.95
_ROUNDING = 1e-4  # relative, with room for float32


class Residuals:
    """Errors (tracks, T, d), NaN where unknown, with the covariances (tracks, T, d, d) that the filter claims."""

    def __init__(self, actual: Tensor, mean: Tensor, cov: Tensor, angles: Sequence[bool]) -> None:
        error = actual - mean
        error = torch.where(error.isnan(), error, wrap(error.nan_to_num(0), angles))
        self.error, self.cov, self._mean = error, cov, mean
        seen = ~error.isnan()
        known = torch.where(seen[..., None] & seen[..., None, :], cov, torch.diag_embed((~seen).to(cov)))
        self.root = linalg.cholesky(known)
        self.used = seen & (linalg.diagonal(self.root) > 0)  # what is claimed exactly has no scale to judge it by
        self.white = self.whiten(error[..., None])[..., 0]

    def whiten(self, columns: Tensor) -> Tensor:
        """L⁻¹ `columns` (tracks, T, d, ·), with zeros in the rows that are not used."""
        return linalg.solve_lower(self.root, torch.where(self.used[..., None], columns, 0))

    @cached_property
    def squared(self) -> np.ndarray:
        """(tracks, T), the squared Mahalanobis distances."""
        return self.white.square().sum(-1).numpy()

    @cached_property
    def dof(self) -> np.ndarray:
        """(tracks, T), how many components each distance sums."""
        return self.used.sum(-1).numpy()

    @cached_property
    def standardised(self) -> np.ndarray:
        """(tracks, T, d), each error over its own standard deviation."""
        variance = linalg.diagonal(self.cov)
        return torch.where(variance > 0, self.error * variance.rsqrt(), math.nan).numpy()

    @cached_property
    def impossible(self) -> np.ndarray:
        """(tracks, T), where something that the filter claims to know exactly is wrong."""
        left = self.error.nan_to_num(0) - (self.root @ self.white[..., None])[..., 0]
        scale = self._mean.abs() + self.error.abs() + 100 * linalg.safe_sqrt(linalg.diagonal(self.cov))
        return (~self.used & (left.abs() > _ROUNDING * scale)).any(-1).numpy()

    @property
    def log_likelihood(self) -> float:
        """Up to a constant."""
        return -float(self.squared.sum() / 2 + linalg.diagonal(self.root)[self.used].log().sum())

    def quantile(self, tail: float) -> np.ndarray:
        """(tracks, T), what `squared` exceeds with probability `tail` if the filter is right. NaN without data."""
        return np.append(np.nan, chdtri(np.arange(1, self.error.shape[-1] + 1), tail))[self.dof]

    @property
    def inside(self) -> np.ndarray:
        """(tracks, T), whether the error lies in the 95% ellipsoid."""
        return (self.squared <= self.quantile(1 - COVERAGE)) & ~self.impossible


def flat(value: ArrayLike, trailing: int) -> Tensor:
    """A result in float64 on the CPU, with its leading axes merged into one."""
    tensor = PLAIN.take(value, "the track").detach()
    return flatten_batch(tensor, tensor.shape[: tensor.ndim - trailing], trailing)


def matched(value: ArrayLike, name: str, expected: ArrayLike) -> Tensor:
    """Readings or true states, as (tracks, T, d) to match the result `expected` (..., T, d). NaN past a track's end."""
    shape, lengths = tuple(expected.shape), arguments.ragged_lengths(value)
    given = PLAIN.take(arguments.pad_tracks(value, name, PLAIN, lengths), name).detach()
    log = require_finite(given, name, missing=True)
    log = log[:, None] if log.ndim == 1 else log
    fits = log.ndim <= len(shape) and all(a in (1, b) for a, b in zip(log.shape[::-1], shape[::-1], strict=False))
    if log.shape[-2:] != shape[-2:] or not fits:
        raise ValueError(f"{name} must have shape {shape}, with NaN where unknown, got {tuple(given.shape)}")
    if lengths is not None:
        log = log.masked_fill((torch.arange(shape[-2]) >= torch.tensor(lengths)[:, None])[..., None], math.nan)
    return flatten_batch(log, shape[:-2], 2)


def per_sensor(value: Any) -> dict[str | None, Any]:
    """A dict by sensor name, in which a model's one unnamed sensor is None."""
    return dict(value) if hasattr(value, "keys") and not hasattr(value, "shape") else {None: value}


def innovations(model: StateSpaceModel, track: Track, z: ArrayLike) -> dict[str | None, Residuals]:
    """Each sensor's readings against their predictions, for a track that was filtered with `readings=True`."""
    means, covs, found = per_sensor(track.z_mean), per_sensor(track.z_cov), {}
    for sensor, own, _ in arguments.by_sensor(model, z, None):
        mean, log = flat(means[sensor], 2), matched(own, label("z", sensor), means[sensor])
        angles = angle_flags(per_sensor(model.measurement_angles).get(sensor, ()), mean.shape[-1], "measurement_angles")
        found[sensor] = Residuals(log, mean, flat(covs[sensor], 3), angles)
    return found


def errors(model: StateSpaceModel, track: Track, truth: ArrayLike) -> Residuals:
    """The true states against their estimates."""
    states, angles = matched(truth, "truth", track.mean), angle_flags(model.state_angles, model._size, "state_angles")
    if states.isnan().all():
        raise ValueError("truth holds no values")
    return Residuals(states, flat(track.mean, 2), flat(track.cov, 3), angles)


def accepted(track: Track, found: dict[str | None, Residuals]) -> dict[str | None, np.ndarray]:
    """For each sensor (tracks, T), where it gave a reading that passed the gate."""
    rejected, kept = per_sensor(track.rejected), {sensor: own.dof > 0 for sensor, own in found.items()}
    if track.rejected is None:
        return kept
    return {sensor: known & (flat(rejected[sensor], 1).numpy() == 0) for sensor, known in kept.items()}


def reading_names(sensor: str | None, size: int) -> list[str]:
    name = label("z", sensor)
    return [name] if size == 1 else [f"{name}[{i}]" for i in range(size)]
