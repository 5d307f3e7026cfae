"""An alarm for a model that does not fit its readings: Page's CUSUM test, against several kinds of fault at once.

If the model is right, each whitened innovation e is N(0, 1) whatever came before it. Each fault is another Gaussian
for e, whose mean may depend on the past. The evidence for a fault is the log of its density over the model's, and the
test keeps the largest sum of evidence over any stretch that ends now:

    sum ← max(0, sum + evidence)

Under the model, exp(Σ evidence) from any start is a supermartingale, so it ever passes exp(h) with a probability of at
most exp(−h) (Ville's inequality). That bounds the rate of false alarms, whatever the inputs and feedback.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch

from .. import linalg
from ..arrays import Array, ArrayLike, as_tensor
from ..linalg.tolerances import rounding
from .stepper import Call, Estimate


class _Fault(NamedTuple):
    """e ~ N(mean, variance), where the mean is the sum of the first three fields, each times its regressor."""

    offset: float = 0.0  # times 1: a bias or a drift
    persistence: float = 0.0  # times the sign of the last innovation: wrong dynamics
    gain: float = 0.0  # times the sign of the prediction's move: the reading moves more or less than predicted
    variance: float = 1.0


# A test for a shift of δ standard deviations gathers evidence from any shift above δ / 2, and one for twice the
# variance from 1.4 times. So the smallest faults here say what is too slight to ring, and the largest ring soonest.
# There is none for a smaller variance: a filter that claims less than it knows does no harm.
_SHIFTS = (-1.5, -0.5, 0.5, 1.5)
_FAULTS = (
    *(_Fault(**{field: shift}) for field in ("offset", "persistence", "gain") for shift in _SHIFTS),
    _Fault(variance=2),
    _Fault(variance=6),
)
_MOST_EVIDENCE = 3.0  # from one value, so that an outlier cannot ring the alarm. Less evidence keeps the bound.
# One more sum is for a stuck sensor. The model never repeats a reading, but a coarse sensor often does so a few times.
_REPEATED, _NOT_REPEATED = 0.5, -100.0
_SUMS = len(_FAULTS) + 1
_WILDEST = 1e6  # standard deviations. A larger innovation says no more, and its square might overflow.
_NUMBERS_AT_ONCE = 2**18  # of evidence over whole sequences
_FLOAT64 = torch.empty(0, dtype=torch.float64)

# Evidence is ½ e² − ½ ((e − mean) / σ)² − log σ. The matrix takes the regressors and e to (e − mean) / (σ √2). Its last
# column only keeps a place for the stuck sensor.
*_COEFFICIENTS, _VARIANCES = np.array([*_FAULTS, _Fault()]).T
_TO_DISTANCES = np.vstack([np.negative(_COEFFICIENTS), np.ones(_SUMS)]) / np.sqrt(2 * _VARIANCES)
_LOG_SCALES = np.log(_VARIANCES) / 2


class Values(NamedTuple):
    """Components of readings, in arrays of one shape."""

    white: np.ndarray  # the whitened innovations, NaN where missing
    predicted: np.ndarray
    z: np.ndarray

    def part(self, index: slice | tuple[int | EllipsisType, slice]) -> "Values":
        return Values(*(values[index] for values in self))


def threshold(probability: float, count: float) -> float:
    """What some sum passes with at most that probability, among `count` innovations of a right model."""
    return math.log(_SUMS * max(count, 1) / probability)


def _evidence(now: Values, last: Values) -> np.ndarray:
    """(..., sums), from the values (...) and those before them."""
    white = np.minimum(np.maximum(now.white, -_WILDEST), _WILDEST)
    terms = np.ones((*white.shape, len(_TO_DISTANCES)))
    terms[..., 1], terms[..., 2], terms[..., 3] = np.sign(last.white), np.sign(now.predicted - last.predicted), white
    distances = (terms.reshape(-1, len(_TO_DISTANCES)) @ _TO_DISTANCES).reshape(*white.shape, _SUMS)
    evidence = np.minimum((white * white / 2)[..., None] - distances * distances - _LOG_SCALES, _MOST_EVIDENCE)
    evidence[..., -1] = np.where(now.z == last.z, _REPEATED, _NOT_REPEATED)
    return evidence


def largest_sums(values: Values) -> np.ndarray:
    """(..., T), the largest sum after each of one component's values (..., T).

    Shorter sequences end in NaN, and so do their results. With the running total C of the evidence, Page's recursion
    is sum[t] = C[t] − min(0, C[0], ..., C[t]).
    """
    last, largest = Values(*(np.insert(x[..., :-1], 0, 0, -1) for x in values)), np.empty_like(values.white)
    sums = np.zeros((*largest.shape[:-1], 1, _SUMS))
    steps = max(1, _NUMBERS_AT_ONCE // sums.size)
    for first in range(0, largest.shape[-1], steps):
        block = (..., slice(first, first + steps))
        totals = sums[..., -1:, :] + _evidence(values.part(block), last.part(block)).cumsum(-2)
        sums = totals - np.minimum.accumulate(np.minimum(totals, 0), -2)
        largest[block] = sums.max(-1)
    return largest


class Watch(NamedTuple):
    """What the alarm remembers of one sensor."""

    last: np.ndarray  # (3, tracks, m): the fields of the last `Values` that were not missing
    sums: np.ndarray  # (tracks, m, sums)
    onsets: np.ndarray  # (tracks, m, sums): the step at which each sum's stretch began

    @classmethod
    def blank(cls, tracks: int, size: int) -> "Watch":
        return cls(np.zeros((len(Values._fields), tracks, size)), *np.zeros((2, tracks, size, _SUMS)))

    def after(self, step: int, values: Values) -> "Watch":
        """With one more reading (tracks, m)."""
        evidence, last = _evidence(values, Values(self.last[0], self.last[1], self.last[2])), np.array(values)
        if np.count_nonzero(missing := np.isnan(values.white)):
            evidence[missing], last = 0, np.where(missing, self.last, last)
        return Watch(last, np.maximum(self.sums + evidence, 0), np.where(self.sums, self.onsets, step))


class Alarm(NamedTuple):
    """The test, one update at a time. It never changes in place, so copies of a filter may share it."""

    rate: float  # the most false alarms for each track and step
    changed_at: np.ndarray  # (tracks,): where the evidence that first rang the alarm began, or −1
    watches: Mapping[tuple[str, int], Watch]  # by a sensor's name and size, which an h of one update's own may change
    predicts: int = 0  # so far
    reads: int = 0  # how many values the updates so far had room for, in each track

    @classmethod
    def of(cls, rate: float, tracks: int) -> "Alarm":
        if not (isinstance(rate, numbers.Real) and 0 < rate <= 0.1):
            raise ValueError(
                f"alarm must be the false alarms for each step, above 0 and at most 0.1, such as 1e-6, got {rate!r}"
            )
        return cls(float(rate), np.full(tracks, -1), {})

    def cleared(self) -> "Alarm":
        """Silent and without evidence. Steps go on being counted."""
        return self._replace(changed_at=np.full_like(self.changed_at, -1), watches={})

    def after_predict(self) -> "Alarm":
        return Alarm(self.rate, self.changed_at, self.watches, self.predicts + 1, self.reads)

    def after_update(self, calls: Sequence[Call], estimates: Sequence[Estimate], delay: int) -> "Alarm":
        """Given each sensor's call and its result, for readings that were taken `delay` predicts ago."""
        changed_at, watches, count = self.changed_at, dict(self.watches), self.reads
        tracks, step = len(changed_at), max(self.predicts - 1 - delay, 0)
        for call, estimate in zip(calls, estimates, strict=True):
            values = _values_of(call, estimate, tracks)
            key = call.sensor, values.white.shape[1]
            watch = watches[key] = (watches.get(key) or Watch.blank(tracks, key[1])).after(step, values)
            count += key[1]
            limit = threshold(self.rate, count / max(self.predicts, 1))
            if np.count_nonzero(watch.sums > limit):
                sums, onsets = watch.sums.reshape(tracks, -1), watch.onsets.reshape(tracks, -1)
                leading = np.arange(tracks), sums.argmax(1)
                changed_at = np.where(
                    (changed_at < 0) & (sums[leading] > limit), onsets[leading].astype(int), changed_at
                )
        return Alarm(self.rate, changed_at, watches, self.predicts, count)


def _values_of(call: Call, estimate: Estimate, tracks: int) -> Values:
    """(tracks, m), of an update that has succeeded."""
    innovation, predicted = _in_float64(estimate.reported("innovation")), _in_float64(estimate.reported("z_mean"))
    z = innovation if call.z is None else _in_float64(call.z)
    z = z if z.size == innovation.size else np.broadcast_to(z, innovation.shape)
    white = _whitened(innovation.reshape(tracks, -1), estimate.reported("z_cov"))
    return Values(white, predicted.reshape(white.shape), z.reshape(white.shape))


def _in_float64(value: ArrayLike) -> np.ndarray:
    is_plain = isinstance(value, np.ndarray | float) or (type(value) is list and all(type(x) is float for x in value))
    return np.asarray(value if is_plain else as_tensor(value, "z").detach().cpu().double(), float)


def _whitened(innovation: np.ndarray, cov: Array) -> np.ndarray:
    """L⁻¹ ν (tracks, m) for S = L Lᵀ over the values that were read. NaN for others, and for those without variance.

    It calls NumPy where it can, which for one small matrix is several times quicker than PyTorch.
    """
    tracks, size = innovation.shape
    S = _in_float64(cov).reshape(tracks, size, size)
    if size == 1:
        return innovation / np.sqrt(np.where(S[:, 0] > 0, S[:, 0], math.nan))
    if np.count_nonzero(missing := np.isnan(innovation)):
        S, innovation = (
            np.where(missing[:, None] | missing[..., None], np.eye(size), S),
            np.where(missing, 0, innovation),
        )
    # A pivot this small beside its row is rounding error, in the precision that the filter ran in.
    floor = S.diagonal(0, 1, 2) * rounding(cov if isinstance(cov, torch.Tensor) else _FLOAT64)
    with suppress(np.linalg.LinAlgError):
        chol = np.linalg.cholesky(S)
        if not np.count_nonzero(chol.diagonal(0, 1, 2) ** 2 <= floor):
            return np.where(missing, math.nan, np.linalg.solve(chol, innovation[..., None])[..., 0])
    factor = linalg.cholesky(torch.from_numpy(S), torch.from_numpy(floor))
    white = linalg.solve_lower(factor, torch.from_numpy(innovation)[..., None])[..., 0]
    return np.where(missing | (linalg.diagonal(factor) == 0).numpy(), math.nan, white.numpy())
