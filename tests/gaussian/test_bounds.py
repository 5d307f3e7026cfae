"""The most probable point within bounds, where the covariance is singular and where gradients are wanted."""

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from ptpe_filter.gaussian.bounds import Bounds, project
from tests.support.oracles import close, random_cov

INF = np.inf


@pytest.mark.parametrize(
    ("cov", "lower", "best"),
    [
        ([[1, 1, 1], [1, 1, 1], [1, 1, 2]], [1, 2, -INF], [2, 2, 2]),  # two states that move as one
        ([[4, 2, 2], [2, 1, 1], [2, 1, 2]], [3, 1.4, -INF], [3, 1.5, 1.5]),
        ([[0, 0, 0], [0, 1, 0.5], [0, 0.5, 1]], [1, 2, -INF], [1, 2, 1]),  # one that is known, and outside
    ],
)
def test_singular_beliefs(cov, lower, best, engine):
    model = pf.StateSpaceModel(np.eye(3), np.eye(3), Q=0, R=1, x0=np.zeros(3), P0=cov, bounds=(lower, INF))
    close(pf.filter(model, [[np.nan] * 3], engine=engine).mean[0], best, 1e-6)


def test_bounds_that_the_belief_cannot_meet_still_hold(engine):
    model = pf.StateSpaceModel(np.eye(2), np.eye(2), Q=0, R=1, x0=[0, 0], P0=[[1, -1], [-1, 1]], bounds=(0.1, 1))
    mean = pf.filter(model, [[np.nan] * 2], engine=engine).mean
    assert (mean >= 0.1).all() and (mean <= 1).all()


def test_gradients_match_differences():
    mean = torch.tensor([[-1.0, 2, 0.2, 0.5]], dtype=torch.float64, requires_grad=True)
    root = torch.tensor(np.linalg.cholesky(random_cov(4) + np.eye(4)), requires_grad=True)
    bounds = Bounds((0, -INF, -5), (INF, 1, 5))
    assert torch.autograd.gradcheck(lambda mean, root: project(mean, (root @ root.T)[None, :3], bounds), (mean, root))


def wrapped(angles):
    return (np.asarray(angles) + np.pi) % (2 * np.pi) - np.pi


def heading(lower, upper, start, *, is_angle=True, dtype=torch.float64):
    """A heading that turns at an unknown rate. Only the heading is read, and has bounds."""
    angles = {"state_angles": [0], "measurement_angles": [0]} if is_angle else {}
    x0, bounds = torch.tensor([start, 0], dtype=dtype), ([lower, -INF], [upper, INF])
    return pf.StateSpaceModel([[1, 1], [0, 1]], [[1, 0]], Q=0.01, R=0.01, x0=x0, P0=0.1, bounds=bounds, **angles)


@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
@pytest.mark.parametrize("lower", [2.5, -4, 4, 20, -0.75])
def test_an_arc_bounds_an_angle_as_an_interval_does_a_number(lower, call, engine):
    z = lower + 0.75 + 1.1 * np.sin(np.arange(40) / 5)[:, None]
    plain = call(heading(lower, lower + 1.5, lower + 0.75, is_angle=False), z, engine=engine).mean
    close([plain[:, 0].min(), plain[:, 0].max()], [lower, lower + 1.5])
    found = call(heading(lower, lower + 1.5, wrapped(lower + 0.75)), wrapped(z), engine=engine).mean
    close(found, np.stack([wrapped(plain[:, 0]), plain[:, 1]], -1))


@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("bounds", [(0, 2 * np.pi), (-np.pi, np.pi), (0, float(np.float32(2 * np.pi))), (-10, 10)])
def test_bounds_that_hold_every_direction_leave_an_angle_alone(bounds, dtype, call, engine):
    z = torch.tensor(wrapped(0.4 * np.arange(40))[:, None], dtype=dtype)
    free, bounded = (call(heading(*each, 0, dtype=dtype), z, engine=engine).mean for each in ((-INF, INF), bounds))
    close(bounded, free, 1e-4 if dtype == torch.float32 else 1e-12)


@pytest.mark.parametrize(("bounds", "expected"), [((0, INF), 0), ((0, 10), 0), ((-INF, -1), -1), ((-INF, 1), -0.5)])
def test_other_bounds_on_an_angle_apply_to_the_plain_number(bounds, expected, engine):
    close(pf.filter(heading(*bounds, -0.5), [[np.nan]], engine=engine).mean[0, 0], expected)


@pytest.mark.parametrize(("turn", "expected"), [(0.4, [3.4, 3.8, 4, 4]), (-0.4, [2.6, 2.5, 2.5, 2.5])])
def test_a_simulated_angle_stays_on_its_arc(turn, expected):
    model = pf.StateSpaceModel(lambda x: x + turn, 1, Q=0, R=1, x0=[3.0], P0=0, state_angles=[0], bounds=(2.5, 4))
    close(pf.simulate(model, 4).x[:, 0], wrapped(expected))
