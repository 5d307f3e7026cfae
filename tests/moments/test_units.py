"""Each unit's moments against quadrature and closed forms."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy.special import eval_hermitenorm
from torch import nn

import ptpe_filter as pf
from ptpe_filter.capture.stored import StoredProgram
from ptpe_filter.moments import units
from ptpe_filter.program.ir import Level, Op, Program, Span
from tests.support.oracles import close

GRID = torch.linspace(-13, 13, 200_001, dtype=torch.float64)
WEIGHTS = torch.softmax(-(GRID**2) / 2, 0)
MEANS, VARIANCES = (x.ravel() for x in np.meshgrid([-7, -2, -0.4, 0, 1, 3.5], [1e-8, 0.02, 0.6, 5, 100]))


def snake(z):
    return z + torch.sin(z) ** 2


UNITS = {
    **{name: getattr(nn, name)() for name in "Tanh Sigmoid Softplus ReLU GELU SiLU ELU SELU Mish Hardtanh".split()},  # noqa: SIM905
    "softplus 3": nn.Softplus(3),
    "leaky": nn.LeakyReLU(0.2),
    "celu": nn.CELU(0.5),
    "log sigmoid": nn.LogSigmoid(),
    "tanh gelu": nn.GELU("tanh"),
    "abs": torch.abs,
    "below": lambda z: z.clamp(max=0.5),
    "sin": torch.sin,
    "cos": torch.cos,
    "exp": lambda z: torch.exp(0.1 * z),
    "expm1": lambda z: torch.expm1(0.1 * z),
    "cube": lambda z: 0.1 * z * z * z,
    "eighth power": lambda z: (0.1 * z) ** 8,
    "atan": torch.atan,
    "erf, tabulated": torch.erf,
    "registered": pf.elementwise(lambda z: z * torch.tanh(z) / 2 + torch.exp(-z * z / 4)),
}


@pytest.mark.parametrize("name", UNITS)
def test_moments_match_quadrature(name):
    values = UNITS[name](torch.tensor(MEANS)[:, None] + torch.tensor(VARIANCES).sqrt()[:, None] * GRID)
    mean = values @ WEIGHTS
    centred = values - mean[:, None]
    gain, var = (centred @ (WEIGHTS * GRID)).numpy() / VARIANCES**0.5, (centred**2 @ WEIGHTS).numpy()
    for engine in ("native", "torch"):
        out = pf.propagate(UNITS[name], MEANS[:, None], VARIANCES[:, None, None], engine=engine)
        close(out.mean[:, 0], mean, 3e-7, 3e-7)
        close(out.jacobian[:, 0, 0], gain, 5e-7, 5e-7)
        assert (np.abs(out.cov[:, 0, 0] - var) <= 1e-3 * (var + 1e-3 * VARIANCES)).all()


@pytest.mark.parametrize("name", UNITS)
def test_a_certain_input_gives_the_value_and_slope(name, engine):
    z = torch.tensor([-30, -3, -0.2, 1e-9, 0.7, 12], dtype=torch.float64, requires_grad=True)
    out = pf.propagate(UNITS[name], z.detach().numpy(), 0, engine=engine)
    close(out.mean, UNITS[name](z), 1e-10, 1e-10)
    close(out.jacobian, torch.autograd.functional.jacobian(UNITS[name], z), 1e-8, 1e-8)
    assert not out.cov.any()


@pytest.mark.parametrize(
    ("unit", "params", "function"),
    [
        ("tanh", (), torch.tanh),
        ("sigmoid", (), torch.sigmoid),
        ("softplus", (), nn.Softplus()),
        ("silu", (), nn.SiLU()),
        ("gelu", (), nn.GELU()),
        ("clamp", (0, math.inf, 0.1), nn.LeakyReLU(0.1)),
        ("clamp", (-1, 2, 0), nn.Hardtanh(-1, 2)),
        ("elu", (1.3,), nn.ELU(1.3)),
        ("capped_exp", (), lambda z: z.clamp(max=0).exp()),
        ("sin", (1,), torch.cos),
        ("mish", (), nn.Mish()),
    ],
)
def test_every_order_matches_its_hermite_projection(unit, params, function):
    mean, var = torch.tensor([-1.5, 0.3, 2.0]).double(), torch.tensor([0.3, 2.0, 9.0]).double()
    series = units.series(Op("unit", 3, Level.NONLINEAR, params=params, unit=unit), mean, var, 9)
    values = function(mean[:, None] + var.sqrt()[:, None] * GRID)
    assert len(series.orders) == 8
    for k, coefficient in enumerate(series.orders, 2):
        basis = torch.tensor(eval_hermitenorm(k, GRID.numpy())) / math.sqrt(math.factorial(k))
        close(coefficient, values @ (WEIGHTS * basis), 0, 3e-6)


def one_unit(name):
    ops = Op("state", 1, Level.LINEAR), Op("unit", 1, Level.NONLINEAR, (Span(0, 0, 1),), unit=name)
    return StoredProgram(Program(ops, Span(1, 0, 1), 0), [])


@functools.cache
def capped_exp_moments(mean, s):
    """The mean, gain and variance of exp(min(z, 0)), by quadrature."""

    def below_zero(c):  # E[exp(c z) [z < 0]], scaled to its peak so that the quadrature's tolerance is relative
        peak = min(mean + c * s * s, 0)
        height = mp.exp(c * peak) * mp.npdf(peak, mean, s)
        edges = sorted({min(peak + k * s, 0) for k in (-12, -4, -1, 0, 4, 12)})
        return height * mp.quad(lambda z: mp.exp(c * z) * mp.npdf(z, mean, s) / height, edges)

    with mp.workdps(25):
        above, gain = mp.ncdf(mp.mpf(mean) / s), below_zero(1)
        return float(gain + above), float(gain), float(below_zero(2) + above - (gain + above) ** 2)


@pytest.mark.parametrize(("dtype", "depth", "tolerance"), [(torch.float32, -35.0, 1e-4), (torch.float64, -300.0, 1e-9)])
@pytest.mark.parametrize("s", [2.0**-8, 0.25, 1.0, 4.0, 16.0])
def test_the_capped_exponential_keeps_its_digits_in_the_tail(s, dtype, depth, tolerance, engine):
    means = [depth, -18.0, -3.0, -0.25, 0.0, s]
    mean, gain, var = np.transpose([capped_exp_moments(m, s) for m in means])
    out = pf.propagate(one_unit("capped_exp"), torch.tensor(means, dtype=dtype)[:, None], s * s, engine=engine)
    close(out.mean[:, 0], mean, tolerance, 0)
    close(out.jacobian[:, 0, 0], gain, tolerance, 0)
    # The variance is a lower bound, short by the rounding of the mean's square.
    rounding = 64 * max(torch.finfo(dtype).eps, 1e-12) * mean**2
    assert (np.abs(out.cov[:, 0, 0].numpy() - var) <= 30 * tolerance * var + rounding).all()


def test_the_capped_exponential_has_sound_gradients(engine):
    transform = pf.Transform(one_unit("capped_exp"), engine=engine)
    mean = torch.tensor([[-20.0], [-0.7], [0.4]], dtype=torch.float64, requires_grad=True)
    s = torch.tensor([[[3.0]], [[0.5]], [[1.2]]], dtype=torch.float64, requires_grad=True)

    def moments(mean, s):
        out = transform(mean, s * s)
        return out.mean.log().sum() + out.cov.sum() + out.jacobian.sum()

    assert torch.autograd.gradcheck(moments, (mean, s))
    assert all(g.isfinite().all() for g in torch.autograd.grad(moments(-mean.abs(), 0 * s), (mean, s)))


def test_log1p_has_the_moments_of_the_logarithm(engine):
    means, variances = [[2.0], [-0.5], [-0.99], [-1.2]], [[[0.01]], [[0.1]], [[1.0]], [[1.0]]]
    found, expected = (pf.propagate(f, means, variances, engine=engine) for f in (torch.log1p, lambda z: (1 + z).log()))
    for part in ("mean", "cov", "jacobian"):
        close(getattr(found, part), getattr(expected, part))


def test_higher_orders_approach_the_exact_relu_covariance(engine):
    r = 0.95
    exact = (r * np.arccos(-r) + np.sqrt(1 - r * r) - 1) / (2 * np.pi)
    covs = [
        pf.propagate(nn.ReLU(), [0, 0], [[1, r], [r, 1]], method=pf.PTPE(order=order), engine=engine).cov
        for order in (1, 3, 11, 99)
    ]
    errors = [abs(cov[0, 1] - exact) for cov in covs]
    assert errors == sorted(errors, reverse=True) and errors[1] < 2e-3 and errors[-1] < 1e-6
    close([cov[0, 0] for cov in covs], [0.5 - 0.5 / np.pi] * 4)


@pytest.mark.parametrize("name", ["Tanh", "SiLU", "GELU", "Softplus", "ReLU", "ELU", "Mish", "Hardtanh", "sin", "atan"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_extreme_beliefs_stay_sensible(name, dtype, engine):
    """No unit here is steeper than 1.13, which bounds both the variance and the shift of the mean."""
    mean, var = (
        x.reshape(-1, 1)
        for x in torch.meshgrid(torch.tensor([-1e6, -50, 0, 50, 1e6]), 10.0 ** torch.arange(-24, 17, 4), indexing="ij")
    )
    out = pf.propagate(UNITS[name], mean.to(dtype), var[..., None].to(dtype), engine=engine)
    assert (out.cov[:, 0] <= 1.3 * var + (4 * torch.finfo(dtype).eps * mean) ** 2).all()
    assert ((out.mean - UNITS[name](mean.double())).abs() <= 1.2 * var.sqrt() + 1e-6 * (1 + mean.abs())).all()


def test_a_clamp_of_a_huge_belief_keeps_within_its_range(engine):
    out = pf.propagate(nn.Hardtanh(), [0.3], 10.0 ** np.arange(4, 17, 2)[:, None, None], engine=engine)
    assert (out.cov > 0.6).all() and (out.cov <= 1).all() and (np.abs(out.mean) < 0.01).all()


@pytest.mark.parametrize("name", UNITS)
def test_gradients_match_differences_and_are_finite_at_zero_variance(name, engine):
    transform = pf.Transform(UNITS[name], engine=engine)
    mean = torch.tensor([0.0, -1.3], dtype=torch.float64, requires_grad=True)
    root = torch.tensor([[0.6, 0], [1.5, 1.1]], dtype=torch.float64, requires_grad=True)

    def moments(mean, root):
        out = transform(mean, root @ root.T)
        return out.mean.sum() + out.cov.sum() + out.jacobian.sum()

    assert torch.autograd.gradcheck(moments, (mean, root), atol=1e-5, fast_mode=True)
    assert all(g.isfinite().all() for g in torch.autograd.grad(moments(mean, 0 * root), (mean, root)))


@pytest.mark.parametrize(
    ("function", "value", "slope", "curve"),
    [
        (torch.log, np.log(2), 0.5, -0.25),
        (torch.reciprocal, 0.5, -0.25, 0.25),
        (torch.sqrt, 2**0.5, 8**-0.5, -(128**-0.5)),
    ],
)
def test_poles_take_second_order_moments_and_stay_finite_at_the_pole(function, value, slope, curve, engine):
    out = pf.propagate(function, [2.0], 0.01, engine=engine)
    close(out.mean, [value + 0.005 * curve])
    close(out.cov, [[0.01 * slope**2 + 0.5 * (0.01 * curve) ** 2]])
    assert 0 < pf.propagate(function, [0.0], 1, method=pf.PTPE(check=False), engine=engine).cov.item() < 4


def test_a_periodic_registered_function_is_right_or_refused(engine):
    transform = pf.Transform(pf.elementwise(snake), engine=engine)
    close(transform([40.0], 0.5).mean, [40.5 - np.cos(80) * np.exp(-1) / 2])
    with pytest.raises(ValueError, match="NaN"):
        transform([1e7], 0.5)


def test_a_steep_registered_function_keeps_sound_moments(engine):
    def steep(v):
        return torch.tanh(v / 0.01)

    out, exact = (pf.propagate(f, [[0.1], [0.3]], 1, engine=engine) for f in (pf.elementwise(steep), steep))
    close(out.cov, exact.cov, 1e-6)
    close(out.jacobian, exact.jacobian, 1e-6)
