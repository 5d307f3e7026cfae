"""Which noise is the wrong size, and by how much: maximum likelihood over a factor for each.

The size of the innovations cannot tell Q from R, but the likelihood can, because each shapes them differently in time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import chi2

from .. import linalg
from .checks import Sensors, mean_square
from .trials import Knob, Trial

NOTABLE = 1.3  # a variance that is off by less than this factor is not worth a word
_NUDGE = 0.02
_MOST_ROUNDS = 25
_MOST_KNOBS = 16
_RANGE = 1e-9, 1e12
_PRIOR = 0.02  # information added to each knob, which holds those that the data say nothing about


class Fit(NamedTuple):
    factors: dict[Knob, float]
    found: Sensors
    log_likelihood: float


@dataclass(frozen=True)
class Verdict:
    found: Sensors  # the innovations with the factors applied
    wrong: dict[Knob, float] = field(default_factory=dict)  # the factor that each should be multiplied by
    vague: set[Knob] = field(default_factory=set)  # those of them whose factor the data do not pin down
    suspects: dict[Knob, float] = field(default_factory=dict)  # where any one of these would explain the data


def _at(trial: Trial, factors: Mapping[Knob, float]) -> Fit:
    found = trial(factors)
    return Fit(dict(factors), found, sum(own.log_likelihood for own in found.values()))


def _slopes(trial: Trial, fit: Fit, knobs: Sequence[Knob]) -> tuple[np.ndarray, np.ndarray]:
    """The score and the Fisher information, for relative changes of the knobs.

    With w the whitened innovation, and a and B the slopes of the innovation and its covariance, whitened likewise, a
    step adds ½ (wᵀ B w − tr B) − aᵀ w to the score, and aᵢᵀ aⱼ + ½ tr(Bᵢ Bⱼ) to the information.
    """
    score, rows = np.zeros(len(knobs)), []
    for i, knob in enumerate(knobs):
        moved, row = trial(fit.factors | {knob: fit.factors[knob] * (1 + _NUDGE)}), []
        for sensor, own in fit.found.items():
            shift = own.whiten((moved[sensor].error - own.error)[..., None])[..., 0] / _NUDGE
            growth = own.whiten(own.whiten(moved[sensor].cov - own.cov).mT) / _NUDGE
            spread = (growth * own.white[..., None] * own.white[..., None, :]).sum() - linalg.diagonal(growth).sum()
            score[i] += float(spread / 2 - (shift * own.white).sum())
            row += [shift.flatten(), growth.flatten() / 2**0.5]
        rows.append(torch.cat(row))
    stacked = torch.stack(rows).numpy()
    return score, stacked @ stacked.T + _PRIOR * np.eye(len(knobs))


def _maximise(trial: Trial, fit: Fit, knobs: Sequence[Knob], enough: float = 0.05) -> Fit:
    """Fisher scoring. It does not begin unless it expects to gain `enough` log-likelihood."""
    for _ in range(_MOST_ROUNDS if knobs else 0):
        score, information = _slopes(trial, fit, knobs)
        now = np.array([fit.factors[knob] for knob in knobs])
        # A wide P0 is a choice, not a fault.
        lowest = np.array([1 if knob.role == "P0" else _RANGE[0] for knob in knobs])
        free, step = np.ones(len(knobs), bool), np.zeros(len(knobs))
        while free.any():
            # A variance falls at most tenfold in a round. The others then take the best step given that.
            held = information[np.ix_(free, ~free)] @ step[~free]
            step[free] = np.linalg.solve(information[np.ix_(free, free)], score[free] - held)
            floor = np.maximum(lowest / now, 0.1) - 1
            if not (stuck := free & (step < floor)).any():
                break
            worst = np.argmax(np.where(stuck, floor - step, -np.inf))
            step[worst], free[worst] = floor[worst], False
        if step @ score - step @ information @ step / 2 < enough:
            break
        for share in (1, 0.3, 0.1, 0.01):
            proposed = (now * (1 + share * step)).clip(lowest, _RANGE[1])
            try:
                new = _at(trial, fit.factors | dict(zip(knobs, proposed.tolist(), strict=True)))
            except ValueError:  # the filter overflowed
                continue
            if new.log_likelihood > fit.log_likelihood:
                break
        else:
            break
        fit, gained, enough = new, new.log_likelihood - fit.log_likelihood, 0.05
        if gained < enough:
            break
    return fit


def _uneven(found: Sensors, tail: float) -> bool:
    """Whether some component's innovations are still the wrong size."""
    for own in found.values():
        for column in np.moveaxis(own.standardised, -1, 0):
            values = column[~np.isnan(column)]
            if len(values) and not mean_square(np.square(values).mean(), len(values), tail).ok:
                return True
    return False


def judge(trial: Trial, tail: float, suspicious: bool) -> Verdict:
    """A knob is wrong if the likelihood needs it changed even when all the others are free to change.

    `suspicious` says that a check has failed, so that the search is worth making in any case.
    """
    knobs, threshold = list(trial.sizes), chi2.isf(tail, 1) / 2
    given = _at(trial, dict.fromkeys(knobs, 1.0))
    best = _maximise(trial, given, knobs, 0.05 if suspicious else threshold / 2)
    apart = [knob._replace(entry=i if size > 1 else None) for knob, size in trial.sizes.items() for i in range(size)]
    if len(knobs) < len(apart) <= _MOST_KNOBS and (best is not given or _uneven(best.found, tail)):
        start = best._replace(factors={knob: best.factors[knob._replace(entry=None)] for knob in apart})
        extra = chi2.isf(tail, len(apart) - len(knobs)) / 2
        finer = _maximise(trial, start, apart, extra / 4)
        if finer.log_likelihood - best.log_likelihood > extra:
            best, knobs = finer, apart
    if best.log_likelihood - given.log_likelihood <= chi2.isf(tail, len(knobs)) / 2:
        return Verdict(given.found)

    # Put the knobs back one by one, the least needed first, for as long as the likelihood allows.
    peak, changed, errors, released = best, list(knobs), _errors(trial, best, knobs), []
    for knob in sorted(knobs, key=lambda knob: _clarity(peak.factors[knob], errors[knob])):
        if _clarity(peak.factors[knob], errors[knob]) ** 2 > 4 * threshold:
            continue
        others = [other for other in changed if other != knob]
        without = _maximise(trial, _at(trial, best.factors | {knob: 1.0}), others)
        if best.log_likelihood - without.log_likelihood <= threshold:
            best, changed = without, others
            released.append(knob)
    wrong = {knob: best.factors[knob] for knob in changed if not 1 / NOTABLE < best.factors[knob] < NOTABLE}
    if len(changed) == len(wrong) == 1 and _clarity(peak.factors[changed[0]], errors[changed[0]]) ** 2 <= 4 * threshold:
        rivals = {
            knob: _maximise(trial, given._replace(factors=dict.fromkeys(knobs, 1.0)), [knob]) for knob in released
        }
        close = {
            k: fit.factors[k] for k, fit in rivals.items() if best.log_likelihood - fit.log_likelihood < threshold / 2
        }
        if close:
            return Verdict(best.found, suspects=wrong | close)
    errors = _errors(trial, best, changed) if changed else {}
    return Verdict(best.found, wrong, {knob for knob in wrong if errors[knob] > 0.6})


def _errors(trial: Trial, fit: Fit, knobs: Sequence[Knob]) -> dict[Knob, float]:
    """The relative standard error of each factor."""
    return dict(zip(knobs, np.sqrt(np.linalg.inv(_slopes(trial, fit, knobs)[1]).diagonal()).tolist(), strict=True))


def _clarity(factor: float, error: float) -> float:
    """How many standard errors a factor is from 1, on the scale that understates it."""
    return (1 - 1 / factor if factor > 1 else -float(np.log(factor))) / error
