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
