"""Judge a filter by its own innovations, and say in plain words what looks wrong."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import norm

from ..arrays import ArrayLike, gradients
from ..filters.sequences import as_track
from ..filters.track import Track
from ..model.problem import Problem
from ..model.state_space import StateSpaceModel
from . import checks
from .calls import FilterCall
from .checks import Check
from .outliers import WINDOW, GrossErrors, far_off
from .residuals import PLAIN, Masks, Residuals, Sensors, StateErrors, innovations, sampled_share
from .scales import NOTABLE, Verdict, judge
from .trials import Noise, Trial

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
        sampled: The share of steps in which points stood in for a closed form: see `PTPE`. That is no fault.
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
    sampled: float = 0.0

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
        lines += [f"{'lost tracks':20} {f'{self.lost.sum()} of {self.lost.size}':>9}"]
        lines += [f"{'sampled steps':20} {self.sampled:>9.1%}", ""]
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
    call = FilterCall.of(model, z, u, **options)
    problem, result = call.run()
    tail, gate, batch = 1 - confidence, call.options.gate, problem.readings.batch
    sensors = innovations(problem, result)
    if all(sensor.error.isnan().all() for sensor in sensors.values()):
        raise ValueError("z holds no readings to judge the filter by")
    count = sum(int(sensor.known.sum()) for sensor in sensors.values())
    accepted = {key: sensor.accepted for key, sensor in sensors.items()}
    errors = None if truth is None else StateErrors(problem, result, truth)
    nis, whiteness = checks.nis(sensors, gate, tail), checks.whiteness(sensors, accepted, tail).check
    nees, coverage = (None, None) if errors is None else checks.nees_and_coverage(errors, tail)

    gross = GrossErrors(sensors, errors, tail, batch)
    verdict, clean = Verdict(sensors), {key: accepted[key] & ~gross.far[key] for key in sensors}
    enough, explained = count >= _FEWEST_READINGS, False
    if blame and enough:
        with gradients(False):
            plain = problem if problem.readings.kind == PLAIN else call.pose(PLAIN)
            verdict, explained = _blame(call, plain, sensors, gross, tail, suspicious=not (nis.ok and whiteness.ok))
        clean = {key: sensor.known for key, sensor in verdict.sensors.items()}
    noise = _noise_findings(verdict)
    pattern = _pattern_findings(verdict.sensors, clean, tail, rescaled=blame)
    findings = gross.loss_findings() + ([] if explained else gross.reading_findings(gate))
    if _notable(nis) and not findings and not noise:
        findings.append(f"The innovations' variance is {_off_by(nis.value)} than the filter expects.")
    findings += _contradictions([*sensors.values(), *([errors] if errors else [])]) + pattern
    if pattern and noise:
        findings.append("The factors below only make up for that, and may not be the true noise.")
    findings += noise if enough else [f"Too few readings to judge the filter by: {count}."]
    if nees is not None and _notable(nees):
        unseen = (
            "" if findings else " The readings do not show it: check P0, and the states that they say little about."
        )
        findings.append(f"The true errors' variance is {_off_by(nees.value)} than the filter claims.{unseen}")

    return Diagnosis(
        findings=tuple(findings),
        nis=nis,
        reading_coverage=checks.reading_coverage(sensors, gate, tail),
        whiteness=whiteness,
        nees=nees,
        coverage=coverage,
        lost_at=gross.lost_at.reshape(batch),
        innovations={
            name: sensor.standardised[..., i].reshape(*batch, -1)
            for sensor in sensors.values()
            for i, name in enumerate(sensor.component_names)
        },
        confidence=confidence,
        track=as_track(problem, result),
        sampled=sampled_share(problem, result),
    )


def _blame(
    call: FilterCall, problem: Problem, sensors: Sensors, gross: GrossErrors, tail: float, *, suspicious: bool
) -> tuple[Verdict, bool]:
    """The verdict on the noise, from the sound part of the data, and whether it explains the gross errors as well."""

    def trial(ends: np.ndarray, *, with_outliers: bool = False) -> Trial:
        # No factor gives an impossible reading a likelihood, so those are always left out.
        ignored = {key: each.impossible | (gross.outliers[key] & (not with_outliers)) for key, each in sensors.items()}
        return Trial(problem, call.options, ignored, ends, has_P0=call.start is None)

    lengths, lost = np.array(problem.readings.track_lengths), gross.lost_at >= 0
    mostly_lost = lost[lengths > 0].mean() >= 0.5  # then the noise may be why
    verdict = judge(trial(lengths if mostly_lost else np.where(lost, 0, lengths)), tail, suspicious)
    if not verdict.wrong or not (lost.any() or any(far.any() for far in gross.far.values())):
        return verdict, False
    whole = trial(lengths, with_outliers=True)
    if not any(far_off(sensor, tail).any() for sensor in whole.innovations(whole.run(verdict.wrong)).values()):
        return verdict, whole.steps == lengths.sum()
    before_loss = np.where(lost, gross.lost_at - WINDOW // 2, lengths).clip(0)
    if mostly_lost and before_loss.sum() >= _FEWEST_READINGS:
        verdict = judge(trial(before_loss), tail, suspicious)
    return verdict, False


def _noise_findings(verdict: Verdict) -> list[str]:
    """Sentences about the noises that are the wrong size."""

    def describe(noise: Noise, factor: float) -> str:
        direction = "too small" if factor > 1 else "too large"
        if noise in verdict.suspects:
            return f"{noise} is {direction}"
        if noise in verdict.vague:
            return f"{noise} is {direction}, though the data do not say by how much"
        return f"{noise} is about {_times(factor)} times {direction}"

    if verdict.suspects:
        return [
            f"Either {' or '.join(describe(*item) for item in verdict.suspects.items())}: the data cannot tell which."
        ]
    return [f"{describe(*item)}." for item in verdict.wrong.items()]


def _contradictions(residuals: list[Residuals]) -> list[str]:
    """Sentences about readings and true states that the filter holds to be impossible."""
    return [
        f"At {count} steps the filter is certain of part of {each.name}, and wrong: a variance of zero should not be."
        for each in residuals
        if (count := each.impossible.sum())
    ]


def _pattern_findings(sensors: Sensors, kept: Masks, tail: float, rescaled: bool) -> list[str]:
    """Sentences about bias and correlation, which no size of noise explains."""
    findings, columns = [], sum(sensor.error.shape[-1] for sensor in sensors.values())
    for key, sensor in sensors.items():
        for i, name in enumerate(sensor.component_names):
            present = kept[key] & ~np.isnan(sensor.standardised[..., i])
            values = sensor.standardised[..., i][present]
            if len(values) < _FEWEST_READINGS:
                continue
            chance = norm.isf(tail / columns / 2) / np.sqrt(len(values))
            if abs(values.mean()) > max(chance, _NOTABLE_BIAS) * np.sqrt(np.square(values).mean()):
                errors, variances = sensor.error[..., i].numpy()[present], sensor.cov[..., i, i].numpy()[present]
                offset = np.average(errors, weights=1 / variances)
                side = "above" if offset > 0 else "below"
                cause = "f or h is biased, or Q allows no drift"
                findings.append(f"{name} lies {abs(offset):.2g} {side} its prediction on average: {cause}.")
    white = checks.whiteness(sensors, kept, tail)
    if not white.check.ok and abs(white.strongest) > _NOTABLE_CORRELATION and not findings:
        cause = (
            " even with the noise rescaled: f misses some of the dynamics, or the noise is not white"
            if rescaled
            else ": Q and R are out of proportion, or f misses some of the dynamics"
        )
        findings.append(f"The innovations are correlated in time ({white.strongest:+.2f}){cause}.")
    return findings


def _notable(check: Check) -> bool:
    """Whether a mean square is out of bounds, and by enough to matter."""
    return not check.ok and not 1 / NOTABLE < check.value < NOTABLE


def _times(factor: float) -> str:
    """A ratio or its inverse, to two digits."""
    return f"{float(f'{max(factor, 1 / max(factor, 1e-300)):.2g}'):,g}"


def _off_by(ratio: float) -> str:
    return f"about {_times(ratio)} times {'larger' if ratio > 1 else 'smaller'}"
