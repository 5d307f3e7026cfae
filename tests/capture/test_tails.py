"""A Program gives its function's values to relative precision, however small they are beside the other numbers."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ptpe_filter as pf
from tests.support.oracles import close, sampled

pytestmark = pytest.mark.filterwarnings("error::ptpe_filter.FallbackWarning")

FLOOR, CEILING = 2.0**-30, 2.0**30
HIDDEN = torch.tensor([False, True, False, True])


def each(function):
    return lambda *x: [function(value) for value in x]


def shares(*logits):
    return [mp.exp(logit) / sum(map(mp.exp, logits)) for logit in logits]


def normalised(values):
    return values / values.sum(-1, keepdim=True)


def masked_softmax(fill):
    return (
        lambda x: x.masked_fill(HIDDEN, fill).softmax(-1),
        lambda a, b, c, d: shares(a, -mp.inf, c, -mp.inf),
        [[0.3, 1, -0.9, 2], [-20, 0, 20, 0]],
    )


PAIRS = [[1e-3, -1e9], [-1e9, 1e-3], [-1e-9, -40], [0.5, 0.5], [1e9, 1e-3], [1e-3, 1e9], [-0.02, -1], [3, 2]]
SMALL = [[1e-15, -1e-9, 1e-5, -0.3, 0.9]]

# For each: the function, the same in mpmath, and the points to try.
CASES = {
    "bell": (lambda x: 1e8 * torch.exp(-(x**2)), each(lambda x: 1e8 * mp.exp(-(x**2))), [[0, 0.5, 4.2, 8, -9]]),
    "cusp": (lambda x: torch.exp(-x.abs()), each(lambda x: mp.exp(-abs(x))), [[0.1, 30, -80]]),
    "normalised bells": (
        lambda x: normalised(torch.exp(-((x - x.new_tensor([0, 1])) ** 2))),
        lambda x: shares(-(x**2), -((x - 1) ** 2)),
        [[0.25], [6], [9], [-8]],
    ),
    "softmax by hand": (lambda x: normalised(x.exp()), shares, [[1, 2, 3], [-60, -70, -65], [30, 10, 35]]),
    "softmax": (lambda x: x.softmax(-1), shares, [[0, -30, -60, 5, -9], [-60, 9, 9, -40, 20], [1, 1, 1, 1, 1]]),
    "softmax, masked": masked_softmax(-1e9),
    "softmax, masked by infinity": masked_softmax(-math.inf),
    "softmax, masked by the lowest float": masked_softmax(torch.finfo(torch.float32).min),
    "softmax, with a mask added": (
        lambda x: (x + x.new_tensor([0, -math.inf, 0, -math.inf])).softmax(-1),
        *masked_softmax(-math.inf)[1:],
    ),
    "logaddexp": (lambda x: torch.logaddexp(x[:1], x[1:]), lambda a, b: [mp.log(mp.exp(a) + mp.exp(b))], PAIRS),
    "logsumexp": (lambda x: x.logsumexp(-1), lambda *x: [mp.log(sum(map(mp.exp, x)))], [[0.3, 1, -1e9, -1e8, -2]]),
    "maximum": (lambda x: torch.maximum(x[:1], x[1:]), lambda *x: [max(x)], PAIRS),
    "minimum": (lambda x: torch.minimum(x[:1], x[1:]), lambda *x: [min(x)], PAIRS),
    "amax, masked": (lambda x: x.masked_fill(HIDDEN, -math.inf).amax(-1), lambda *x: [max(x[::2])], [[0.3, 9, 0.1, 9]]),
    "tensor bounds": (
        lambda x: x.clamp(x.new_tensor(FLOOR), x.new_tensor(CEILING)),
        each(lambda x: min(max(x, FLOOR), CEILING)),
        [[-5, 1e-6, 3, 1e15]],
    ),
    "lerp": (lambda x: torch.lerp(x[:1], x[1:], 1.0), lambda a, b: [b], PAIRS),
    "scaled power": (lambda x: (x / 2**24) ** 8, each(lambda x: (x / 2**24) ** 8), [[3e7, 1e6]]),
    "expm1": (torch.expm1, each(mp.expm1), SMALL),
    "log1p": (torch.log1p, each(mp.log1p), SMALL),
    "atanh": (torch.atanh, each(mp.atanh), SMALL),
    "asin": (torch.asin, each(mp.asin), SMALL),
    "acos": (torch.acos, each(mp.acos), [[0.999999, 0.9999, 0, -0.7]]),
    "atan2": (lambda x: torch.atan2(x[:1], x[1:]), lambda y, x: [mp.atan2(y, x)], [*PAIRS, [1e-12, 3e-12]]),
    "softplus by hand": (lambda x: torch.log1p(x.exp()), each(lambda x: mp.log1p(mp.exp(x))), [[-60, -20, 0, 30]]),
    "sigmoid by hand": (lambda x: 1 / (1 + x.exp()), each(lambda x: 1 / (1 + mp.exp(x))), [[-60, 0, 20, 60]]),
    "hardsigmoid": (functional.hardsigmoid, each(lambda x: (x + 3) / 6), [[-2.999999, 0, 2]]),
    "erf": (torch.erf, each(mp.erf), SMALL),
    "sinh": (torch.sinh, each(mp.sinh), SMALL),
    "drag": (lambda v: v * v.abs(), each(lambda v: v * abs(v)), [[1e-15, -1e-9, 0.3, -1e15]]),
    "cancelled pole": (lambda w: w.sin() / w, each(mp.sinc), [[1e-4, -0.3, 3, 1e4]]),
    "logistic as a ratio": (lambda x: x.exp() / (1 + x.exp()), each(lambda x: 1 / (1 + mp.exp(-x))), [[-60, 0, 9]]),
    "erfc": (torch.erfc, each(mp.erfc), [[-1, 0, 3, 5, 8]]),
}


@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("name", CASES)
def test_values_keep_their_digits(name, dtype, tolerance, method, engine):
    function, exact, points = CASES[name]
    x = torch.tensor(points, dtype=dtype)
    with mp.workdps(60):
        truth = [[float(y) for y in exact(*map(mp.mpf, row))] for row in x.tolist()]
    close(pf.propagate(function, x, 0.0, method=method, engine=engine).mean, truth, tolerance, 0)


@pytest.mark.parametrize("name", CASES)
def test_slopes_are_the_functions_own(name, engine):
    function, _, points = CASES[name]
    transform = pf.Transform(function, "ekf", engine)
    for x in torch.tensor(points, dtype=torch.float64):
        if len(x) != 2 or x[0] != x[1]:  # a tie has no slope
            slope = torch.autograd.functional.jacobian(function, x).reshape(-1, len(x))
            close(transform(x, 0.0).jacobian, slope, 1e-6, 1e-12)


@pytest.mark.parametrize("name", ["normalised bells", "softmax by hand"])
def test_a_ratio_of_tiny_exponentials_has_the_same_moments_in_both_precisions(name, engine):
    function, _, points = CASES[name]
    narrow, wide = (
        pf.propagate(function, torch.tensor(points, dtype=dtype), 1e-6, engine=engine)
        for dtype in (torch.float32, torch.float64)
    )
    close(narrow.mean, wide.mean, 1e-3, 0)
    close(narrow.cov, wide.cov, 1e-2, 1e-8)


def test_a_wide_belief_through_a_bell_stays_below_its_peak(engine):
    def bell(x):
        return torch.exp(-(x**2))

    out, truth = pf.propagate(bell, [1.0], 4.0, engine=engine), sampled(bell, [1.0], [[4.0]])
    close(out.mean, truth[0], 0, 0.005)
    assert 0 < out.cov.item() < 0.25


def test_a_bell_whose_width_changes_sign_is_no_longer_capped(engine):
    class Bell(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.tensor([-1.0]).double())

        def forward(self, x):
            return torch.exp(self.rate * x**2)

    transform = pf.Transform(net := Bell(), engine=engine)
    close(transform([2.0], 0).mean, [np.exp(-4)])
    net.rate.data.neg_()
    close(transform([2.0], 0).mean, [np.exp(4)])


def test_the_moments_of_a_maximum_do_not_jump_where_one_side_starts_to_dwarf_the_other(engine):
    means = np.stack([np.linspace(0.01, 0.2, 4001), np.full(4001, -1.2)], -1)
    out = pf.propagate(lambda x: torch.maximum(x[:1] ** 3 + x[:1], x[1:] ** 3).tanh(), means, 0.1, engine=engine)
    assert np.abs(np.diff(out.mean[:, 0])).max() < 2e-4


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_zero_to_an_uncertain_power_is_zero(engine):
    def powers(x):
        return torch.cat([x[:1].abs() ** x[1:], torch.tensor([0.0, 2.0]) ** x[1:]])

    for method, var in (("ekf", 0.01), ("ptpe", [0, 1e-14])):
        out = pf.propagate(powers, [0, 2], var, method=method, engine=engine)
        close(out.mean, [0, 0, 4])
        close(out.jacobian, [[0, 0], [0, 0], [0, 4 * math.log(2)]])
