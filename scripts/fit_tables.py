"""Fit the Gaussian mixtures behind the smooth activations, and the C core's Mills-ratio polynomial.

Rewrites ptpe_filter/moments/unit_fits.py and ptpe_filter/native/core/mills.h, and prints the largest errors.
"""

from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from scipy.special import erfcx, expit, ndtr

PACKAGE = Path(__file__).parent.parent / "ptpe_filter"
X = np.linspace(0, 40, 4001)[:, None]
TERMS = 8
MILLS_KNEE = 5.0


def density(variances):
    return np.exp(-(X**2) / (2 * variances)) / np.sqrt(2 * np.pi * variances)


def logistic_mixture():
    """Weights and variances with sigmoid(x) = sum of w Phi(x / sigma), matching softplus, value and slope at once."""
    target = np.vstack([np.log1p(np.exp(-X)), expit(-X), expit(X) * expit(-X)])[:, 0]

    def solve(log_variances):
        variances = np.exp(log_variances)
        tail, bell = ndtr(-X / np.sqrt(variances)), density(variances)
        basis = np.vstack([variances * bell - X * tail, tail, bell])
        # The last weight is one minus the others, so that the limits at infinity are exact.
        free = np.linalg.lstsq(basis[:, :-1] - basis[:, -1:], target - basis[:, -1], rcond=None)[0]
        weights = np.append(free, 1 - free.sum())
        return weights, basis @ weights - target

    start = np.log(np.geomspace(0.5, 18, TERMS))
    best = least_squares(lambda p: 1e8 * solve(p)[1], start, jac="3-point", xtol=1e-14, ftol=1e-14).x
    weights, errors = solve(best)
    print("softplus, sigmoid and slope:", np.abs(errors).reshape(3, -1).max(1))
    return weights, np.exp(best)


def bump(function, variances):
    """Coefficients c, d with function(x) function(-x) = sum of c N(x) + d N''(x), and the errors."""
    basis = np.hstack([density(variances), density(variances) * (X**2 / variances - 1) / variances])
    target = (function(X) * function(-X))[:, 0]
    coefficients = np.linalg.lstsq(basis, target, rcond=None)[0]
    return coefficients.reshape(2, -1), basis @ coefficients - target


def gelu_table():
    def fit(p):
        return bump(lambda x: x * ndtr(x), np.append(1, np.exp(p)))

    best = least_squares(lambda p: 1e8 * fit(p)[1], np.log([0.55, 0.7, 0.85]), xtol=1e-14, ftol=1e-14).x
    coefficients, errors = fit(best)
    print("gelu bump:", np.abs(errors).max())
    return np.column_stack([np.append(1, np.exp(best)), [1, 0, 0, 0], *coefficients])


def write_mixtures():
    weights, variances = logistic_mixture()
    softplus, errors = bump(lambda x: np.logaddexp(0, x), variances)
    print("softplus bump:", np.abs(errors).max())
    tables = {
        "SIGMOID": np.column_stack([variances, weights, np.zeros((TERMS, 2))]),
        "SOFTPLUS": np.column_stack([variances, weights, *softplus]),
        "SILU": np.column_stack([variances, weights, -weights * variances, -weights * variances**2]),
        "GELU": gelu_table(),
    }
    text = (
        '"""Gaussian mixtures behind the smooth activations. Written by scripts/fit_tables.py.\n\n'
        "Each row is (σ², w, c, d). With N the density of N(0, σ²), the unit's gate is Σ w Φ(x / σ),\n"
        "and φ(x) φ(−x) = Σ c N(x) + d N''(x), which gives the unit's variance.\n"
        '"""\n\n'
    )
    for name, table in tables.items():
        text += f"{name} = (\n" + "".join(f"    {tuple(row)},\n" for row in table.tolist()) + ")\n"
    (PACKAGE / "moments" / "unit_fits.py").write_text(text, encoding="utf-8")


def write_mills():
    """Phi(-t) / pdf(t) = u p(2 u - 1), with u = knee / (knee + t)."""
    u = (1 + np.cos(np.linspace(0, np.pi, 400, endpoint=False))) / 2
    ratio = np.sqrt(np.pi / 2) * erfcx((MILLS_KNEE / u - MILLS_KNEE) / np.sqrt(2))
    text = (
        "/* Phi(-t) / pdf(t) = u p(2 u - 1) with u = MILLS_KNEE / (MILLS_KNEE + t); highest power of p first.\n"
        " * Written by scripts/fit_tables.py. */\n"
        f"#define MILLS_KNEE {MILLS_KNEE}\n"
    )
    for condition, degrees in (("#if PTPE_FLOAT", (9, 9)), ("#else", (16, 13))):
        text += f"{condition}\n"
        for name, degree in zip(("MILLS", "ROUGH_MILLS"), degrees, strict=True):
            p = np.polyfit(2 * u - 1, ratio / u, degree)
            print(f"Mills ratio, degree {degree}:", np.abs(np.polyval(p, 2 * u - 1) * u / ratio - 1).max())
            text += f"static const real {name}[] = {{\n" + "".join(f"    (real){c!r},\n" for c in p.tolist()) + "};\n"
    (PACKAGE / "native" / "core" / "mills.h").write_text(text + "#endif\n", encoding="utf-8")


if __name__ == "__main__":
    write_mixtures()
    write_mills()
