"""Choices, comparisons, rounding and sorting are captured, and are exact at points on both sides of each jump."""

import math

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch.nn import functional

import ptpe_filter as pf
from tests.support.oracles import close, sampled

pytestmark = pytest.mark.filterwarnings("error::ptpe_filter.FallbackWarning")

LOW = torch.tensor([-math.inf, -0.3, 0.7], dtype=torch.float64)
TIES = np.array([[0, 0, 0], [1, 1, -1], [0.5, 1.5, -2.5], [-1, 0, 2], [2, -0.5, 2]])


def points(count=24, ties=True):
    scattered = 1.5 * np.random.default_rng(0).standard_normal((count, 3))
    return np.concatenate([scattered, TIES]) if ties else scattered


def assert_exact_at_points(fn, rows, slope_rows=6):
    """The Program has the values of `fn` at all `rows`, and autograd's Jacobian at the first few, on both engines."""

    def flat(x):
        return fn(x.clone()).double().flatten() + 0 * x[0]

    values = torch.stack([flat(row) for row in torch.tensor(rows)])
    slopes = torch.stack([torch.autograd.functional.jacobian(flat, row) for row in torch.tensor(rows[:slope_rows])])
    for engine in ("native", "torch"):
        out = pf.Transform(fn, "ekf", engine=engine)(rows, 1.0)
        close(out.mean, values, 1e-9, 1e-11)
        close(out.jacobian[:slope_rows], slopes, 1e-8, 1e-10)
    close(pf.Transform(fn, engine="native")(rows, 0).mean, values, 1e-9, 1e-11)


def errors(fn, mean, std):
    """Of the closed form: in the mean, the deviation and the gain, each over the true deviation."""
    mean, cov = np.array(mean, float), np.diag(np.broadcast_to(std, len(mean)) ** 2.0)
    centre, spread, cross = sampled(fn, mean, cov, 2**16)
    out, size = pf.propagate(fn, mean, cov, engine="native"), np.diag(spread) ** 0.5
    misses = out.mean - centre, np.diag(out.cov) ** 0.5 - size, (out.cross_cov - cross) / np.diag(cov)[:, None] ** 0.5
    return np.array([np.abs(miss / size).max() for miss in misses])


def zero_the_negative(x):
    y = x.clone()
    y[x < 0] = 0
    return y


def by_cases(x):
    y, small = torch.zeros_like(x), x.abs() < 1
    y[small] = x[small] ** 2 / 2
    y[~small] = x[~small].abs().log() + LOW.exp().expand_as(x)[~small]
    y[x > 1] *= 3
    return y


def bounce(x):
    rows = x.reshape(-1, 3).clone()
    below = rows[:, 0] < 0
    rows[below, 1] = -0.8 * rows[below, 1]
    rows[rows[:, 2] > 1] = rows[rows[:, 2] > 1].sin()
    return rows


def anti_windup(x):
    saturated = x.clamp(LOW, LOW.exp() + 0.9)
    return torch.where(saturated == x, 1.0, x)


CASES = {
    "where": lambda x: torch.where(x < 0.2, -100 * x + x.flip(-1), x.sin()),
    "where of numbers": lambda x: torch.where(x >= 1, 2.0, -1.0) * x,
    "where by a tensor": lambda x: torch.where(x > LOW, 3 * x, -1e30) + torch.where(x <= -1e30, 1e30, x),
    "where by a sum": lambda x: torch.where(x[..., :1] - 1 < x[..., 1:], 2 * (x[..., :1] - x[..., 1:]), x[..., 1:]),
    "nested where": lambda x: torch.where(x < -1, -x, torch.where(x <= 1, x * x, 2 * x - 1)),
    "gates": lambda x: (x > 0).float() * x + (x <= 0.5) * -2 * x + x.cos() * (x != 1).to(x.dtype),
    "algebra": lambda x: x * ((x > 0) & (x < 1) | ~(x.flip(-1) >= -1) ^ (x == 2)),
    "logical": lambda x: x * torch.logical_or(x.relu(), torch.logical_and(x < -1, LOW > 0)) + torch.logical_not(x),
    "bool arithmetic": lambda x: x * ((x > 0) + (x > 1)) + (x > 0) * (x < 1) + x.bool() + (x > 0).sum(-1, True),
    "any and all": lambda x: x * (x > 1).any(-1, True) + (x > -1).all(-1, keepdim=True),
    "masked_fill": lambda x: x.masked_fill(x < 0, 7) + x.clone().masked_fill_(x[..., :1] > 0, torch.tensor(2.0)),
    "write by a mask": zero_the_negative,
    "cases by masks": by_cases,
    "rows by a mask": bounce,
    "equal to its extreme": lambda x: x * (x == x.amax(-1, True)) + (x.sin() > x.sin().amin(-1, True)),
    "equal to its clamp": anti_windup,
    "clamps": lambda x: ((y := x.clamp(-1, 1)) > -2) + 2.0 * (y >= 1) + 4 * (y < x.flip(-1).relu()) + 8 * (y > LOW),
    "signs": lambda x: x.sign() + 2 * x.sgn() * x + x.signbit() + torch.copysign(x.cos(), x),
    "heaviside": lambda x: x * torch.heaviside(x.detach(), torch.tensor(0.25).double()),
    "shrinks": lambda x: functional.threshold(x, 0.5, -2) + functional.hardshrink(x, 1.0),
    "isclose": lambda x: x * torch.isclose(x, x.flip(-1), 0.3, 0.1),
    "rounding": lambda x: torch.cat([x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1), x.frac()], -1),
    "divisions": lambda x: torch.cat([x.detach() // 0.25, x.div(-0.5, rounding_mode="trunc"), x.fmod(0.75)], -1),
    "fmod by a tensor": lambda x: x.fmod(LOW.exp() + 0.3),
    "casts": lambda x: x * (3 * x).long() + x.int() + ((x.floor() == 1) | (x.round() > 0.5)),
    "integers": lambda x: torch.cat([(i := (49 * x).long()) // 49, i % 7, i.fmod(-3), i // torch.tensor(-49)], -1),
    "positions": lambda x: torch.stack([x.argmax(-1), x.argmin(-1), x.max(-1).indices, x.min(-1)[1]], -1),
    "sort": lambda x: torch.cat([*x.sort(dim=-1, stable=True), x.argsort(dim=-1, descending=True, stable=True)], -1),
    "ranks": lambda x: torch.cat([x.topk(2)[0], x.median(-1, True)[0], x.kthvalue(3, -1, True)[0]], -1),
    "masked by infinity": lambda x: (
        x.masked_fill(x < x.amax(-1, True) - 1, -math.inf).softmax(-1)
        + torch.where(x > x.amax(-1, True) - 1, x, math.inf).amin(-1, True)
    ),
    "counts": lambda x: x.count_nonzero(-1) + (x[..., None] > x[..., None, :]).tril().sum((-1, -2)),
    "guards": lambda x: torch.where((y := x.log()).isfinite(), x, 2.0) + y.isnan() + 3 * y.isinf() + y.isneginf(),
    "comparisons with NaN": lambda x: ((y := x.log()) >= 0) + 2.0 * (y <= 0) + 4 * (y != y) + 8 * (y == -math.inf),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_at_points(name):
    assert_exact_at_points(CASES[name], points())


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x, k: torch.where(x > 0, (k * x).sqrt(), k * x),
        lambda x, k: torch.where(x <= 0, k * x, (k * x) ** 0.5 + 0 * (-800 * x).exp()),
        lambda x, k: torch.where((y := (k * x).sqrt()) > 0, y, k * x),
        lambda x, k: torch.nan_to_num((k * x).sqrt()) + k * x * (x < 0),
    ],
)
@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
def test_the_branch_not_taken_does_no_harm(guarded, method):
    k = torch.tensor(4.0, dtype=torch.float64, requires_grad=True)
    mean, fn = torch.tensor([-1.0, 1.0], dtype=torch.float64, requires_grad=True), lambda x: guarded(x, k)
    with torch.no_grad():
        native = pf.propagate(fn, mean, 1e-8, method=method, engine="native")
    out = pf.propagate(fn, mean, 1e-8, method=method, engine="torch")
    for result in (native, out):
        close(result.mean, [-4, 2], 1e-6)
        close(result.cov, np.diag([16e-8, 1e-8]), 1e-4, 1e-13)
    (out.mean.sum() + out.cov.sum()).backward()
    close(mean.grad, [4, 1], 1e-5)
    close(k.grad, -0.75, 1e-5)


@pytest.mark.parametrize(
    ("fn", "mean"),
    [
        (lambda x: torch.where(x < 0, -100 * x, 0.0), [0.7]),
        (lambda x: torch.where(x >= 1, 5 - x, 2 * x), [1.0]),
        (lambda x: (x < 0.5) * -3 * x, [0.0]),
        (lambda x: x - 0.5 * x.sign(), [0.2]),
        (lambda x: functional.hardshrink(x), [0.2]),
        (lambda x: torch.where(x == 0, 5.0, x), [0.0]),
        (lambda x: torch.where(x < math.inf, x, 0), [0.0]),
        (lambda x: torch.where(x[:, :1] < x[:, 1:], 9 * (x[:, :1] - x[:, 1:]) + 1, 0), [0.5, 0]),
        (lambda x: torch.where(x[:, :1] > x[:, 1:], x[:, :1], x[:, 1:]), [2.5, 2]),
        (lambda x: x.sort()[0], [2.5, 2]),
        (lambda x: torch.where(x[:, :1] + x[:, 1:] < 1, LOW[2] * (x[:, 1:] + x[:, :1]), 2), [0.5, 1]),
        (lambda x: x[:, 1:] + torch.where(x[:, :1] < 1, 9 * (1 - x[:, :1]) - x[:, 1:], 0), [1.3, -1]),
    ],
)
def test_lines_between_jumps_have_exact_moments(fn, mean):
    """Up to the series' tail, where a ramp and a step meet."""
    assert (errors(fn, mean, 1) < [0.002, 0.03, 0.002]).all()


@pytest.mark.parametrize(
    ("truth", "chance"),
    [
        (lambda x: x.relu() > 0, 0.5),
        (lambda x: x.clamp(-1, 0.5) == x, ndtr(0.5) - ndtr(-1)),
        (lambda x: x.maximum(LOW[2]) <= LOW[2], ndtr(0.7)),
    ],
)
def test_a_limited_value_sits_on_its_limit_with_the_right_chance(truth, chance, engine):
    close(pf.propagate(lambda x: truth(x).double(), [0.0], 1, engine=engine).mean, [chance], 0.02)


def test_boolean_algebra_adds_only_products():
    def fn(x):
        return ((x[..., :1] > 0) & ~(x[..., 1:] >= 0) | (x[..., 1:] > 1)).double()

    text = pf.summary(pf.StateSpaceModel(np.eye(2), fn, Q=1, R=1, x0=[0, 0], P0=1))
    assert "3 step" in text and "2 products" in text


def test_a_maximum_written_as_a_choice_needs_no_product():
    model = pf.StateSpaceModel(np.eye(2), lambda x: torch.where(x[0] > x[1], x[0], x[1]), Q=1, R=1, x0=[0, 0], P0=1)
    assert "product" not in pf.summary(model)


def test_known_multiples_round_as_in_pytorch(engine):
    def fn(x, u):
        return x + torch.cat([(u / 49).floor(), (u / -49).ceil(), (u / 49).long(), u // 0.1], -1)

    u = torch.tensor([[49.0], [98], [-49], [1], [50]], dtype=torch.float64)
    close(pf.propagate(fn, np.zeros((5, 4)), 1, u.numpy(), engine=engine).mean, fn(0, u))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x * x[x > 0].sum(), "selects by a mask"),
        (lambda x: x * len(x[x > 0]), "selects by a mask"),
        (lambda x: x.index_put((x > 0,), x[x > 0].cumsum(0)), "selects by a mask"),
        (lambda x: x.index_put((x > -1,), x[x > -2]), "selects by a mask"),
        (lambda x: x.index_put((x > -9,), (s := x[x > -9]) / len(s)), "selects by a mask"),
        (lambda x: x.index_put((m := x > -9,), (s := 2 * x[m]) / s.shape[0]), "selects by a mask"),
        (lambda x: x * ((9 * x).long() & 3), "bitwise_and turns the state into torch.int64"),
        (lambda x: x * (300 * x).to(torch.uint8), "torch.uint8"),
        (lambda x: (-1.0) ** (9 * x).floor(), "to a power"),
        (lambda x: x.repeat(6).sort()[0], "limit is 16"),
    ],
)
def test_what_has_no_program_falls_back(fn, cause):
    with pytest.warns(pf.FallbackWarning, match=cause):
        out = pf.propagate(fn, [0.5, 0.2, 0.7], 0)
    close(out.mean, fn(torch.tensor([0.5, 0.2, 0.7], dtype=torch.float64)))
