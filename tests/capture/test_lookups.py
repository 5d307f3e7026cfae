"""Tables are searched and indexed inside the Program, with live weights, and never beyond their ends."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import ptpe_filter as pf
from tests.capture.test_jumps import assert_exact_at_points, by_cases, points
from tests.export.test_export import check
from tests.support.oracles import close, same_track

pytestmark = pytest.mark.filterwarnings("error::ptpe_filter.FallbackWarning")

KNOTS = torch.tensor([-2, -1, 0, 0, 0.5, 2], dtype=torch.float64)
MAP = torch.randn(7, 5, generator=torch.Generator().manual_seed(2), dtype=torch.float64)


def interpolate(x, knots, values):
    i = torch.searchsorted(knots, x.contiguous()).clamp(1, len(knots) - 1)
    return torch.lerp(values[i - 1], values[i], (x - knots[i - 1]) / (knots[i] - knots[i - 1]))


def bilinear(x):
    a, b = x[..., :1] + 3, x[..., 1:2] + 2
    i, j = a.floor().long().clamp(0, 5), b.clamp(0, 3.999).long()
    s, t = a - i, b - j
    return (1 - s) * ((1 - t) * MAP[i, j] + t * MAP[i, j + 1]) + s * ((1 - t) * MAP[i + 1, j] + t * MAP[i + 1, j + 1])


def cell(x):
    return torch.bucketize(x.contiguous(), KNOTS)


CASES = {
    "interpolation": lambda x: interpolate(x, KNOTS, MAP[:6, 0]),
    "bilinear": bilinear,
    "sides": lambda x: torch.cat([cell(x), torch.bucketize(x, KNOTS, right=True)], -1),
    "rows of knots": lambda x: torch.searchsorted(KNOTS.view(3, 2), x.reshape(3, 1), side="right").flatten(),
    "moving knots": lambda x: torch.searchsorted(KNOTS + x[0], x),
    "rows and columns": lambda x: MAP[cell(x)] + MAP.T[:, cell(x)].movedim(0, -1) + MAP[cell(x), [4, 0, 1]][..., None],
    "from the end": lambda x: MAP[cell(x) - 4, 1] + MAP.take(-3 * cell(x)),
    "gather": lambda x: MAP.gather(0, cell(x).reshape(1, 3)) + MAP.index_select(0, cell(x).flatten())[:, 2],
    "embedding": lambda x: functional.embedding(cell(x), MAP.repeat(1, 8)) + functional.one_hot(cell(x), 40),
    "in the state": lambda x: x.sin().gather(-1, x.argsort(dim=-1, stable=True)) + x.flatten()[cell(x) % 3],
    "by scalars": lambda x: (
        MAP[(i := cell(x)[0]), (x[1] > 0).long()] + MAP[i][:3] + MAP.T[None, ..., i][0, 2:] * x[i % 3]
    ),
    "twice": lambda x: MAP[torch.tensor([3, 1, 4, 1, 5, 0, 2])[cell(x)], (x > 0).long()],
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_at_points(name):
    assert_exact_at_points(CASES[name], points())


@pytest.mark.parametrize(
    ("fn", "last", "first"),
    [
        (lambda x: MAP[x.floor().long(), 0], 6, -7),
        (lambda x: MAP[2, x.floor().long()], 4, -5),
        (lambda x: MAP[x.floor().long() * 0, x.floor().long()], 4, -5),
        (lambda x: KNOTS.index_select(0, x.floor().long().flatten()), 5, 0),
        (lambda x: (x * KNOTS).gather(-1, x.floor().long()), 5, 0),
        (lambda x: functional.one_hot(x.floor().long(), 3), 2, 0),
    ],
)
def test_an_index_out_of_range_is_an_error(fn, last, first, engine):
    transform = pf.Transform(fn, engine=engine)
    for inside, outside in ((last + 0.9, last + 1.1), (first + 0.1, first - 0.1)):
        close(transform([inside], 0).mean, fn(torch.tensor([inside], dtype=torch.float64)).flatten())
        with pytest.raises(ValueError, match="NaN"):
            transform([outside], 0)


@pytest.mark.parametrize(
    "settings", [("bilinear", "zeros", False), ("bilinear", "border", True), ("nearest", "zeros", True)]
)
def test_an_image_is_sampled(settings):
    image = torch.stack([MAP, MAP.cos()])[None]
    assert_exact_at_points(
        lambda x: functional.grid_sample(image, x[..., :2].reshape(1, 1, 1, 2) / 2, *settings).flatten(), points()
    )


def test_a_write_through_a_scalar_index_falls_back():
    def fn(x):
        table = MAP.clone()
        table[cell(x)[0]][1] = 0
        return table[:, 1] * x[0]

    with pytest.warns(pf.FallbackWarning, match="reads values of the state"):
        close(pf.propagate(fn, [0.3, 1], 0).mean, fn(torch.tensor([0.3, 1], dtype=torch.float64)))


def test_knots_and_values_stay_live(engine):
    knots, values = KNOTS[[0, 1, 2, 5]].requires_grad_(), MAP[:4, 0].clone().requires_grad_()
    x = torch.tensor([-1.5, 0.3], dtype=torch.float64)
    with torch.no_grad():
        transform = pf.Transform(lambda x: interpolate(x, knots, values), engine=engine)
        transform(x, 0)
        values[1], knots[2] = 9, 0.4
        close(transform(x, 1e-12).mean, interpolate(x, knots, values))
    ours = pf.propagate(lambda x: interpolate(x, knots, values), x, 1e-12).mean
    for weight in (knots, values):
        got, want = (
            torch.autograd.grad(y.sum(), weight, retain_graph=True) for y in (ours, interpolate(x, knots, values))
        )
        close(got[0], want[0], 1e-6, 1e-8)


def test_a_long_table_makes_no_longer_program():
    def operations(count):
        knots = torch.linspace(-3, 3, count, dtype=torch.float64)
        model = pf.StateSpaceModel(1, lambda x: interpolate(x, knots, knots.sin()), Q=1, R=1, x0=[0], P0=1)
        return pf.summary(model, method=pf.PTPE(check=False))

    assert operations(50_000) == operations(5000)


def geared(x, u):
    """Something of each kind: a mass matrix, friction, masks, a map, and a gain that `u` picks."""
    mass = 2 * torch.eye(3) + 0.3 * (x[..., None] - x[..., None, :]).cos()
    force = (
        torch.where(x < 0, -3 * x, 0) - 0.1 * x.sign() + by_cases(x) / 9 + bilinear(x) + MAP[u.long(), :3][..., 0, :]
    )
    return 0.8 * x + 0.1 * torch.linalg.solve(mass, force)


def test_no_table_is_sought_for_a_long_lookup(monkeypatch):
    def refuse(chain, low, high, hints, effort):
        assert len(hints) < 1000

    monkeypatch.setattr("ptpe_filter.capture.equivalents.choose_edges", refuse)
    knots = torch.linspace(-3, 3, 2000, dtype=torch.float64)
    out = pf.propagate(lambda x: interpolate(x, knots, knots.sin()), [0.5], 0.09)
    close(out.mean, [np.sin(0.5) * np.exp(-0.045)], 0.01)
    close(out.cov, [[(1 - np.exp(-0.18) * np.cos(1)) / 2 - np.sin(0.5) ** 2 * np.exp(-0.09)]], 0.05)


def geared_model():
    return pf.StateSpaceModel(geared, lambda x: interpolate(x, KNOTS, KNOTS**3), Q=0.01, R=1, x0=[1, 0.3, -1], P0=0.01)


def test_a_model_of_every_kind_agrees_on_both_engines_in_float32_and_saved(tmp_path):
    model, u = geared_model(), np.arange(6.0)[:, None]
    z = pf.simulate(model, 6, u=u, seed=0)[1]
    pf.save(model, tmp_path / "model", u=u)
    for method in ("ptpe", "ekf"):
        track = pf.filter(model, z, u, method=method, engine="native")
        same_track(pf.filter(model, z, u, method=method, engine="torch"), track, 1e-6, 1e-8)
        same_track(pf.filter(pf.load(tmp_path / "model"), z, u, method=method), track)
        for engine in ("native", "torch"):
            single = pf.filter(model, torch.tensor(z).float(), u, method=method, engine=engine)
            assert single.mean.dtype == torch.float32
            close(single.mean, track.mean, 0, 1e-3)


def test_a_model_of_every_kind_exports(tmp_path):
    model, u = geared_model(), np.arange(20.0)[:, None] % 7
    pf.export_c(model, tmp_path, z=pf.simulate(model, 20, u=u, seed=0)[1], u=u)
    assert "OK: 20 steps" in check(tmp_path)
