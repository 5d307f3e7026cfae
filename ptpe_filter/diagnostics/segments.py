"""Compare two stretches of one component's innovations: do they follow different laws, and where does one end?

Each stretch is scored by the likelihood of the regression that suits it best, less a penalty for each coefficient
(Schwarz's criterion). With no coefficient, that is the model's own claim of N(0, 1). So a model that is wrong in the
same way throughout gains nothing from a split, and one that is right at first pays nothing for that part.
"""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

FEWEST_BEFORE, FEWEST_AFTER = 20, 10  # readings
_READINGS_FOR_A_TERM = 10
_MOST_INPUTS = 4  # beyond which their leading principal components stand in
_GRID = 40  # evenly spaced candidates in each round of the search
_REACH = 3  # of those on each side of the best that the next round covers, since the likelihood has lesser peaks
_LEAST_VARIANCE = 1e-4  # so that a stretch without any noise has a finite likelihood
_COLLINEAR = 1e-9  # the share of a regressor's square sum below which the others have taken all of it
_BLOCK = 10  # readings over which the sizes of errors are averaged, to see whether they come in bursts
# The columns of a design that have a meaning of their own.
_CONSTANT, _RAMP, _TARGET = 0, 1, -1


class Split(NamedTuple):
    """The likeliest place of a change, in rows of a design."""

    row: int  # the first after the change
    earliest: int  # that the data allow
    latest: int
    gain: float  # in log-likelihood over no change, allowing for errors that are not Gaussian


def design(white: np.ndarray, predicted: np.ndarray, steps: np.ndarray, u: np.ndarray | None) -> np.ndarray:
    """(n, regressors + 1), for n innovations at `steps`: whatever they may follow, and last the innovations themselves.

    The regressors are a constant, a ramp, earlier innovations, the prediction and its move, and the inputs u (T, k).
    """
    columns = [np.ones(len(white)), np.arange(len(white))]
    columns += [_lagged_mean(white, *lags) for lags in ((1, 1), (2, 3), (4, 10))]
    columns += [predicted - predicted.mean(), np.diff(predicted, prepend=predicted[0])]
    for signal in () if u is None else _varying(u[: steps[-1] + 1]).T:
        columns += [_lagged_mean(signal, *lags)[steps] for lags in ((0, 0), (1, 2), (3, 10))]
    return np.column_stack([*columns, white])


def _lagged_mean(values: np.ndarray, first: int, last: int) -> np.ndarray:
    """The mean over those lags, with zeros before the start."""
    return lfilter((np.arange(last + 1) >= first) / (last + 1 - first), 1, values)


def _varying(u: np.ndarray) -> np.ndarray:
    """The inputs that vary, centred and scaled."""
    u = u[:, np.ptp(u, axis=0) > 0]
    u = (u - u.mean(0)) / u.std(0)
    return u if u.shape[1] <= _MOST_INPUTS else u @ np.linalg.eigh(u.T @ u)[1][:, -_MOST_INPUTS:]


def best_split(rows: np.ndarray, least_gain: float, margin: float) -> Split | None:
    """The best split of a design, if it gains enough. The data allow those within `margin` of its gain."""
    low, high = FEWEST_BEFORE, len(rows) - FEWEST_AFTER
    if high < low:
        return None
    penalty = np.log(len(rows)) / 2
    whole = _scores(_without_ramp((rows.T @ rows)[None]), penalty)[0]
    tried, gains = np.empty(0, int), np.empty(0)
    while True:
        # Each round searches around the best so far, and more finely near the end of that range.
        distances = np.append(np.linspace(0, high - low, _GRID), np.geomspace(1, high - low + 1, _GRID // 2) - 1)
        places = np.unique(high - distances.round().astype(int))
        found = _split_scores(rows, places, penalty) - whole
        tried, gains, best = np.append(tried, places), np.append(gains, found), found.argmax()
        if found[best] < least_gain / 2 or len(places) > high - low:
            break
        reach = _REACH * (high - low) // _GRID + 1
        low, high = max(places[best] - reach, low), min(places[best] + reach, high)
    if gains.max() < least_gain:
        return None
    row = int(tried[gains.argmax()])
    gains = gains / _dispersion(rows[:row])
    allowed, gain = tried[gains >= gains.max() - margin], float(gains.max())
    return Split(row, int(allowed.min()), int(allowed.max()), gain) if gain >= least_gain else None


def misfit(rows: np.ndarray) -> float:
    """How much likelier each innovation of a design is by its best regression than by the model, in log-likelihood."""
    gram = (rows.T @ rows)[None]
    best = _scores(_without_ramp(gram), np.log(len(rows)) / 2)[0]
    return float(best + gram[0, _TARGET, _TARGET] / 2) / len(rows)


def _split_scores(rows: np.ndarray, places: np.ndarray, penalty: float) -> np.ndarray:
    """For each place, the score of the rows before it plus that of the rest. Only the rest may drift, from there on."""
    grams = np.array([part.T @ part for part in np.split(rows, places)])
    before, after = grams.cumsum(0)[:-1], grams[::-1].cumsum(0)[-2::-1]
    starts = rows[places - 1, _RAMP][:, None]
    after[:, _RAMP] -= starts * after[:, _CONSTANT]
    after[:, :, _RAMP] -= starts * after[:, :, _CONSTANT]
    return _scores(np.concatenate([_without_ramp(before), after]), penalty).reshape(2, -1).sum(0)


def _without_ramp(grams: np.ndarray) -> np.ndarray:
    keep = np.arange(grams.shape[-1]) != _RAMP
    return grams * np.outer(keep, keep)


def _scores(grams: np.ndarray, penalty: float) -> np.ndarray:
    """The best penalised log-likelihood for each Gram matrix of a design, by forward selection of the regressors.

    With a residual square sum r over n rows, it is −r / 2 at unit variance, and −(r / v + n log v) / 2 at another.
    """
    each, counts = np.arange(len(grams)), grams[:, _CONSTANT, _CONSTANT]
    floors, best = _COLLINEAR * grams.diagonal(0, 1, 2), np.full(len(grams), -np.inf)
    for terms in range(grams.shape[-1]):
        residual = np.maximum(grams[:, _TARGET, _TARGET], floors[:, _TARGET])
        variance = np.maximum(residual / counts, _LEAST_VARIANCE)
        score = np.maximum(-residual / 2, -(residual / variance + counts * np.log(variance)) / 2 - penalty)
        best = np.where(counts >= _READINGS_FOR_A_TERM * terms, np.maximum(best, score - terms * penalty), best)
        squares = grams.diagonal(0, 1, 2)[:, :_TARGET]
        squares = np.where(squares > floors[:, :_TARGET], squares, np.inf)
        chosen = (grams[:, :_TARGET, _TARGET] ** 2 / squares).argmax(1)
        column = grams[each, chosen]
        grams = grams - column[:, :, None] * (column / squares[each, chosen, None])[:, None]
    return best


def _dispersion(rows: np.ndarray) -> float:
    """How many times more the residuals' mean square varies than that of white Gaussian noise, but at least 1.

    Heavy tails and bursts make a ratio of likelihoods too large by this factor.
    """
    rows = rows[:, np.arange(rows.shape[1]) != _RAMP]
    rows = rows / np.sqrt(np.square(rows).mean(0)).clip(np.finfo(float).tiny)
    regressors, target = rows[:, :_TARGET], rows[:, _TARGET]
    squares = np.square(target - regressors @ np.linalg.lstsq(regressors, target)[0])
    means = _lagged_mean(squares, 0, _BLOCK - 1)[_BLOCK - 1 :]
    return max(1.0, _BLOCK * means.var() / 2 / max(squares.mean(), _COLLINEAR) ** 2)
