"""Judge a filter by its own innovations, and say in plain words what looks wrong."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import norm

from ..arrays import ArrayLike
from ..estimation import sequences
from ..model.state_space import StateSpaceModel
from ..estimation.stages import label
from ..filters.track import Track
from . import checks, residuals, scales
from .checks import Check, Masks, Sensors
from .residuals import Residuals
from .scales import NOTABLE, Verdict
from .strays import WINDOW, Strays, far_off
from .trials import Knob, Trial

_FEWEST_READINGS = 20
_NOTABLE_CORRELATION = 0.15
_NOTABLE_BIAS = 0.2  # standard deviations


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """How well a filter's stated uncertainty fits the data. Print it.

    Each check has a `value`, its bounds `low` and `high`, and `ok`.

    Attributes:
        findings: What looks wrong, in sentences.
        nis: The mean normalised innovation squared, per degree of freedom. It should be near 1.
        reading_coverage: The share of readings inside their predicted 95% ellipsoids.
        whiteness: The innovations' autocorrelations at lags 1 to 10, squared and over their variance. Near 1 if white.
        nees: The mean normalised estimation error squared, per degree of freedom. None without `truth`.
        coverage: The share of true states inside their 95% ellipsoids. None without `truth`.
        lost_at: (...), the step at which each track was first lost, or −1.
        innovations: For each component of the readings (..., T), in standard deviations. NaN where missing.
        confidence: Of the bounds.
        track: The filter's result.
    """

    findings: tuple[str, ...]
    nis: Check
    reading_coverage: Check
    whiteness: Check
    nees: Check | None
    coverage: Check | None
    lost_at: np.ndarray
    innovations: dict[str, np.ndarray]
    confidence: float
    track: Track

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    @property
    def lost(self) -> np.ndarray:
        """(...), whether each track was ever lost."""
        return self.lost_at >= 0

    def __repr__(self) -> str:
        rows = [
            ("NIS", self.nis, ".2f"),
            ("readings in 95% band", self.reading_coverage, ".1%"),
            ("whiteness", self.whiteness, ".2f"),
            ("NEES", self.nees, ".2f"),
            ("truth in 95% band", self.coverage, ".1%"),
        ]
        lines = [f"{'':20} {'value':>9}   {100 * self.confidence:g}% bounds"]
        for name, check, style in rows:
            if check is not None and np.isnan(check.value):
                lines.append(f"{name:20} {'':9}   too few data")
            elif check is not None:
                value = format(check.value, style if check.value < 1e5 else ".1e")
                remark = "ok" if check.ok else "high" if check.value > check.high else "low"
                lines.append(f"{name:20} {value:>9}   {f'{check.low:{style}} to {check.high:{style}}':18}{remark}")
        lines += [f"{'lost tracks':20} {f'{self.lost.sum()} of {self.lost.size}':>9}", ""]
        lines += [textwrap.fill(finding, 100, initial_indent="- ", subsequent_indent="  ") for finding in self.findings]
        if self.ok:
            passed = all(check is None or check.ok for _, check, _ in rows)
            lines.append("Nothing looks wrong." if passed else "Nothing is wrong by enough to matter.")
        return "\n".join(lines)


def diagnose(
    model: StateSpaceModel,
    z: ArrayLike,
    u: ArrayLike = None,
    *,
    truth: ArrayLike = None,
    confidence: float = 0.999,
    blame: bool = True,
    **options: Any,
) -> Diagnosis:
    """Filter the data, and test whether the errors are as large and as random as the filter claims.

    Args:
        model: The model. It is not changed.
        z: Readings, as for `filter`.
        u: Known inputs, as for `filter`.
        truth: The true states (..., T, n), NaN where unknown.
        confidence: The probability that a right model passes each check.
        blame: Find which noise is the wrong size, by filtering up to 5,000 steps again with each rescaled. That takes
            five runs if all is well, and some dozens if not.
        options: For `filter`, such as `dt`, `method` or `gate`.
    """
    if not 0.5 <= confidence < 1:
        raise ValueError(f"confidence must be at least 0.5 and below 1, got {confidence}")
    tail, gate = 1 - confidence, options.get("gate")
    options["readings"] = True
    track = sequences.filter(model, z, u, **options)
    found = residuals.innovations(model, track, z)
    if all(own.error.isnan().all() for own in found.values()):
        raise ValueError("z holds no readings to judge the filter by")
    count = sum(int((own.dof > 0).sum()) for own in found.values())
    kept = residuals.accepted(track, found)
    errors = None if truth is None else residuals.errors(model, track, truth)
    nis, whiteness = checks.nis(found, kept, gate, tail), checks.whiteness(found, kept, tail)
    nees, coverage = (None, None) if errors is None else checks.nees_and_coverage(errors, tail)

    strays = Strays(found, kept, errors, tail, tuple(track.mean.shape[:-2]))
    verdict, clean = Verdict(found), {key: kept[key] & ~strays.far[key] for key in found}
    enough, explained = count >= _FEWEST_READINGS, False
    if blame and enough:
        lengths = (~residuals.flat(track.mean, 2)[..., 0].isnan()).sum(1).numpy()
        trial = partial(Trial, model, track, z, u, options)
        verdict, explained = _blame(trial, strays, lengths, tail, suspicious=not (nis.ok and whiteness.check.ok))
        clean = {key: own.dof > 0 for key, own in verdict.found.items()}
    noise = _noise_findings(verdict, model)
    pattern = _pattern_findings(verdict.found, clean, tail, rescaled=blame)
    findings = strays.losses() + ([] if explained else strays.misreadings(gate))
    if _notable(nis) and not findings and not noise:
        findings.append(f"The innovations' variance is {_off_by(nis.value)} than the filter expects.")
    findings += _contradictions(found, errors) + pattern
    if pattern and noise:
        findings.append("The factors below only make up for that, and may not be the true noise.")
    findings += noise if enough else [f"Too few readings to judge the filter by: {count}."]
    if nees is not None and _notable(nees):
        unseen = (
            "" if findings else " The readings do not show it: check P0, and the states that they say little about."
        )
        findings.append(f"The true errors' variance is {_off_by(nees.value)} than the filter claims.{unseen}")

    shape = track.mean.shape[:-1]
    innovations = {
        name: own.standardised[..., i].reshape(shape)
        for sensor, own in found.items()
        for i, name in enumerate(residuals.reading_names(sensor, own.error.shape[-1]))
    }
    scores = nis, checks.reading_coverage(found, kept, gate, tail), whiteness.check, nees, coverage
    return Diagnosis(tuple(findings), *scores, strays.lost_at.reshape(shape[:-1]), innovations, confidence, track)


def _blame(
    trial: Callable[[Masks, np.ndarray], Trial], strays: Strays, lengths: np.ndarray, tail: float, suspicious: bool
) -> tuple[Verdict, bool]:
    """The verdict on the noise, from the sound part of the data, and whether it explains the strays as well."""
    lost = strays.lost_at >= 0
    mostly = lost[lengths > 0].mean() >= 0.5  # then the noise may be why
    sound = trial(strays.outliers, lengths if mostly else np.where(lost, 0, lengths))
    verdict = scales.judge(sound, tail, suspicious)
    if not verdict.wrong or not (lost.any() or any(far.any() for far in strays.far.values())):
        return verdict, False
    whole = trial({key: np.zeros_like(far) for key, far in strays.far.items()}, lengths)
    if not any(far_off(own, tail).any() for own in whole(verdict.wrong).values()):
        return verdict, whole.steps == lengths.sum()
    before = np.where(lost, strays.lost_at - WINDOW // 2, lengths).clip(0)
    if mostly and before.sum() >= _FEWEST_READINGS:
        verdict = scales.judge(trial(strays.outliers, before), tail, suspicious)
    return verdict, False


def _noise_findings(verdict: Verdict, model: StateSpaceModel) -> list[str]:
    def describe(knob: Knob, factor: float) -> str:
        name = label(knob.role, knob.sensor)
        if knob.entry is not None and knob.role == "Q":
            name = f"Q for {model.state_names[knob.entry]}"
        elif knob.entry is not None:
            name = (
                f"R for {residuals.reading_names(knob.sensor, verdict.found[knob.sensor].error.shape[-1])[knob.entry]}"
            )
        direction = "too small" if factor > 1 else "too large"
        if knob in verdict.vague or knob in verdict.suspects:
            return f"{name} is {direction}" + (", though the data do not say by how much" * (knob in verdict.vague))
        return f"{name} is about {_times(factor)} times {direction}"

    if verdict.suspects:
        return [
            f"Either {' or '.join(describe(*item) for item in verdict.suspects.items())}: the data cannot tell which."
        ]
    return [f"{describe(*item)}." for item in verdict.wrong.items()]


def _contradictions(found: Sensors, errors: Residuals | None) -> list[str]:
    named = {label("z", sensor): own for sensor, own in found.items()} | ({"the state": errors} if errors else {})
    return [
        f"At {count} steps the filter is certain of part of {name}, and wrong: a variance of zero should not be."
        for name, own in named.items()
        if (count := own.impossible.sum())
    ]


def _pattern_findings(found: Sensors, kept: Masks, tail: float, rescaled: bool) -> list[str]:
    """Bias and correlation, which no size of noise explains."""
    said, columns = [], sum(own.error.shape[-1] for own in found.values())
    for sensor, own in found.items():
        for i, name in enumerate(residuals.reading_names(sensor, own.error.shape[-1])):
            present = kept[sensor] & ~np.isnan(own.standardised[..., i])
            values = own.standardised[..., i][present]
            if len(values) < _FEWEST_READINGS:
                continue
            chance = norm.isf(tail / columns / 2) / np.sqrt(len(values))
            if abs(values.mean()) > max(chance, _NOTABLE_BIAS) * np.sqrt(np.square(values).mean()):
                offset = np.average(own.error[..., i].numpy()[present], weights=1 / own.cov[..., i, i].numpy()[present])
                side = "above" if offset > 0 else "below"
                cause = "f or h is biased, or Q allows no drift"
                said.append(f"{name} lies {abs(offset):.2g} {side} its prediction on average: {cause}.")
    white = checks.whiteness(found, kept, tail)
    if not white.check.ok and abs(white.strongest) > _NOTABLE_CORRELATION and not said:
        cause = (
            " even with the noise rescaled: f misses some of the dynamics, or the noise is not white"
            if rescaled
            else ": Q and R are out of proportion, or f misses some of the dynamics"
        )
        said.append(f"The innovations are correlated in time ({white.strongest:+.2f}){cause}.")
    return said


def _notable(check: Check) -> bool:
    return not check.ok and not 1 / NOTABLE < check.value < NOTABLE


def _times(factor: float) -> str:
    """A ratio or its inverse, to two digits."""
    return f"{float(f'{max(factor, 1 / max(factor, 1e-300)):.2g}'):,g}"


def _off_by(ratio: float) -> str:
    return f"about {_times(ratio)} times {'larger' if ratio > 1 else 'smaller'}"
