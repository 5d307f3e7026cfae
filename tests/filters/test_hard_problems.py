"""Gating, bounds, iterated updates, mixtures, and the lag, against the linear case, grids and particles."""

import io

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares, lsq_linear
from scipy.stats import chi2

import ptpe_filter as pf
from tests.support.oracles import Stepping, close, exact_posterior, grid_posterior, random_cov, same_track

NAN, EYE = np.nan, np.eye(2)
F, H = np.array([[0.9, 0.5], [-0.1, 1]]), np.array([[1.0, 0]])
SETTINGS = {"Q": 0.3 * EYE, "R": [[0.7]], "x0": [1.0, -1], "P0": EYE}
Z = np.random.default_rng(0).normal(size=(6, 1))
WAYS = [{"engine": "native"}, {"engine": "torch"}, {"differentiable": True}]
WAYS += [{option: 3, "engine": engine} for option in ("components", "iterations") for engine in ("native", "torch")]


def linear(**changes):
    f, h = (lambda x, a=a: x @ torch.tensor(a).T + 0 * x[..., :1].tanh() for a in (F, H))
    return pf.StateSpaceModel(f, h, **SETTINGS | changes)


def recurrent():
    sensor = pf.Recurrent(lambda x, hidden: (x[..., :1] + hidden.tanh(), 0.5 * hidden + x[..., 1:]), torch.zeros(1, 1))
    return pf.StateSpaceModel(pf.Recurrent(Stepping(2, 2)), sensor, **SETTINGS)


def static(h, R, x0, P0, **settings):
    return pf.StateSpaceModel(np.eye(len(x0)), h, Q=0, R=R, x0=x0, P0=P0, **settings)


@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
@pytest.mark.parametrize("how", [{"iterations": 4}, {"components": 3}, {"components": 2, "iterations": 2}])
def test_options_leave_a_linear_model_exact(call, how, method, engine):
    z = np.where(np.arange(6)[:, None] == 3, NAN, Z)
    same_track(
        call(linear(), z, method=method, engine=engine, **how),
        exact_posterior(F, H, **SETTINGS, z=z, smooth=call is pf.smooth),
        1e-6,
    )


@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
@pytest.mark.parametrize("how", WAYS)
def test_a_rejected_reading_counts_as_missing(call, how):
    built, z, gaps = recurrent(), np.stack([Z, Z]), np.zeros((2, 6), bool)
    z[1, 2], gaps[1, 2] = 50, True
    track = call(built, z, gate=0.9999, **how)
    assert np.array_equal(track.rejected, gaps)
    missing = call(built, np.where(gaps[..., None], NAN, z), **how)
    same_track(track, [torch.as_tensor(x) for x in (missing.mean, missing.cov, missing.log_likelihood)])


@pytest.mark.parametrize("how", WAYS[:3])
def test_the_gate_lies_at_the_chi_square_quantile_of_what_was_read(how):
    for z, count in (([1, 1], 2), ([1, NAN], 1)):
        for factor in (0.999, 1.001):
            kf = pf.KalmanFilter(static(EYE, 1, [0, 0], 1), gate=0.9, **how)
            kf.update([NAN, NAN])
            kf.update(np.multiply(z, factor * np.sqrt(2 * chi2.ppf(0.9, count) / count)))
            assert kf.rejected == (factor > 1) == (kf.log_likelihood == 0) == (kf.x[0] == 0)


@pytest.mark.parametrize("how", WAYS[:3])
def test_bounds_give_the_most_probable_point_within(how):
    for _ in range(5):
        mean, cov, bounds = (
            2 * np.random.randn(3),
            random_cov(3) + 0.3 * np.eye(3),
            ([0, -np.inf, -0.5], [1, 0.2, np.inf]),
        )
        white = np.linalg.inv(np.linalg.cholesky(cov))
        track = pf.filter(static(np.eye(3), 1, mean, cov, bounds=bounds), np.full((2, 3), NAN), **how)
        close(track.mean[-1], lsq_linear(white, white @ mean, bounds, method="bvls").x, 1e-6, 1e-7)
        close(track.cov[-1], cov)


@pytest.mark.parametrize("how", WAYS)
def test_smoothed_states_keep_their_bounds(how):
    z = 3 * np.sin(np.arange(12))[:, None]
    free, bounded = (pf.smooth(linear(bounds=b), z, **how).mean for b in (None, (-1, [1, None])))
    assert free[:, 0].max() > 1 >= bounded[:, 0].max() and free.min() < -1 <= bounded.min()


def test_iterating_reaches_the_grid_posterior(method, engine):
    def h(x):
        return torch.stack([x[..., 0] * x[..., 1], torch.exp(0.5 * x[..., 0])], -1)

    z, x0, axis = np.array([6.0, 4.5]), np.array([1.0, 1]), np.linspace(1.7, 3.3, 500)
    mean, cov = grid_posterior(
        lambda x: -((x - x0) ** 2).sum(1) / 2 - ((h(torch.tensor(x)).numpy() - z) ** 2).sum(1) / 0.005, axis, axis
    )
    once, track = (
        pf.filter(static(h, 0.0025, x0, 1), [z], method=method, engine=engine, iterations=count) for count in (1, 30)
    )
    close(track.mean[0], mean, 0, 2e-3)
    close(track.cov[0], cov, 0.03, 1e-6)
    assert np.abs(once.mean[0] - mean).max() > 0.1


def test_damping_converges_where_newton_diverges(engine):
    starts = np.array([[1.5], [3.0], [-8.0]])
    track = pf.filter(
        pf.StateSpaceModel(1, torch.atan, Q=0, R=1e-4, x0=starts, P0=100),
        [[0.0]],
        method="ekf",
        engine=engine,
        iterations=40,
    )
    close(track.mean[:, 0], 1e-6 * starts, 0, 1e-5)


@pytest.mark.parametrize("how", WAYS[:3])
def test_the_iterated_extended_smoother_finds_the_most_probable_path(how):
    """With hidden state in h: the reading is the cube of a lagged state."""

    def sensor(x, hidden):
        return (x + hidden) ** 3 / 3, 0.5 * x

    z = np.array([0.9, 2.5, 1.1, 0.2])

    def residuals(x):
        lagged = x[1:] + 0.5 * np.append(0, x[1:-1])
        return np.concatenate([x[:1] - 1, (x[1:] - np.sin(x[:-1]) - 0.3) / 0.3, (lagged**3 / 3 - z) / 0.1])

    built = pf.StateSpaceModel(lambda x: x.sin() + 0.3, pf.Recurrent(sensor, 0.0), Q=0.09, R=0.01, x0=[1.0], P0=1)
    track = pf.smooth(built, z, method="ekf", iterations=40, **how)
    close(track.mean[:, 0], least_squares(residuals, np.ones(5), xtol=1e-14, ftol=1e-14).x[1:], 1e-5)


def test_a_mixture_follows_a_posterior_with_two_modes(method, engine):
    """The sign is lost, and comes back with the last reading."""
    built = pf.StateSpaceModel(
        1, {"size": lambda x: x * x, "side": 1}, Q=0.001, R={"size": 0.3, "side": 1}, x0=[0.2], P0=1
    )
    z = {"size": [[2.0]] * 5 + [[NAN]], "side": [[NAN]] * 5 + [[-2.0]]}
    axis = np.linspace(-4, 4, 2001)
    mean, cov = grid_posterior(
        lambda x: (-((x - 0.2) ** 2) / 2 - 5 * (x * x - 2) ** 2 / 0.6 - (x + 2) ** 2 / 2)[:, 0], axis
    )
    single, mixed = (pf.filter(built, z, method=method, engine=engine, components=count) for count in (1, 6))
    assert abs(mixed.mean[-1, 0] - mean[0]) < 0.15 < abs(single.mean[-1, 0] - mean[0])
    assert mixed.cov[4, 0, 0] > 1 > 3 * cov.item()


def test_a_mixture_nears_the_particle_filter(engine):
    def f(x):
        return 0.5 * x + 2 * torch.sin(1.5 * x)

    random, x, z = np.random.default_rng(0), np.zeros((12, 1)), []
    for _ in range(20):
        x = f(torch.tensor(x)).numpy() + 0.5 * random.normal(size=x.shape)
        z.append(x + 1.5 * random.normal(size=x.shape))
    particles, truth = random.normal(size=(12, 20_000)), []
    for reading in z:
        particles = f(torch.tensor(particles)).numpy() + 0.5 * random.normal(size=particles.shape)
        weights = np.exp(-((particles - reading) ** 2) / 4.5)
        truth.append(np.average(particles, 1, weights))
        particles = np.stack([random.choice(p, len(p), p=w / w.sum()) for p, w in zip(particles, weights, strict=True)])
    built = pf.StateSpaceModel(f, 1, Q=0.25, R=2.25, x0=[0.0], P0=1)
    single, mixed = (
        np.abs(pf.filter(built, np.stack(z, 1), engine=engine, components=k).mean[..., 0] - np.transpose(truth)).mean()
        for k in (1, 6)
    )
    assert mixed < 0.1 and mixed < 0.25 * single


def test_a_mixture_of_angles_stays_at_the_cut(engine):
    built = pf.StateSpaceModel(
        lambda x: x + 0.3 * torch.sin(2 * x),
        1,
        Q=0.01,
        R=0.1,
        x0=[np.pi],
        P0=0.1,
        state_angles=[0],
        measurement_angles=[0],
    )
    shifted = pf.StateSpaceModel(built.f, 1, Q=0.01, R=0.1, x0=[0.0], P0=0.1)
    track, reference = (
        pf.smooth(*given, engine=engine, components=3) for given in ((built, np.pi + 0.2 * Z), (shifted, 0.2 * Z))
    )
    close(np.sin(track.mean), -np.sin(reference.mean), 1e-5, 1e-6)
    close(track.cov, reference.cov, 1e-5)


@pytest.mark.parametrize("how", WAYS[3:])
def test_online_and_resumed_runs_equal_the_whole(how):
    built = recurrent()
    whole, kf = pf.filter(built, Z, **how), pf.KalmanFilter(built, **how)
    for reading in Z[:3]:
        kf.predict()
        kf.update(reading)
    close(kf.x, whole.mean[2])
    close(pf.filter(built, Z[3:], start=kf.belief, **how).mean, whole.mean[3:])
    assert kf.engine == how["engine"]


@pytest.mark.parametrize("how", WAYS[:3])
def test_the_fixed_lag_smoother_equals_smoothing_so_far(how):
    built = recurrent()
    kf = pf.KalmanFilter(built, lag=2, **how)
    for t, reading in enumerate(Z):
        kf.predict()
        kf.update(reading)
        window, whole = kf.smoothed(), pf.smooth(built, Z[: t + 1])
        close(window.mean, whole.mean[-3:])
        close(window.cov, whole.cov[-3:])


@pytest.mark.parametrize("how", WAYS)
def test_a_late_reading_equals_one_on_time(how):
    built = recurrent()
    kf, whole = pf.KalmanFilter(built, lag=3, **how), pf.filter(built, Z, **how)
    for t, reading in enumerate(Z):
        kf.predict()
        kf.update(None if t in (2, 4) else reading)
    before = kf.x
    for z, delay in ((0.0, 4), ([1, 2], 2)):
        with pytest.raises(ValueError, match=r"delay|shape"):
            kf.update(z, delay=delay)
    close(kf.x, before, 0, 0)
    kf.update(Z[4], delay=1)
    kf.update(Z[2], delay=3)
    close(kf.x, whole.mean[-1], 1e-6)
    close(kf.P, whole.cov[-1], 1e-6)


def test_a_long_run_shows_progress_only_on_a_terminal(engine, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("ptpe_filter.filters.job.PATIENCE", 0)
    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr("sys.stderr", stream)
        pf.filter(linear(), Z, engine=engine)
        assert ("Filtering" in stream.getvalue()) == stream.isatty()


@pytest.mark.parametrize("how", [{"gate": 3.0}, {"iterations": 0}, {"components": 2.5}, {"engine": "fast"}])
def test_bad_options_are_named(how):
    with pytest.raises((ValueError, TypeError), match=next(iter(how))):
        pf.filter(linear(), Z, **how)
