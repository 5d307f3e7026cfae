"""The faults that users of Kalman libraries report, for every method and both engines."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from tests.support.oracles import Stepping, close, exact_posterior, mlp, random_cov, same_track

NAN, EYE = np.nan, np.eye(2)
BASE = {
    "F": [[0.9, 0.5], [-0.1, 1]],
    "H": [[1, 0]],
    "Q": [[0.3, 0.1], [0.1, 0.2]],
    "R": [[0.7]],
    "x0": [1, -1],
    "P0": EYE,
}
ONE, TWO = [[0.4], [1.9], [1.2], [3.0]], [[0.4, 1], [1.9, 0.2], [1.2, -1], [3.0, 0.5]]
TINY = 2.0**-26

HARD = {
    "plain": ({}, ONE),
    "known start": ({"P0": 0 * EYE}, ONE),
    "exact sensor": ({"R": [[0]]}, ONE),
    "known constant": ({"F": [[0.9, 0.5], [0, 1]], "P0": np.diag([1, 0]), "Q": np.diag([0.3, 0])}, ONE),
    "noise of rank one": ({"Q": np.ones((2, 2)), "P0": np.ones((2, 2))}, ONE),
    "nothing uncertain": ({"Q": 0 * EYE, "P0": 0 * EYE}, ONE),
    "twin exact sensors": ({"H": [[1, 0.3], [1, 0.3]], "R": 0 * EYE}, np.repeat(ONE, 2, 1)),
    "the same exact reading again": ({"F": EYE, "Q": 0 * EYE, "H": [[0.3, 0.7]], "R": [[0]]}, [[0.0]] * 3),
    "one exact sensor of two": ({"H": [[1, 0], [1, 1]], "R": np.diag([0, 1])}, TWO),
    "missing": ({"H": EYE, "R": [[1, 0.6], [0.6, 2]]}, [[0.4, NAN], [NAN, NAN], [NAN, -1], [3.0, 0.5]]),
    "mixed scales": (
        {"F": EYE, "H": EYE, "x0": [1e6, -1e-6]} | dict.fromkeys(("Q", "R", "P0"), np.diag([1e12, 1e-12])),
        np.multiply(TWO, [1e6, 1e-6]),
    ),
}
ONLY_FACTORED = {
    "huge prior": ({"P0": 1e16 * EYE}, ONE),
    "huge prior on one state": ({"P0": np.diag([1, 1e18]), "H": [[1, 1]]}, ONE),
    "nearly parallel sensors": (
        {"F": EYE, "Q": 0 * EYE, "H": [[1, 1], [1, 1 + TINY]], "R": TINY**2 * EYE},
        [[3, 3 + 2 * TINY]],
    ),
}


def disguised(matrix):
    """A linear map that looks nonlinear, so that each method really runs."""
    matrix = torch.tensor(np.asarray(matrix, float))
    return lambda x: x @ matrix.to(x).T + 0 * x[..., :1].tanh()


def model(**changes):
    settings = BASE | changes
    f, h = (settings.pop(key, None) or disguised(settings[matrix]) for key, matrix in (("f", "F"), ("h", "H")))
    return pf.StateSpaceModel(f, h, **{key: value for key, value in settings.items() if key not in ("F", "H")})


def agrees(track, truth, tolerance):
    """In each state's own units."""
    scale = np.sqrt(np.einsum("tii->ti", truth[1]))
    scale = np.where(scale > 1e-30, scale, 1)
    close(np.asarray(track.mean) / scale, truth[0] / scale, tolerance, tolerance)
    outer = scale[:, None] * scale[..., None]
    close(np.asarray(track.cov) / outer, truth[1] / outer, tolerance, tolerance)
    close(track.log_likelihood, truth[2], tolerance, tolerance)


@pytest.mark.parametrize("case", HARD | ONLY_FACTORED)
@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
def test_hard_linear_cases(case, call):
    changes, z = (HARD | ONLY_FACTORED)[case]
    truth, built = exact_posterior(**BASE | changes, z=z, smooth=call is pf.smooth), model(**changes)
    for method in ("ptpe", "ekf", "ukf", "ckf", "monte-carlo"):
        for engine in ("native", "torch"):
            agrees(call(built, z, method=method, engine=engine), truth, 1e-7 if case in HARD else 1e-5)
        if case in HARD:
            with torch.no_grad():
                agrees(call(built, z, method=method, differentiable=True, engine="torch"), truth, 1e-7)


@pytest.mark.parametrize("case", HARD)
def test_gradients_stay_finite(case):
    changes, z = HARD[case]
    leaves = {
        key: torch.tensor(np.asarray((BASE | changes)[key], float), requires_grad=True)
        for key in ("Q", "R", "P0", "x0")
    }
    for method in ("ptpe", "ukf"):
        track = pf.smooth(model(**changes | leaves), z, method=method, differentiable=True)
        total = track.log_likelihood + track.mean.sum() + track.cov.sum()
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, list(leaves.values())))


@pytest.mark.parametrize("method", ["ptpe", "ekf", "ukf"])
def test_gradients_match_differences(method):
    net, z = Stepping(2, 2), torch.tensor([[0.4], [NAN], [1.2]], dtype=torch.float64)
    Q, R = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in ([0.3, 0.2], 0.7))
    built = model(f=pf.Recurrent(net) if method != "ukf" else mlp(2, 3, 2), Q=Q, R=R)

    def outputs(*_):
        track = pf.smooth(built, z, method=method, differentiable=True)
        return track.log_likelihood + track.mean.sum() + track.cov.sum()

    assert torch.autograd.gradcheck(outputs, (Q, R, next(built.f.parameters())), eps=1e-4, fast_mode=True)
    assert not pf.filter(built, z).mean.requires_grad


def test_a_likelihood_of_many_small_float32_sensors(method, engine):
    z, R = 1e-4 * np.random.randn(1, 32), 1e-8 * np.eye(32)
    changes = {"H": 1e-4 * np.random.randn(32, 2), "R": R}
    track = pf.filter(model(**changes), torch.tensor(z).float(), method=method, engine=engine)
    close(track.log_likelihood, exact_posterior(**BASE | changes, z=z)[2], 1e-5)
    assert track.cov.dtype == torch.float32


def test_calls_in_any_order(method, engine):
    kf = pf.KalmanFilter(model(), method, engine)
    kf.update(0.4)
    kf.update([1.9])
    kf.predict()
    kf.predict()
    kf.update(np.array([[1.2]]))
    steps = {"F": [EYE, EYE, BASE["F"], BASE["F"]], "Q": [0 * EYE, 0 * EYE, BASE["Q"], BASE["Q"]]}
    mean, cov, total = exact_posterior(**BASE | steps, z=[[0.4], [1.9], [NAN], [1.2]])
    close(kf.x, mean[-1])
    close(kf.P, cov[-1])
    close(kf.log_likelihood, total - exact_posterior(**BASE | steps, z=[[0.4], [1.9], [NAN], [NAN]])[2])
    kf.x, kf.P = [[10], [0]], 0.7
    kf.update(12)
    close(kf.x, [11, 0])
    kf.update(None)
    assert kf.log_likelihood == 0 and kf.engine == engine


def test_every_way_to_say_missing(engine):
    built, z = model(H=EYE, R=1), np.array([[0.4, NAN], [NAN, NAN], [1, 2]])
    expected = pf.filter(built, z, engine=engine)
    masked = np.ma.array(np.nan_to_num(z, nan=np.inf), mask=np.isnan(z))
    for form in (masked, list(masked), [[0.4, None], None, [1, 2]], pd.DataFrame(z).astype("Float64")):
        same_track(pf.filter(built, form, engine=engine), expected)
        kf = pf.KalmanFilter(built, engine=engine)
        for reading in form.to_numpy(na_value=NAN, dtype=float) if isinstance(form, pd.DataFrame) else form:
            kf.predict()
            kf.update(reading)
        close(kf.x, expected.mean[-1])


def test_arrays_in_any_layout(engine):
    z = np.arange(12).reshape(6, 2)
    built = model(H=EYE, R=1, x0=np.array([1, 2]))
    expected = pf.filter(built, z.astype(float), engine=engine)
    for form in (
        z,
        z[::-1].copy()[::-1],
        np.asfortranarray(z, float),
        np.broadcast_to(z, z.shape),
        z.astype(">f4"),
        torch.tensor(z),
    ):
        same_track(pf.filter(built, form, engine=engine), expected)
        kf = pf.KalmanFilter(built, engine=engine)
        for reading in form:
            kf.predict()
            kf.update(reading)
        close(kf.x, expected.mean[-1])
    same_track(pf.filter(model(), np.ravel(ONE)), pf.filter(model(), ONE))
    assert pf.smooth(built, z[:0], engine=engine).cov.shape == (0, 2, 2)
    assert pf.filter(built, np.zeros((0, 5, 2)), engine=engine).mean.shape == (0, 5, 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"R": -1}, "R has the negative variance"),
        ({"Q": [1, NAN]}, "Q must be finite"),
        ({"P0": [[1, 0.9], [0, 1]]}, "P0 must be symmetric"),
        ({"P0": [[1e-20, 1], [1, 1e19]]}, "P0 must be positive semi-definite"),
        ({"Q": [1, 2, 3]}, r"Q must .*\(2,\).* got \(3,\)"),
        ({"Q": [[1], [2]]}, "Q has two or more axes"),
        ({"R": EYE}, r"R must .*\(1,\).* got \(2, 2\)"),
        ({"x0": [0, np.inf]}, "x0 must be finite"),
        ({"f": [[1, 2, 3]]}, r"f must have shape \(2, 2\)"),
        ({"f": nn.Linear(2, 1)}, "f must return the state's 2 values, got 1"),
        ({"h": nn.Linear(3, 1)}, "h failed"),
        ({"h": lambda x: (-1 - x[:1] ** 2).sqrt() * NAN}, "h returned NaN"),
        ({"Q": lambda x: -1 - x * x}, "Q returned a covariance"),
        ({"Q": lambda x: torch.tensor([[1.0, 2], [2, 1]])}, "Q returned a covariance"),
        ({"Q": lambda x: torch.ones(3)}, "Q must return"),
        ({"state_angles": [2]}, "state_angles"),
        ({"measurement_angles": [1]}, "measurement_angles"),
        ({"bounds": (1, 0)}, "bounds"),
        ({"input_noise": 1}, "input_noise"),
        ({"state_names": ["a", "a"]}, "state_names"),
    ],
)
def test_a_bad_model_is_named(changes, words, engine):
    with pytest.raises((ValueError, TypeError), match=words):
        pf.filter(model(**changes), ONE, engine=engine)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda kf: kf.update([np.inf, 0]), "z must be finite"),
        (lambda kf: kf.update([1.0]), r"z must have shape \(2,\), got \(1,\)"),
        (lambda kf: kf.update(1.0), "z must have shape"),
        (lambda kf: kf.update(np.ones((3, 2))), "z has the leading axes"),
        (lambda kf: kf.update("ab"), "z must be"),
        (lambda kf: kf.update([1j, 0]), "z must be"),
        (lambda kf: kf.update({"gps": 1}), "named sensors"),
        (lambda kf: kf.update([1, 2], R=-1.0), "R has the negative"),
        (lambda kf: kf.update([1, 2], R=np.array([[1.0, 2], [2, 1]])), "R must be positive"),
        (lambda kf: kf.update([1, 2], R=np.array([[1.0, 0.5], [0, 1]])), "R must be symmetric"),
        (lambda kf: kf.update([1, 2], h=np.ones((2, 3))), "h must have shape"),
        (lambda kf: kf.update([1, 2], delay=1), "delay"),
        (lambda kf: kf.predict([NAN]), "u must be finite"),
        (lambda kf: kf.predict([1, 2]), "u must have 1 values"),
        (lambda kf: kf.predict([-1.0]), "f returned NaN"),
        (lambda kf: kf.predict([1], dt=-1), "dt must not be negative"),
        (lambda kf: kf.predict([1], Q=[1, 2, 3]), "Q must"),
        (lambda kf: setattr(kf, "x", [1]), "x must have shape"),
        (lambda kf: setattr(kf, "P", -1), "P has the negative"),
        (lambda kf: setattr(kf, "belief", pf.Belief([1, 2, 3], 1)), "belief has 3 values"),
    ],
)
def test_a_bad_call_changes_nothing(call, words, engine):
    kf = pf.KalmanFilter(model(f=lambda x, u: x.tanh() + u.sqrt(), H=EYE, R=1), engine=engine)
    for R in (None, 1.0, None):  # so that the quick paths are ready
        kf.predict([1.0], Q=R)
        kf.predict([1.0], dt=R)
        kf.update([1, 2], R=R)
    before = kf.x, kf.P, kf.log_likelihood
    with pytest.raises((ValueError, TypeError), match=words):
        call(kf)
    assert all(map(np.array_equal, before, (kf.x, kf.P, kf.log_likelihood)))


def test_an_error_in_a_batch_names_the_track_and_step(method, engine):
    u = np.ones((2, 3, 5, 1))
    u[1, 2, 3] = -1
    with pytest.raises(ValueError, match=r"f returned NaN.* at step 3 in track \(1, 2\)"):
        pf.filter(model(f=lambda x, u: x.tanh() + u.sqrt()), np.zeros((5, 1)), u, method=method, engine=engine)
    with pytest.raises(ValueError, match=r"z must be finite.* at index \(1, 0, 0\)"):
        pf.filter(model(), [[[0]], [[np.inf]]], engine=engine)
    with pytest.raises(ValueError, match=r"u must have shape .* T = 4.* got \(3, 1\)"):
        pf.filter(model(), ONE, np.ones((3, 1)), engine=engine)
    with pytest.raises(ValueError, match=r"z must have shape \(..., T, 1\).* got \(4, 2\)"):
        pf.filter(model(), TWO, engine=engine)


def test_nothing_is_shared_with_the_caller(engine):
    x0, Q, u = np.array([1.0, -1]), np.eye(2), np.array([1.0])
    kf = pf.KalmanFilter(model(x0=x0, Q=Q, f=lambda x: x.mul_(0.5), h=lambda x, u: x[..., :1] * u), engine=engine)
    x0[:], Q[:] = 99, 99
    kf.predict(u)
    first, belief, u[0] = kf.x, kf.belief, 0
    kf.x[:], kf.P[:], belief.mean[:] = 99, 99, 99
    for each in (copy.deepcopy(kf), kf):
        each.update(2.45)
        close(each.x, [1.75, -0.5])
    close(first, [0.5, -0.5])
    close(belief.mean, first)


def test_a_running_filter_can_be_pickled(engine):
    kf = pf.KalmanFilter(
        pf.StateSpaceModel(pf.Recurrent(Stepping(2, 3)), EYE, Q=1, R=1, x0=[0, 0], P0=1), engine=engine, lag=2
    )
    kf.predict()
    twin = pickle.loads(pickle.dumps(kf))
    for each in (kf, twin):
        each.update([1, 2])
        each.predict()
    assert np.array_equal(kf.belief.cov, twin.belief.cov)


def test_a_float32_network_keeps_a_float64_mean(engine):
    net = nn.Linear(2, 2)
    net.weight.data, net.bias.data = torch.eye(2), torch.zeros(2)
    kf = pf.KalmanFilter(model(f=lambda x: net(x) + 0 * x.tanh(), x0=[100.3, 0], P0=0.01), pf.UKF(alpha=1e-3), engine)
    kf.predict()
    close(kf.x, [100.3, 0], 1e-9, 1e-7)


def test_edited_noises_take_effect(engine):
    built = model(F=EYE, H=EYE, Q=1, R=1, P0=0)
    kf = pf.KalmanFilter(built, engine=engine)
    kf.predict()
    kf.predict()
    built.Q[0, 0] = 5
    kf.predict()
    built.Q = [10, 20]
    kf.predict()
    close(kf.P, np.diag([17, 23]))
    built.R[1, 1] = 23
    kf.update([0, 0])
    close(kf.P, np.diag([17 / 18, 11.5]))
    kf.update(0, h=[[1, 0]], R=17 / 18)
    close(kf.P[0, 0], 17 / 36)


def test_a_model_is_a_module():
    net, R = mlp(2, 3, 2), nn.Parameter(torch.tensor(0.5))
    built = pf.StateSpaceModel(net, lambda x: x, Q=[1, 2], R=R, x0=torch.zeros(2), P0=random_cov(2))
    assert set(built.parameters()) == {R, *net.parameters()}
    assert pf.KalmanFilter(built).x.dtype == torch.float32
    close(built.R, 0.5 * EYE)
    close(built.Q, np.diag([1, 2]))
    assert pf.KalmanFilter(built.double()).P.dtype == torch.float64
    used, fresh = (model(H=EYE, R=scalar) for scalar in (3, 1))
    pf.filter(used, TWO)
    close(used.R, 3 * EYE)
    fresh.load_state_dict(used.state_dict())
    same_track(pf.filter(fresh, TWO), pf.filter(used, TWO))


def test_too_large_a_job_is_refused_with_its_size_and_the_limit(engine, monkeypatch):
    with pytest.raises(MemoryError, match=r"1,000,000 states would need .* GB .* limit is .* GB"):
        pf.StateSpaceModel(torch.tanh, torch.tanh, Q=1, R=1, x0=np.zeros(10**6), P0=1)
    with pytest.raises(MemoryError, match="1,000,000 tracks of 100,000 steps"):
        pf.filter(model(x0=np.zeros((10**6, 2))), np.zeros((10**5, 1)), engine=engine)
    monkeypatch.setenv("PTPE_FILTER_MEMORY_GB", "0.05")
    wide = model(x0=np.zeros(300), Q=1, P0=1, f=mlp(300, 8000, 300), H=np.ones((1, 300)))
    with pytest.raises(MemoryError, match=r"limit is 0\.05 GB"):
        pf.filter(wide, ONE, engine=engine)
