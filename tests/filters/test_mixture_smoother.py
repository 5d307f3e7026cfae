"""The smoother of a Gaussian sum, against the exact posterior on a grid."""

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from tests.support.oracles import close, grid_smoother

NAN = np.nan


def test_a_late_reading_settles_the_sign_of_the_whole_past(engine):
    """Only the size is read until the last step. One Gaussian cannot take the sign back through two modes."""
    z = {"size": [[2.0]] * 7 + [[NAN]], "side": [[NAN]] * 7 + [[-2.5]]}
    model = pf.StateSpaceModel(
        1, {"size": lambda x: x * x, "side": 1}, Q=0.01, R={"size": 0.1, "side": 1}, x0=[0.2], P0=1
    )

    def log_likelihood(t, x):
        return -((x * x - 2) ** 2) / 0.2 if t < 7 else -((x + 2.5) ** 2) / 2

    mean, std = grid_smoother(lambda x: x, log_likelihood, steps=8, Q=0.01, x0=0.2, P0=1)
    track = pf.smooth(model, z, components=4, engine=engine)
    assert pf.filter(model, z, components=4, engine=engine).std[:7].min() > 1 > 5 * std.max()
    close(track.mean[:, 0], mean, 0, std.min())  # within the true deviation, where the modes are 20 of those apart
    close(track.std[:, 0], std, 0.5)


@pytest.mark.parametrize(
    ("f", "h", "Q", "R"),
    [
        (lambda x: 0.5 * x + 2 * torch.sin(1.5 * x), lambda x: x, 0.25, 2.25),
        (lambda x: 0.9 * x + 0.5 * torch.sin(x), lambda x: x * x / 2 + 0.3 * x, 0.1, 0.1),
        (lambda x: 2 * torch.tanh(2 * x) - 1.2 * x, lambda x: x, 0.05, 0.5),
    ],
)
def test_it_comes_at_least_twice_as_near_as_one_gaussian(f, h, Q, R, engine):
    model = pf.StateSpaceModel(f, h, Q=Q, R=R, x0=[0.0], P0=1)
    _, z = pf.simulate(model, 12, runs=20, seed=0)
    truth = np.array(
        [
            grid_smoother(f, lambda t, x, own=own: -((h(x) - own[t, 0]) ** 2) / (2 * R), steps=12, Q=Q, x0=0, P0=1)
            for own in z
        ]
    )
    single, mixed = (
        [abs(track.mean[..., 0] - truth[:, 0]).mean(), abs(track.std[..., 0] - truth[:, 1]).mean()]
        for track in (pf.smooth(model, z, components=count, engine=engine) for count in (1, 6))
    )
    assert mixed[0] < single[0] / 2 and mixed[1] < single[1] / 2


def test_a_state_that_never_moves_is_smoothed_to_its_last_estimate(engine):
    model = pf.StateSpaceModel(np.eye(2), lambda x: x[..., :1] * x[..., 1:], Q=0, R=0.1, x0=[0.3, 0.1], P0=1)
    z = 1 + 0.3 * np.random.randn(6, 1)
    last, smoothed = (call(model, z, components=3, engine=engine) for call in (pf.filter, pf.smooth))
    close(smoothed.mean, np.broadcast_to(last.mean[-1], (6, 2)), 1e-6)
    close(smoothed.cov, np.broadcast_to(last.cov[-1], (6, 2, 2)), 1e-6)


def test_dynamics_that_contract_without_noise_do_not_magnify_rounding(engine):
    model = pf.StateSpaceModel(lambda x: 0.5 * x + 50 + 0 * x.tanh(), 1, Q=0, R=1, x0=[90.0], P0=4)
    z = 100 + np.random.randn(80, 1)
    close(pf.smooth(model, z, components=2, engine=engine).mean, pf.smooth(model, z).mean, 0, 1e-3)
