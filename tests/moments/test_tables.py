"""Tables and floors: their moments against quadrature, and registered functions with kinks, jumps and domains."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import integrate, interpolate, stats
from scipy.special import eval_hermitenorm
from torch import nn

import ptpe_filter as pf
from ptpe_filter.capture.stored import StoredProgram
from ptpe_filter.moments import tables, units
from ptpe_filter.program.ir import Level, Op, Program, Span
from ptpe_filter.program.tables import DEGREE
from tests.support.oracles import close

KNOTS = np.linspace(0, 1, 7)
HEIGHTS = np.array([0, 1.3, -0.4, 2, 2.1, 0.7, -1])

# For each: a function of arrays, the places where it bends or jumps, and a belief's mean and deviation.
FUNCTIONS = {
    "kinks": (lambda x: np.interp(x, KNOTS, HEIGHTS), KNOTS, 0.15, 0.3),
    "tiny": (lambda x: np.interp(x, KNOTS / 1000, HEIGHTS), KNOTS / 1000, 4e-4, 2e-4),
    "distant": (lambda x: np.interp(x, 5000 + 90 * KNOTS, HEIGHTS), 5000 + 90 * KNOTS, 5010, 20),
    "spike": (lambda x: np.interp(x, [700, 702, 704], [0, 1, 0]), [700, 702, 704], 690, 30),
    "jump": (lambda x: (x > 0.1).astype(float) + x, [0.1], 0.02, 0.1),
    "sign": (np.sign, [0], 0.3, 1),
    "tiny spline": (interpolate.CubicSpline(KNOTS / 1000, HEIGHTS), KNOTS / 1000, 5e-4, 1e-4),
    "NaN outside": (interpolate.PchipInterpolator(KNOTS, HEIGHTS, extrapolate=False), KNOTS, 0.45, 0.05),
    "raises outside": (interpolate.interp1d(250 + 120 * KNOTS, HEIGHTS), 250 + 120 * KNOTS, 300, 5),
}
REGISTERED = {name: pf.elementwise(case[0]) for name, case in FUNCTIONS.items()}


def projection(function, bends, mean, s, k=0):
    """E[function(z) He_k(ξ)] / √k!, for z = mean + s ξ."""
    cuts = np.unique(np.clip([-8.5, 0, 8.5, *((np.array(bends) - mean) / s)], -8.5, 8.5))

    def integrand(xi):
        return function(mean + s * xi) * eval_hermitenorm(k, xi) * stats.norm.pdf(xi)

    total = sum(integrate.fixed_quad(integrand, a, b, n=60)[0] for a, b in pairwise(cuts))
    return total / math.sqrt(math.factorial(k))


def exact_moments(function, bends, mean, s):
    centre = projection(function, bends, mean, s)
    var = projection(lambda z: (function(z) - centre) ** 2, bends, mean, s)
    return centre, projection(function, bends, mean, s, 1) / s, var


def unit_op(name, constants=()):
    return Op("unit", 1, Level.NONLINEAR, (Span(0, 0, 1),), (), tuple(range(len(constants))), name)


def one_unit(name, *constants):
    return StoredProgram(Program((Op("state", 1, Level.LINEAR), unit_op(name, constants)), Span(1, 0, 1), 0), constants)


def lookup(pieces):
    """A table of constant pieces: its edges, its heights and its constants."""
    rng = np.random.default_rng(0)
    edges, heights = np.r_[-1e30, np.sort(rng.uniform(-3, 3, pieces - 1)), 1e30], rng.normal(size=pieces)
    return edges, heights, (torch.tensor(edges), nn.functional.pad(torch.tensor(heights)[:, None], (DEGREE, 0)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_array_function_has_exact_moments_in_both_precisions_and_after_loading(name, tmp_path):
    function, bends, mean, s = FUNCTIONS[name]
    model = pf.StateSpaceModel(1, REGISTERED[name], Q=0, R=1, x0=[mean], P0=s * s)
    pf.save(model, tmp_path / "m.safetensors")
    centre, gain, var = exact_moments(function, bends, mean, s)
    for engine in ("native", "torch"):
        transform = pf.Transform(pf.load(tmp_path / "m.safetensors").h, engine=engine)
        for dtype, tolerance in ((torch.float64, 1e-8), (torch.float32, 3e-4)):
            out = transform(torch.tensor([mean], dtype=dtype), s * s)
            close(out.mean, [centre], 0, tolerance * var**0.5)
            close(out.jacobian, [[gain]], 0, tolerance * var**0.5 / s)
            close(out.cov, [[var]], tolerance, 0)


@pytest.mark.parametrize("name", ["kinks", "tiny", "distant", "raises outside"])
def test_an_interpolation_has_its_true_slope_and_no_other_at_a_knot(name, engine):
    _, knots, *_ = FUNCTIONS[name]
    transform, slopes = pf.Transform(REGISTERED[name], "ekf", engine), np.diff(HEIGHTS) / np.diff(knots)
    close(transform((knots[:-1, None] + knots[1:, None]) / 2, 1).jacobian.ravel(), slopes, 1e-8)
    out = transform(knots[1:-1, None], 1)
    close(out.mean.ravel(), HEIGHTS[1:-1], 1e-9)
    assert (np.isclose(out.jacobian.ravel(), slopes[:-1]) | np.isclose(out.jacobian.ravel(), slopes[1:])).all()


def test_a_jump_keeps_the_value_at_its_own_place(engine):
    close(pf.propagate(REGISTERED["sign"], [-1e-9, 0, 1e-9], 0, engine=engine).mean, [-1, 0, 1])
    close(pf.propagate(REGISTERED["jump"], [0.1, 0.1 + 1e-15], 0, engine=engine).mean, [0.1, 1.1])


def test_an_array_function_still_works_outside_a_capture():
    unit, z = REGISTERED["raises outside"], torch.tensor([260.0], requires_grad=True)
    assert isinstance(unit(np.array([260.0])), np.ndarray) and unit(z).dtype == z.dtype
    close(unit(z), [0.65], 1e-6)
    close(torch.autograd.grad(unit(z), z)[0], [0.065], 1e-6)
    with pytest.raises(ValueError, match="interpolation range"):
        unit(z.detach() / 2)


def test_past_a_domain_the_last_value_holds_but_the_mean_must_lie_inside(engine):
    function, knots, *_ = FUNCTIONS["NaN outside"]
    transform = pf.Transform(REGISTERED["NaN outside"], engine=engine)
    close(transform([0.95], 0.01).cov, [[exact_moments(lambda z: function(z.clip(0, 1)), knots, 0.95, 0.1)[2]]], 1e-8)
    with pytest.raises(ValueError, match="NaN"):
        transform([1.01], 0.01)


@pytest.mark.parametrize("function", [np.log, lambda x: 1 / (x - 0.3), np.round])
def test_a_pole_or_an_endless_staircase_falls_back(function):
    with pytest.warns(pf.FallbackWarning, match="pole|jumps"):
        pf.propagate(pf.elementwise(function), [3.2], 1e-4)


def test_a_table_follows_a_kink_that_its_weights_move(engine):
    class Hinge(nn.Module):
        def __init__(self):
            super().__init__()
            self.at = nn.Parameter(torch.tensor(0.3, dtype=torch.float64))

        def forward(self, z):
            return (z - self.at).relu()

    transform = pf.Transform(hinge := pf.elementwise(Hinge()), engine=engine)
    for at in (0.3, 1.7):
        hinge.at.data.fill_(at)
        close(transform([at], 1.0).mean, [stats.norm.pdf(0)], 1e-9)
    pf.propagate(hinge, torch.tensor([1.7], dtype=torch.float64), 1.0).mean.backward()
    close(hinge.at.grad, -0.5, 1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-3)])
def test_a_narrow_belief_on_an_edge_sees_no_jump_between_smooth_pieces(dtype, tolerance, engine):
    edges = torch.tensor([-2, -1, 1, 2, 4], dtype=dtype)
    s = 10.0 ** -torch.arange(4, 11, dtype=dtype)[:, None, None, None]
    out = pf.propagate(pf.elementwise(torch.exp), edges[:, None].expand(7, -1, -1), s * s, engine=engine)
    close(out.jacobian[..., 0, 0], edges.exp().expand(7, -1), tolerance, 0)
    close(out.cov, (out.jacobian * s) ** 2, tolerance, 0)


def test_thousands_of_constant_pieces_are_exact(engine):
    edges, heights, constants = lookup(3000)
    means, s = np.array([[0.3], [-2.9], [40]]), np.array([[1e-3], [2], [30]])
    chances, densities = np.diff(stats.norm.cdf(edges, means, s)), -np.diff(stats.norm.pdf(edges, means, s))
    out = pf.propagate(one_unit("table", *constants), means, s[..., None] ** 2, engine=engine)
    close(out.mean[:, 0], chances @ heights, 1e-9, 1e-11)
    close(out.jacobian[:, 0, 0], densities @ heights, 1e-8, 1e-11)
    close(out.cov[:, 0, 0], chances @ heights**2 - (chances @ heights) ** 2, 1e-8)


@pytest.mark.parametrize("on_host", [True, False])
def test_every_order_matches_its_hermite_projection(on_host, monkeypatch):
    monkeypatch.setattr(tables, "_on_host", lambda _: on_host)
    edges, heights, constants = lookup(40)
    mean, s = torch.tensor([0.4, -1.0], dtype=torch.float64), torch.tensor([0.2, 3.0], dtype=torch.float64)
    series = units.series(unit_op("table", constants), mean, s * s, 30, constants)
    for k in (2, 3, 4, 5, 30):
        beliefs = zip(mean.tolist(), s.tolist(), strict=True)
        expected = [projection(lambda z: heights[edges.searchsorted(z) - 1], edges, *belief, k) for belief in beliefs]
        close(series.orders[k - 2], expected, 0, 1e-7)


def test_an_accelerator_spreads_its_cuts_over_a_belief_that_covers_more_edges(monkeypatch):
    transform = pf.Transform(pf.elementwise(lambda z: z + z.sin() ** 2), engine="torch")
    expected = transform([[0.3], [0.3]], [[[0.5]], [[100.0]]])
    monkeypatch.setattr(tables, "_on_host", lambda _: False)
    found = transform([[0.3], [0.3]], [[[0.5]], [[100.0]]])
    close(found.mean, expected.mean, 1e-6)
    close(found.cov, expected.cov, 1e-6)


@pytest.mark.parametrize("function", [REGISTERED["kinks"], REGISTERED["jump"], one_unit("floor")])
def test_gradients_match_differences_even_with_the_mean_on_an_edge(function, engine):
    transform = pf.Transform(function, engine=engine)
    mean = torch.tensor([[0.0], [0.1], [0.6], [2.0]], dtype=torch.float64, requires_grad=True)
    s = torch.tensor([0.3, 0.05, 0.8, 2.0], dtype=torch.float64, requires_grad=True)

    def moments(mean, s):
        out = transform(mean, s[:, None, None] ** 2)
        return (out.mean + out.cov[..., 0] + out.jacobian[..., 0]).sum()

    assert torch.autograd.gradcheck(moments, (mean, s), atol=1e-6)
    assert all(g.isfinite().all() for g in torch.autograd.grad(moments(mean, 0 * s), (mean, s)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
@pytest.mark.parametrize("s", [2.0**-7, 0.25, 1.09375, 1.125, 4.0])
def test_a_floor_has_exact_moments(s, dtype, tolerance, engine):
    means = [-2.0, 0.25, 1000.96875]
    expected = np.transpose([exact_moments(np.floor, round(m) + np.arange(-40, 41), m, s) for m in means])
    out = pf.propagate(one_unit("floor"), torch.tensor(means, dtype=dtype)[:, None], s * s, engine=engine)
    for found, truth in zip((out.mean, out.jacobian, out.cov), expected, strict=True):
        close(found.ravel(), truth, tolerance, tolerance)


def test_a_certain_floor_is_the_floor(engine):
    out = pf.propagate(one_unit("floor"), [[-2.0], [-0.3], [7.9]], 0, engine=engine)
    assert out.mean.ravel().tolist() == [-2, -1, 7] and not out.jacobian.any() and not out.cov.any()
