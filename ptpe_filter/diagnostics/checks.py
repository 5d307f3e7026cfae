"""Statistics of residuals, each with the bounds that hold it if the model is right."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.integrate import trapezoid

from .residuals import COVERAGE, Residuals

LAGS = 10
_FEWEST_PAIRS = 10

Sensors = Mapping[str | None, Residuals]
Masks = Mapping[str | None, np.ndarray]


class Check(NamedTuple):
    """A statistic, and the bounds that hold it with the chosen confidence if the model is right."""

    value: float
    low: float
    high: float

    @property
    def ok(self) -> bool:
        """False if the value is out of bounds. One that the data are too few to give is NaN, and counts as ok."""
        return not (self.value < self.low or self.value > self.high)


_UNKNOWN = Check(np.nan, np.nan, np.nan)


def mean_square(value: float, dof: float, tail: float) -> Check:
    """For a mean of `dof` squared unit Gaussians."""
    return Check(float(value), float(stats.chi2.ppf(tail / 2, dof) / dof), float(stats.chi2.isf(tail / 2, dof) / dof))


def share(value: float, count: float, expected: float, tail: float) -> Check:
    """For the share of `count` independent trials that succeed."""
    count = max(1, round(count))
    low, high = stats.binom.interval(1 - tail, count, expected)
    return Check(float(value), float(low / count), float(high / count))


def nis(found: Sensors, kept: Masks, gate: float | None, tail: float) -> Check:
    """Per degree of freedom. A gate cuts off the largest values, and the mean is corrected for that."""
    total = expected = dof = 0.0
    for sensor, own in found.items():
        sizes = own.dof[kept[sensor]]
        left = 1 if gate is None else stats.chi2.cdf(own.quantile(1 - gate)[kept[sensor]], sizes + 2) / gate
        total, expected, dof = (
            total + own.squared[kept[sensor]].sum(),
            expected + (sizes * left).sum(),
            dof + sizes.sum(),
        )
    return mean_square(total / expected, dof, tail) if dof else _UNKNOWN


def reading_coverage(found: Sensors, kept: Masks, gate: float | None, tail: float) -> Check:
    inside = np.concatenate([own.inside[kept[sensor]] for sensor, own in found.items()])
    return share(inside.mean(), len(inside), min(1, COVERAGE / (gate or 1)), tail) if len(inside) else _UNKNOWN


def nees_and_coverage(errors: Residuals, tail: float) -> tuple[Check, Check]:
    """Errors persist from step to step, so the bounds count only as many steps as are independent."""
    known, dof = errors.dof > 0, errors.dof.sum()
    if not dof:
        return _UNKNOWN, _UNKNOWN
    memory = _memory(errors)
    return (
        mean_square(errors.squared.sum() / dof, dof / memory, tail),
        share(errors.inside[known].mean(), known.sum() / memory, COVERAGE, tail),
    )


def _memory(errors: Residuals) -> float:
    """How many steps are worth one independent one: Σ ‖C(k)‖² / ‖C(0)‖² over all lags k of the autocovariance C."""
    known = errors.dof > 0
    order = np.argsort(~known, axis=1, kind="stable")  # each track's known steps first
    white, counts = np.take_along_axis(errors.white.numpy(), order[..., None], 1), known.sum(1)
    lags = np.append(0, np.unique(np.geomspace(1, max(counts.max() - 1, 1), 48).astype(int)))
    terms, size = list[float](), errors.dof[known].mean()
    for lag in lags[lags < counts.max()]:
        products = np.tensordot(white[:, lag:], white[:, : white.shape[1] - lag], ((0, 1), (0, 1)))
        terms.append(np.square(products).sum() / np.maximum(counts - lag, 0).sum())
        measured = 2 * trapezoid(terms, lags[: len(terms)]) / (terms[0] or 1)
        if terms[-1] <= terms[0] * max(0.005, measured * size / counts.sum()):  # the rest is sampling noise
            break
    # A slow error that happens to stay small looks less persistent than it is, but its steps give it away: their mean
    # square is 2 (1 − ρ), for the correlation ρ between neighbours.
    pairs = np.arange(1, known.shape[1]) < counts[:, None]
    steps = np.square(np.diff(white, axis=1))[pairs].sum() / max(pairs.sum(), 1) / size
    kept = np.clip(1 - steps / 2, 0, 1 - 1e-12) ** 2
    return float(np.clip(max(measured, (1 + kept) / (1 - kept)), 1, counts.max()))


class Whiteness(NamedTuple):
    check: Check
    strongest: float  # the largest autocorrelation that is beyond chance


def whiteness(found: Sensors, kept: Masks, tail: float) -> Whiteness:
    """The Box-Pierce test of each component, at lags counted in its own readings, per degree of freedom.

    Each sum of products is scaled by its own spread, so the test holds whatever the size of the innovations.
    """
    scores, sizes = [], []
    for sensor, own in found.items():
        used = own.used.numpy() & kept[sensor][..., None]
        for column, present in zip(np.moveaxis(own.white.numpy(), -1, 0), np.moveaxis(used, -1, 0), strict=True):
            values, tracks = column[present], present.nonzero()[0]
            for lag in range(1, LAGS + 1):
                products = (values[lag:] * values[:-lag])[tracks[lag:] == tracks[:-lag]]
                if len(products) >= _FEWEST_PAIRS and products.any():
                    scores.append(products.sum() ** 2 / np.square(products).sum())
                    sizes.append(products.mean() / np.square(values).mean())
    if not scores:
        return Whiteness(_UNKNOWN, 0.0)
    check = Check(float(np.mean(scores)), 0.0, float(stats.chi2.isf(tail, len(scores)) / len(scores)))
    real = np.array(scores) >= min(max(scores), stats.chi2.isf(tail, 1))
    return Whiteness(check, float(np.clip(max(np.array(sizes)[real], key=abs), -1, 1)))
