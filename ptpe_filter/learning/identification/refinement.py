"""Fit a candidate's weights to its prediction errors, by Levenberg and Marquardt's method.

The filter makes the predictions. Where it gets every reading they are one step ahead, and where readings are kept from
it they are a free run. Their slopes against all weights θ come from one pass of

    ∂ẑ[t] = C (A ∂x[t − 1] + ∂f) + ∂h,    ∂x[t] = A ∂x[t − 1] + ∂f − K ∂ẑ[t]

where A, C and K are the filter's Jacobians and gain at step t. This leaves out the gain's own slope: the mean square
error is stationary in a Kalman gain, so that term vanishes when Q and R fit. `fit`'s scoring is exact for any noise and
any function, but takes a run of the filter for each weight.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .candidate import LEAST_VARIANCE, Candidate, Run
from .records import Records

_BLOCK_NUMBERS = 200_000  # slopes held at a time, so that they stay in the cache
_PRIOR_PRECISION = 1.0  # of a network's weights, whose inputs and outputs have unit variance
_MOST_CORRELATION = 0.9  # counted between errors, since a misfit is smooth and yet can be learned
_PATIENCE = 20  # steps without a lower held-out error
_SMALL_GAIN = 2e-4  # as a share of the mean square error
_SLOW_STEPS = 4  # with such a gain, in a row
_FIRST_DAMPING, _LEAST_DAMPING = 1e-4, 1e-15  # as shares of the largest curvature. The second is its rounding.
_TRIES = 12  # dampings for one step


def prediction_slopes(candidate: Candidate, records: Records, seen: Tensor, run: Run) -> Iterator[tuple[slice, Tensor]]:
    """Block after block of rows, and the slopes (rows, m, weights) of their predicted readings."""
    f, h, model, size, outputs = candidate.f, candidate.h, candidate.model, records.order, records.z.shape[1]
    earlier = torch.where(records.starts[:, None], model.x0, run.mean.roll(1, 0))
    precision = (seen[:, None] & ~records.z.isnan()) / model.R.diagonal()
    carried = np.zeros((size, len(candidate.weights)))
    eye, block = torch.eye(size + outputs, dtype=torch.float64), max(64, _BLOCK_NUMBERS // carried.size)
    for begin in range(0, len(records), block):
        rows = slice(begin, begin + block)
        x, u = earlier[rows], records.u[rows]
        predicted = f(x, u)
        A, C = f.state_slopes(x, u) * ~records.starts[rows, None, None], h.state_slopes(predicted, u)
        gain = run.cov[rows] @ C.mT * precision[rows, None]
        # How the new state and the prediction, stacked, follow from a change in the output of h, and in that of f.
        through_h = torch.cat([-gain, eye[size:, size:].expand(len(x), -1, -1)], 1)
        through_f = eye[:, :size] + through_h @ C
        slopes = torch.cat([*f.weight_slopes(x, u, through_f), *h.weight_slopes(predicted, u, through_h)], 2)
        with np.errstate(over="ignore", invalid="ignore"):
            for step, transition in zip(slopes.numpy(), (through_f @ A).numpy(), strict=True):
                step += transition.dot(carried)
                carried = step[:size]
        yield rows, slopes[:, size:]


class _Errors:
    """The errors that are fitted and those that are held out. The cost is Σ (count / 2) mean square / noise."""

    def __init__(self, records: Records, seen: Tensor, first: Run, one_step: bool) -> None:
        counted = records.counted if one_step else records.counted & ~seen[:, None]
        # One-step errors are larger after a gap, and count for less there.
        scale = (first.variances.median(0).values / first.variances).sqrt() if one_step else 1.0
        self.fitted, self.held = counted & ~records.held[:, None], counted & records.held[:, None]
        self._scale = scale * counted.double()
        self.counts = self.fitted.sum(0) * self._independent_share(first)

    def _independent_share(self, run: Run) -> Tensor:
        """An error with a correlation ρ to the next counts for (1 − ρ) / (1 + ρ) of an independent one."""
        columns = [errors[marks] for errors, marks in zip(self.scaled(run).T, self.fitted.T, strict=True)]
        correlation = torch.stack([e[1:] @ e[:-1] / (e @ e) for e in columns]).nan_to_num(0).clamp(0, _MOST_CORRELATION)
        return (1 - correlation) / (1 + correlation)

    def scaled(self, run: Run) -> Tensor:
        return torch.where(self._scale > 0, run.errors * self._scale, 0)

    def mean_squares(self, run: Run, marks: Tensor) -> Tensor:
        return self.scaled(run).where(marks, 0).square().sum(0) / marks.sum(0).clamp(min=1) + LEAST_VARIANCE

    def noise(self, run: Run) -> Tensor:
        """Each output's variance. Where the held-out errors are larger, the fitted ones understate it."""
        return torch.maximum(self.mean_squares(run, self.fitted), self.mean_squares(run, self.held))

    def cost(self, run: Run, noise: Tensor) -> float:
        return float(self.counts @ (self.mean_squares(run, self.fitted) / noise)) / 2

    def held_out(self, run: Run) -> float:
        return float(self.mean_squares(run, self.held).log().mean())

    def derivatives(self, run: Run, slopes: Iterator[tuple[slice, Tensor]]) -> tuple[Tensor, Tensor]:
        """The cost's downhill gradient, and its Gauss-Newton curvature."""
        weights = (self.counts / self.fitted.sum(0).clamp(min=1) / self.noise(run)).sqrt()
        errors, factors = self.scaled(run) * weights, self._scale * weights
        descent, curvature = torch.tensor(0.0), torch.tensor(0.0)
        for rows, block in slopes:
            marks = self.fitted[rows]
            jacobian = block[marks] * factors[rows][marks][:, None]
            descent, curvature = descent + errors[rows][marks] @ jacobian, curvature + jacobian.T @ jacobian
        return descent, curvature


def refine(candidate: Candidate, records: Records, horizon: int, steps: int) -> None:
    """Lower the errors of runs of `horizon` readings, where 1 means the filter's own, in at most `steps` steps.

    A network is left with the weights that did best on the held-out rows. A linear model has too few to need that.
    """
    seen = torch.ones_like(records.held) if horizon == 1 else records.seen_every(horizon)
    if (run := candidate.run(records, seen)) is None:
        return
    errors, point, usual = _Errors(records, seen, run, horizon == 1), candidate.weights, candidate.usual_weights
    free, precision = candidate.free_weights, 0.0 if candidate.is_linear else _PRIOR_PRECISION

    def cost_of(run: Run, weights: Tensor, noise: Tensor) -> float:
        return errors.cost(run, noise) + precision * float((weights - usual).square().sum()) / 2

    best, lowest = point, errors.held_out(run)
    damping, idle, slow = math.nan, 0, 0
    for _ in range(steps):
        descent, curvature = errors.derivatives(run, prediction_slopes(candidate, records, seen, run))
        if not curvature.isfinite().all():
            break
        noise = errors.noise(run)
        cost = cost_of(run, point, noise)
        values, axes = torch.linalg.eigh(curvature[free][:, free])
        values, slopes = values.clamp(min=0) + precision, (descent - precision * (point - usual))[free] @ axes
        largest = float(values[-1])
        damping = _FIRST_DAMPING * largest if math.isnan(damping) else max(damping, _LEAST_DAMPING * largest)
        for _ in range(_TRIES):
            candidate.weights = trial = point.index_add(0, free, axes @ (slopes / (values + damping)))
            tried = candidate.run(records, seen)
            if tried is not None and (gain := cost - cost_of(tried, trial, noise)) > 0:
                break
            damping *= 4
        else:
            break
        point, run, damping = trial, tried, damping / 4
        idle, slow = idle + 1, slow + 1 if 2 * gain < _SMALL_GAIN * errors.counts.sum() else 0
        if (held_out := errors.held_out(run)) < lowest or candidate.is_linear:
            best, lowest, idle = point, held_out, 0
        if idle >= _PATIENCE or slow >= _SLOW_STEPS:
            break
    candidate.weights = best
