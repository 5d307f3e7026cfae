"""`train` reports its free run, and says when its columns are no state."""

import warnings

import numpy as np
import pytest
from scipy.signal import lfilter

import ptpe_filter as pf

U = np.random.default_rng(0).normal(size=(2000, 1))
POSITION = lfilter([1], [1, -1.46, 0.93], U, axis=0)
STATES = np.column_stack([POSITION, np.vstack([[0], POSITION[:-1]])])


def test_an_output_that_is_no_state_is_reported():
    with pytest.warns(UserWarning, match="not to be a state.*use identify"):
        model = pf.train(POSITION, U, width=4, updates=20)
    assert model.validation.fit.item() < 30


@pytest.mark.parametrize("noise", [0.03, 0.1])
def test_noise_does_not_hide_that_a_finely_sampled_output_lacks_its_rate(noise):
    u = np.repeat(U[:120], 25, 0)
    y = lfilter([1], [1, -1.983, 0.9842], u, axis=0)
    with pytest.warns(UserWarning, match="not to be a state"):
        pf.train(y / y.std() + np.random.default_rng(1).normal(0, noise, y.shape), u, width=4, updates=20)


def test_inputs_that_are_a_row_early_are_reported():
    with pytest.warns(UserWarning, match="each row's input"):
        pf.train(STATES[:-1], U[1:], width=4, updates=20)


@pytest.mark.parametrize("noise", [0, 0.05, 0.5])
def test_a_true_state_is_not_doubted_for_a_little_noise(noise):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pf.train(STATES + np.random.default_rng(1).normal(0, noise, STATES.shape), U, width=4, updates=20)


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_the_free_run_error_is_the_noise_that_the_dynamics_gather(kind):
    x = lfilter([1], [1, -0.8], U + np.random.default_rng(1).normal(0, 0.1, U.shape), axis=0)
    report = pf.train(x, U, kind=kind, state_names=["level"], width=2, updates=5).validation.loc["level"]
    expected = 0.1 / np.sqrt(1 - 0.8**2)
    assert [report.rmse, report.linear_rmse] == pytest.approx([expected, expected], rel=0.2)
    assert report.fit == pytest.approx(100 * (1 - report.rmse / x.std()), abs=0.1)
