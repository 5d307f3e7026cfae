"""Sigma points under filterpy's conventions: any weights, and the user's hooks for means and differences."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..moments.methods import UKF, MonteCarlo, points_of
from .factors import as_array, as_vector

Hook = Callable[..., Any] | None


class Linearisation(NamedTuple):
    """f(m + L ξ) ≈ mean + gain ξ + e, with e ~ N(0, residual)."""

    mean: np.ndarray
    gain: np.ndarray
    residual: np.ndarray | None = None
    outputs: np.ndarray | None = None  # at the sigma points, if there were any


class Rule(NamedTuple):
    """The points (count, n) of a unit Gaussian, and their weights for the mean and the covariance."""

    offsets: np.ndarray
    Wm: np.ndarray
    Wc: np.ndarray


@functools.lru_cache(maxsize=32)
def core_rule(method: UKF | MonteCarlo, size: int) -> Rule:
    offsets, weight, centre = points_of(method, size)
    first, rest = 1 - weight * len(offsets), np.full(len(offsets), weight)
    return Rule(np.vstack([np.zeros(size), offsets]), np.r_[first, rest], np.r_[first + 1 + centre, rest])


def rule_of(points: Any, size: int) -> Rule:
    """From one of filterpy's sigma-point objects, a `UKF` or None."""
    if points is None or isinstance(points, UKF):
        return core_rule(points or UKF(), size)
    if not all(hasattr(points, name) for name in ("sigma_points", "Wm", "Wc")):
        raise TypeError(f"points must be a sigma-point object, a ptpe_filter.UKF or None, got {type(points).__name__}")
    if getattr(points, "n", size) != size:
        raise ValueError(f"points were made for {points.n} states, and dim_x is {size}")
    offsets = as_array(points.sigma_points(np.zeros(size), np.eye(size)), "points")
    rule = Rule(offsets, as_vector(points.Wm, "Wm", len(offsets)), as_vector(points.Wc, "Wc", len(offsets)))
    if not np.allclose(offsets.T * rule.Wc @ offsets, np.eye(size), atol=1e-6):
        raise ValueError("points must reproduce the covariance that they are drawn from")
    return rule


class Hooks(NamedTuple):
    """How to average and subtract a function's outputs, where they hold angles or the like."""

    mean: Hook = None
    residual: Hook = None
    transform: Hook = None  # stands in for filterpy's `unscented_transform`
    column: bool = False  # whether `residual` takes columns

    def subtract(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """a − b, for a vector or rows `a`."""
        if self.residual is None or self.residual is np.subtract:
            return a - b
        if a.ndim > 1:
            return np.array([self.subtract(row, b) for row in a])
        shape = (-1, 1) if self.column else (-1,)
        difference = self.residual(a.reshape(shape).copy(), b.reshape(shape).copy())
        return as_vector(difference, "the residual function's result", len(a))

    def average(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.mean is None:
            return outputs[0] + weights @ self.subtract(outputs, outputs[0])
        return as_vector(self.mean(outputs.copy(), weights.copy()), "the mean function's result", outputs.shape[1])


def regress(rule: Rule, outputs: np.ndarray, size: int, hooks: Hooks) -> Linearisation:
    """From the outputs (count, m) at the rule's points. Hooks see the first `size`; the rest are hidden state."""
    own, hidden = outputs[:, :size], outputs[:, size:]
    if hooks.transform:
        centre, cov = hooks.transform(own.copy(), rule.Wm, rule.Wc, np.zeros((size, size)), hooks.mean, hooks.residual)
        mean = as_vector(centre, "the mean from UT", size)
    else:
        mean = hooks.average(own, rule.Wm)
    changes = hooks.subtract(own, mean)
    if hidden.size:
        mean = np.r_[mean, Hooks().average(hidden, rule.Wm)]
        changes = np.hstack([changes, hidden - mean[size:]])
    gain = changes.T * rule.Wc @ rule.offsets
    left = changes - rule.offsets @ gain.T
    residual = left.T * rule.Wc @ left
    if hooks.transform:
        residual[:size, :size] = cov - gain[:size] @ gain[:size].T
    return Linearisation(mean, gain, residual, own)
