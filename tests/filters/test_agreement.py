"""Every entry point reads a model and its data alike, and options that meet give what each would alone."""

import copy
import sys
import threading

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

import ptpe_filter as pf
from tests.support.oracles import close, mlp

NAN, EYE = np.nan, np.eye(2)
WAYS = [{"engine": "native"}, {"engine": "torch"}, {"differentiable": True}]


def test_noise_that_takes_only_dt_is_diagnosed_rightly():
    model = pf.StateSpaceModel(1, 1, Q=lambda dt: 0.02 * dt, R=0.1, x0=[80.0], P0=1)
    _, z = pf.simulate(model, 400, dt=0.25, seed=2)
    assert not pf.diagnose(model, z, dt=0.25).findings


@pytest.mark.filterwarnings("error")
def test_a_time_step_that_only_the_noise_takes_gives_no_warning():
    model = pf.StateSpaceModel(1, 1, Q=lambda dt: 3 * dt, R=1, x0=[0.0], P0=0)
    close(pf.filter(model, [[NAN]], dt=0.5).cov, [[[1.5]]])
    kf = pf.KalmanFilter(model)
    kf.predict(dt=0.5)
    close(kf.P, [[1.5]])


def test_a_column_of_time_steps_is_one_track_everywhere():
    def model():
        return pf.StateSpaceModel(pf.Continuous(lambda x: -0.5 * x), 1, Q=1.0, R=0.1, x0=[0.0], P0=1)

    dt = np.random.uniform(0.1, 1, 40)
    _, z = pf.simulate(model(), dt=dt, seed=0)
    column = dt[:, None]
    close(pf.fit(model(), z, dt=column, epochs=1)[0], pf.filter(model(), z, dt=dt).log_likelihood)
    close(pf.diagnose(model(), z, dt=column).nis.value, pf.diagnose(model(), z, dt=dt).nis.value)
    close(pf.simulate(model(), 40, dt=column, seed=0).z, z)
    close(pf.forecast(model(), steps=40, dt=column).cov, pf.forecast(model(), dt=dt).cov)


@pytest.mark.parametrize("how", WAYS)
def test_a_noise_function_may_be_slightly_asymmetric(how):
    def model(tilt):
        Q = torch.tensor([[1, 0.5 + tilt], [0.5 - tilt, 1]], dtype=torch.float64)
        return pf.StateSpaceModel(EYE, EYE, Q=lambda x: Q + 0 * x, R=1, x0=[0, 0], P0=0)

    close(pf.filter(model(1e-5), [[NAN, NAN]], **how).cov[0], [[1, 0.5], [0.5, 1]], 1e-12)
    with pytest.raises(ValueError, match="Q returned a covariance"):
        pf.filter(model(1e-3), [[NAN, NAN]], **how)


def test_assigning_a_belief_keeps_the_number_of_tracks(engine):
    kf = pf.KalmanFilter(pf.StateSpaceModel(EYE, EYE, Q=1, R=1, x0=np.zeros((3, 2)), P0=1), engine=engine)
    kf.belief = pf.Belief([1, 2], 1)
    close(kf.x, [[1, 2]] * 3)
    with pytest.raises(ValueError, match=r"belief has the leading axes \(4,\), and the filter's are \(3,\)"):
        kf.belief = pf.Belief(np.zeros((4, 2)), 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_capture_keeps_the_far_tail_of_a_bell(dtype, method, engine):
    x = torch.tensor([[0.5], [4.2], [8.0]], dtype=dtype)
    found = pf.propagate(lambda x: 1e8 * torch.exp(-(x**2)), x, 0.0, method=method, engine=engine)
    close(found.mean, 1e8 * torch.exp(-(x.double() ** 2)), 1e-4, 0)


def test_a_normalised_radial_basis_is_finite_far_from_its_centres(method, engine):
    def shares(x):
        bells = torch.exp(-((x - torch.tensor([0.0, 1.0])) ** 2))
        return bells / bells.sum(-1, keepdim=True)

    found = pf.propagate(shares, torch.tensor([6.0]), 0.0, method=method, engine=engine)
    close(found.mean, torch.tensor([-11.0, 11]).sigmoid(), 1e-4, 0)


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("tightness", [1e-2, 1e-3, 1e-5])
def test_bounds_are_solved_exactly_under_strong_correlation(how, tightness):
    for _ in range(6):
        root = np.random.randn(5, 2) @ np.random.randn(2, 5) + tightness**0.5 * np.eye(5)
        mean, white = 0.3 * np.random.randn(5), np.linalg.inv(root)
        bounds = [0, 0, -0.1, -np.inf, -np.inf], [np.inf, 0.2, 0.1, 0, np.inf]
        model = pf.StateSpaceModel(np.eye(5), np.eye(5), Q=0, R=1, x0=mean, P0=root @ root.T, bounds=bounds)
        best = lsq_linear(white, white @ mean, bounds, method="bvls", tol=1e-14).x
        close(pf.filter(model, np.full((1, 5), NAN), **how).mean[0], best, 1e-6, 1e-6)


def wavy():
    return pf.StateSpaceModel(
        lambda x: 0.8 * x + torch.sin(2 * x), lambda x: x + 0.6 * torch.sin(3 * x), Q=0.1, R=0.05, x0=[0.2], P0=1
    )


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
def test_an_iterated_track_does_not_depend_on_its_neighbours(call, how):
    z = [np.random.randn(length, 1) for length in (*[4] * 14, 3, 9)]
    together = call(wavy(), z, iterations=4, **how)
    for i, own in enumerate(z):
        close(together.mean[i, : len(own)], call(wavy(), own, iterations=4, **how).mean, 1e-6, 1e-7)


def test_the_iterated_smoother_keeps_the_mixture(engine):
    model = pf.StateSpaceModel(lambda x: 0.95 * x, lambda x: x * x / 2 + 0.1 * x, Q=0.1, R=0.1, x0=[0], P0=1)
    x, z = pf.simulate(model, 8, runs=200, seed=1)
    track = pf.smooth(model, z, components=4, iterations=3, engine=engine)
    assert np.mean(abs(track.mean - x) < 1.96 * track.std) > 0.88


@pytest.mark.parametrize("option", [{"components": 3}, {"iterations": 3}, {"components": 2, "iterations": 2}])
def test_the_online_smoother_equals_the_whole_one(option, engine):
    z = np.random.randn(5, 1)
    kf = pf.KalmanFilter(wavy(), engine=engine, lag=5, **option)
    for reading in z:
        kf.predict()
        kf.update(reading)
    whole = pf.smooth(wavy(), z, engine=engine, **option)
    close(kf.smoothed().mean, whole.mean)
    close(kf.smoothed().cov, whole.cov)


@pytest.mark.parametrize("how", [*WAYS, {"components": 2}])
def test_an_impossible_reading_has_no_likelihood(how):
    model = pf.StateSpaceModel(EYE, [[1, -1]], Q=0, R=0, x0=[0.1 + 0.2, 0.3], P0=0)
    track = pf.filter(model, [[[0.0]], [[1e-3]]], **how)  # the first differs from its prediction by rounding alone
    assert track.log_likelihood.tolist() == [0, -np.inf]
    close(track.mean, np.full((2, 1, 2), 0.3))
    assert pf.filter(model, [[0.0], [1e-3]], gate=0.999, **how).rejected.tolist() == [False, True]


@pytest.mark.parametrize("named", [True, False])
def test_many_sensors_are_not_captured_again_at_each_step(named):
    class Beacon:
        runs = 0

        def __call__(self, x):
            Beacon.runs += 1
            return (x - 5).norm(dim=-1, keepdim=True)

    sensors = {f"beacon {i}": Beacon() for i in range(70)}
    kf = pf.KalmanFilter(pf.StateSpaceModel(EYE, sensors if named else EYE, Q=1, R=1, x0=[0, 0], P0=1))
    for _ in range(3):
        before = Beacon.runs
        kf.predict()
        for name, h in sensors.items():
            kf.update({name: 9.0}) if named else kf.update(9.0, h=h)
    assert Beacon.runs == before > 0


def test_two_threads_on_one_filter_lose_no_step(engine):
    kf = pf.KalmanFilter(pf.StateSpaceModel(lambda x: x + 1, 1, Q=1, R=1, x0=[0], P0=0), engine=engine)
    steps, interval = 20_000 if engine == "native" else 100, sys.getswitchinterval()
    threads = [threading.Thread(target=lambda: [kf.predict() for _ in range(steps)]) for _ in range(2)]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    close(kf.x, [2 * steps])


def test_a_model_in_bfloat16_runs_with_its_rounded_values():
    model = pf.StateSpaceModel(mlp(2, 4, 2), [[1, 0]], Q=0.25, R=0.5, x0=[0.5, 0], P0=1).bfloat16()
    z = np.random.randn(4, 1)
    close(pf.filter(model, z).mean, pf.filter(copy.deepcopy(model).double(), z).mean)


def test_a_tensor_on_a_device_without_values_is_named():
    model, ghost = pf.StateSpaceModel(lambda x, u: x + u, 1, Q=1, R=1, x0=[0], P0=1), torch.ones(3, 1, device="meta")
    for name, call in {
        "z": lambda: pf.filter(model, ghost, np.ones((3, 1))),
        "u": lambda: pf.filter(model, np.ones((3, 1)), ghost),
        "R": lambda: pf.KalmanFilter(model).update(1, R=ghost[0]),
        "cov": lambda: pf.propagate(torch.tanh, [0.0], ghost[0]),
        "x0": lambda: pf.filter(copy.deepcopy(model).to("meta"), np.ones((3, 1)), np.ones((3, 1))),
    }.items():
        with pytest.raises(ValueError, match=rf"^{name} is on the device 'meta'"):
            call()
