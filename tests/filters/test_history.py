"""What an online filter remembers holds, whatever happens to the model or to the user's variables afterwards."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from ptpe_filter.filters import history
from tests.support.oracles import close, mlp

engines = pytest.mark.parametrize("engine", ["native", "torch"])
LANDMARKS = (10.0, 20.0, 30.0, 40.0)


def walk(**more):
    return pf.StateSpaceModel(1, 1, **{"Q": 0.01, "R": 0.1, "x0": [0.0], "P0": 1} | more)


def run(kf, readings):
    for z in readings:
        kf.predict()
        kf.update(z)
    return kf


def reloaded(kf, folder):
    pf.save(kf, folder / "kf.safetensors")
    return pf.load(folder / "kf.safetensors")


def assert_same(found, expected, tolerance=1e-9):
    for field in ("mean", "cov", "log_likelihood"):
        close(getattr(found, field), getattr(expected, field), tolerance)


COPIES = {
    "copy": lambda kf, _: copy.copy(kf),
    "deepcopy": lambda kf, _: copy.deepcopy(kf),
    "pickle": lambda kf, _: pickle.loads(pickle.dumps(kf)),
    "file": reloaded,
}


@engines
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("x0", [[0.0], [[0.0], [1.0]]])
def test_a_copy_smooths_with_the_noise_that_each_step_had(engine, how, x0, tmp_path):
    model = walk(x0=x0)
    kf = run(pf.KalmanFilter(model, engine=engine, lag=3), [1.0, 2.0, 3.0])
    model.R = 100.0
    twin = run(COPIES[how](kf, tmp_path), [4.0])
    noises = np.reshape([0.1, 0.1, 0.1, 100.0], (4, 1, 1))
    assert_same(twin.smoothed(), pf.smooth(walk(x0=x0), [[1.0], [2.0], [3.0], [4.0]], R=noises))
    assert np.shape(kf.smoothed().mean)[-2] == 3


@engines
@pytest.mark.parametrize("method", ["ptpe", "ukf"])
def test_the_links_give_what_the_job_gives(engine, method, monkeypatch):
    model = pf.StateSpaceModel(mlp(2, 8, 2), mlp(2, 8, 1), Q=0.1, R=0.1, x0=[0.0, 3.0], P0=1, state_angles=[1])
    kf = run(pf.KalmanFilter(model, method, engine, lag=3), [0.3, None, -0.2, 0.1, 0.4])
    monkeypatch.setattr(history, "_retraces", lambda *_: False)
    assert_same(copy.deepcopy(kf).smoothed(), kf.smoothed(), 1e-7)


@engines
@pytest.mark.parametrize("options", [{"components": 3}, {"iterations": 3}])
def test_by_links_a_state_that_never_moves_is_smoothed_to_its_last_estimate(engine, options):
    model = pf.StateSpaceModel(1, torch.sin, Q=0, R=0.1, x0=[0.5], P0=1)
    kf = run(pf.KalmanFilter(model, engine=engine, lag=3, **options), [0.3, 0.5, 0.4])
    model.R = 5.0
    smoothed = copy.deepcopy(kf).smoothed()
    close(smoothed.mean, np.tile(kf.x, (3, 1)), 1e-6)
    close(smoothed.cov, np.tile(kf.P, (3, 1, 1)), 1e-6)


def landmark_filter(distance):
    """Each h reads the loop's variable. To the left of every landmark, it is linear."""
    kf = pf.KalmanFilter(walk(P0=0.25), lag=5)
    for landmark in LANDMARKS:
        kf.predict()
        kf.update(landmark - 1, h=lambda x: distance(landmark - x))  # noqa: B023
    return kf


def test_a_function_that_runs_by_sigma_points_is_smoothed_as_it_was():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pf.FallbackWarning)
        kf = landmark_filter(lambda offset: torch.as_tensor(np.abs(offset.numpy())))
        close(kf.smoothed().mean, pf.smooth(walk(P0=0.25), np.ones((4, 1))).mean, 1e-9)


def test_a_late_reading_leaves_each_past_step_its_own_landmark():
    kf = landmark_filter(torch.abs)
    kf.update(1.5, delay=3)
    in_time = run(pf.KalmanFilter(walk(P0=0.25)), [1.0])
    in_time.update(1.5)
    close(kf.x, run(in_time, [1.0] * 3).x, 1e-9)


@engines
def test_a_late_reading_sees_the_input_of_a_step_in_which_x_was_assigned(engine):
    model = pf.StateSpaceModel(lambda x, u: x + u, lambda x, u: x * u, Q=0.1, R=0.1, x0=[0.0], P0=1)
    late, in_time = (pf.KalmanFilter(model, engine=engine, lag=2) for _ in range(2))
    for kf in (late, in_time):
        kf.predict([2.0])
        kf.x = [1.0]
        kf.update(2.2, u=[3.0])
    in_time.update(2.1)
    for kf in (late, in_time):
        kf.predict([0.5])
    late.update(2.1, delay=1)
    close(late.x, in_time.x, 1e-12)
