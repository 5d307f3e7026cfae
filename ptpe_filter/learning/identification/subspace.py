"""A linear model with no first guess and no iteration, by canonical variate analysis.

The state ξ[t] is the part of the past that best predicts the future. Once it is known at each row, the matrices of

    ξ[t + 1] = A ξ[t] + B u[t] + a,    z[t] = C ξ[t] + D u[t] + c

follow by least squares.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .records import Records

_ROWS_PER_REGRESSOR = 3  # the fewest that a window's regression is tried on
_MOST_WINDOWS = 10_000  # enough for a first guess
_NEGLIGIBLE = 1e-9  # a singular value, as a share of the largest. Data without noise have many that are only rounding.


class LinearModel(NamedTuple):
    """x[t] = f [x[t − 1], u[t], 1] + w and z[t] = h [x[t], u[t], 1] + v. Its states have unit covariance."""

    f: Tensor  # (n, n + k + 1)
    h: Tensor  # (m, n + k + 1)
    errors: Tensor  # (m,), the variances of its one-step predictions


def subspace_model(records: Records, span: int) -> LinearModel | None:
    """From `span` rows of past and as many of future, or None if too few such windows lie outside the held-out rows."""
    needed = _ROWS_PER_REGRESSOR * (span * (records.z.shape[1] + 2 * records.u.shape[1]) + 1)
    z, rows = records.z, _windows(records, ~records.z.isnan().any(1), span)
    if len(rows) < max(needed, len(records) // 10):  # scattered gaps spoil most windows
        z, rows = _interpolated(records), _windows(records, ~records.z.isnan().all(1), span, whole=False)
    if len(rows) < needed:
        return None
    rows, u = rows[:: -(-len(rows) // _MOST_WINDOWS)], records.u
    ones, signals = z.new_ones(len(rows), 1), torch.cat([z, u], 1)
    past, next_past = (signals[rows[:, shift : span + shift]].flatten(1) for shift in (0, 1))
    future = rows[:, span:]
    weights = _state_weights(past, z[future].flatten(1), torch.cat([u[future].flatten(1), ones], 1), records.order)
    state, next_state = ((values - past.mean(0)) @ weights for values in (past, next_past))
    whitener = _whitener(state)
    state, next_state, now = state @ whitener, next_state @ whitener, rows[:, span]

    regressors = torch.cat([state, u[now], ones], 1)
    f, predicted = _regress(regressors, next_state), regressors @ _regress(regressors, z[now])
    # A filter's x[t] has taken in u[t], so it is ξ[t + 1], and z[t] must be written in terms of that.
    h = _regress(torch.cat([regressors @ f, u[now], ones], 1), predicted)
    return LinearModel(f.T, h.T, (z[now] - predicted).square().mean(0))


def _windows(records: Records, is_read: Tensor, span: int, *, whole: bool = True) -> Tensor:
    """Row numbers (count, 2 span) that lie in one piece, with none held out, and with all or else any of them read."""
    rows = torch.arange(max(len(records) - 2 * span + 1, 0))[:, None] + torch.arange(2 * span)
    has_readings = is_read[rows].all(1) if whole else is_read[rows].any(1)
    return rows[has_readings & ~records.held[rows].any(1) & ~records.starts[rows[:, 1:]].any(1)]


def _interpolated(records: Records) -> Tensor:
    """The outputs, with straight lines across their gaps."""
    steps, columns = np.arange(len(records)), records.z.numpy().T
    filled = [np.interp(steps, steps[~np.isnan(column)], column[~np.isnan(column)]) for column in columns]
    return torch.from_numpy(np.stack(filled, 1))


def _state_weights(past: Tensor, future: Tensor, known: Tensor, order: int) -> Tensor:
    """The `order` combinations of the past that correlate most with the future, once both are rid of what is known."""
    past, future = (values - known @ _regress(known, values) for values in (past, future))
    past_whitener = _whitener(past)
    directions = torch.linalg.svd((past @ past_whitener).T @ (future @ _whitener(future, floor=1e-4))).U
    return past_whitener @ directions[:, :order]


def _whitener(rows: Tensor, floor: float = 1e-6) -> Tensor:
    """A matrix that gives the rows unit covariance, except along directions under `floor` times the widest."""
    _, values, axes = torch.linalg.svd(rows / len(rows) ** 0.5, full_matrices=False)
    return axes.T / values.clamp(min=floor * max(float(values[0]), _NEGLIGIBLE))


def _regress(regressors: Tensor, targets: Tensor) -> Tensor:
    return torch.linalg.lstsq(regressors, targets, rcond=_NEGLIGIBLE, driver="gelsd").solution
