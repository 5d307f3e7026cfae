"""Standard errors, against closed forms and against the spread of repeated fits."""

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from tests.support.oracles import close

QUIET = pytest.mark.filterwarnings("error")


class Regression(nn.Module):
    def __init__(self, *slopes, dtype=torch.float64):
        super().__init__()
        self.slopes = nn.Parameter(torch.tensor(slopes, dtype=dtype))

    def forward(self, x, u):
        return 0 * x + (self.slopes * u).sum(-1, keepdim=True)


def regression(u, slopes, start, **settings):
    z = u @ np.array(slopes)[:, None] + np.random.normal(0, 0.5, (len(u), 1))
    return pf.StateSpaceModel(Regression(*start, **settings), 1, Q=0, R=0.25, x0=[0], P0=0), z


@QUIET
@pytest.mark.parametrize(("units", "dtype"), [(1, torch.float64), (1e6, torch.float64), (1, torch.float32)])
def test_a_regression_has_those_of_least_squares(units, dtype):
    u = np.random.randn(300, 2) @ [[1, 0.9], [0, 0.4]] * [1, units]
    model, z = regression(u, [2, -1 / units], [1, 1 / units], dtype=dtype)
    pf.fit(model, z, u, learn=["f", "R"])
    before, R = model.f.slopes.detach().clone(), model.R.item()
    table = pf.standard_errors(model, z, u, learn=["f", "R"])
    assert list(table.index) == ["R", "f.slopes[0]", "f.slopes[1]"] and torch.equal(model.f.slopes, before)
    close(table["value"], [R, *before.tolist()])
    close(table["std"], [R * np.sqrt(2 / 300), *np.sqrt(R * np.diag(np.linalg.inv(u.T @ u)))], 1e-4, 0)


@QUIET
def test_a_full_covariance_has_those_of_a_wishart_matrix():
    z = np.random.multivariate_normal([0, 0], [[2, 0.9], [0.9, 1]], 500)
    S = z.T @ z / 500
    table = pf.standard_errors(pf.StateSpaceModel(np.eye(2), np.eye(2), Q=0, R=S, x0=[0, 0], P0=0), z, learn="R")
    rows, columns = np.tril_indices(2)
    assert list(table.index) == ["R[0,0]", "R[1,0]", "R[1,1]"]
    close(table["value"], S[rows, columns])
    close(table["std"], np.sqrt((S[rows, columns] ** 2 + S[rows, rows] * S[columns, columns]) / 500), 2e-3)


def test_they_are_the_spread_of_fits_to_a_nonlinear_model():
    gain = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def make():
        gain.data.fill_(1.5)
        return pf.StateSpaceModel(lambda x, u: gain * x.tanh() - 0.8 * x + u, 1, Q=0.02, R=0.05, x0=[0], P0=0.1)

    u = np.random.normal(0, 0.5, (150, 1))
    logs, fitted = pf.simulate(make(), u=u, runs=40, seed=0).z, []
    for z in logs:
        pf.fit(make(), z, u, learn="f")
        fitted.append(gain.item())
    table = pf.standard_errors(make(), logs, u, learn="f")
    assert list(table.index) == ["f.gain"]
    close(table["std"] * np.sqrt(40), [np.std(fitted, ddof=1)], 3 / np.sqrt(2 * 39))  # three of its own standard errors


def test_what_the_data_cannot_tell_apart_is_named_and_the_rest_keeps_its_error():
    u = np.random.randn(200, 2)[:, [0, 0, 1, 1]] * [1, 3, 1, 0]
    model, z = regression(u, [1, 1, 2, 0], [1, 1, 2, 5])
    with pytest.warns(UserWarning, match=r"determine f.slopes\[0\], f.slopes\[1\], f.slopes\[3\]:"):
        std = pf.standard_errors(model, z, u, learn="f")["std"]
    close(std, [np.inf, np.inf, 0.5 * np.sqrt(np.linalg.inv(u[:, ::2].T @ u[:, ::2])[1, 1]), np.inf], 1e-4)


def test_two_noises_that_only_add_up_are_named():
    model = pf.StateSpaceModel(0, 1, Q=0.4, R=0.6, x0=[0], P0=1)
    with pytest.warns(UserWarning, match="determine Q, R:"):
        assert np.isinf(pf.standard_errors(model, np.random.randn(300, 1))["std"]).all()


def test_a_model_that_was_not_fitted_is_warned_of():
    u = np.random.randn(200, 1)
    model, z = regression(u, [2], [1])
    with pytest.warns(UserWarning, match="fit it first"):
        pf.standard_errors(model, z, u, learn="f")


@QUIET
def test_names_of_matrices_sensors_and_the_start_and_a_gate():
    h, R = {"a": [[1.0, 0.0]], "b": np.eye(2)}, {"a": 0.1, "b": [0.2, 0.3]}
    model = pf.StateSpaceModel([[0.9, 0.2], [0, 0.7]], h, Q=[0.1, 0], R=R, x0=[0, 3], P0=0.01)
    z = pf.simulate(model, 100, seed=0).z
    z["a"][50] = 1e3
    table = pf.standard_errors(model, z, learn=["Q", "x0", "R", "h['a']"], gate=0.9999)
    assert list(table.index) == [
        "Q[0]",
        "x0[0]",
        "x0[1]",
        "R['a']",
        "R['b'][0]",
        "R['b'][1]",
        "h['a'][0,0]",
        "h['a'][0,1]",
    ]
    assert np.isfinite(table["std"]).all()


@QUIET
def test_an_entry_that_the_filter_estimates_has_no_row():
    u = np.random.randn(200, 2)
    model, z = regression(u, [2, 1], [2, 1])
    model.unknowns = {"first": pf.Unknown(model.f.slopes[0], P0=1)}
    assert list(pf.standard_errors(model, z, u, learn="f").index) == ["f.slopes[1]"]
