"""NumPy's arrays and scalars, and PyTorch's distributions, are captured as they are used."""

import numpy as np
import pytest
import torch
from torch import distributions, nn

import ptpe_filter as pf
from ptpe_filter.capture import numpy_operands, probing
from tests.support.captures import assert_exact, assert_lasts, captured, model_of
from tests.support.oracles import close

X = np.array([0.4, -0.7, 1.1])
GAINS = np.array([2.0, 3, 0.1])
A = np.arange(9.0).reshape(3, 3) / 10


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * GAINS + GAINS * x * x,
        lambda x: (x - GAINS) / GAINS - (GAINS - x) ** 2,
        lambda x: GAINS / (x * x + GAINS) + GAINS**x,
        lambda x: A @ x + x @ A[::-1],
        lambda x: np.dot(A, x) + np.dot(x, GAINS),
        lambda x: x * np.arange(3) * np.broadcast_to(2.0, 3) * np.array(0.5) * (GAINS > 1),
        lambda x: np.float32(2) * x + np.sqrt(2) - np.int64(3) * x * np.float64(0.1) + GAINS,
        lambda x: np.sin(x) * np.exp(-np.abs(x)) + np.arctan2(x, 2) + np.maximum(x, GAINS) + np.power(x, 3),
        lambda x: x * (x > GAINS),
    ],
)
def test_arithmetic_means_what_it_does_on_arrays(fn):
    assert_exact(fn, 3, lambda x: fn(x[0].numpy()))


def test_a_tensor_that_the_function_fills_meets_an_array():
    def f(x):
        rate = torch.zeros(3, dtype=x.dtype)
        rate[0] = x[1].sin()
        return x + A @ rate

    assert_exact(f, 3, lambda x: x[0] + torch.tensor(A[:, 0]) * x[0, 1].sin())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_network_between_arrays(dtype, tmp_path):
    net, scale = nn.Linear(3, 3, dtype=dtype), torch.tensor(GAINS, dtype=dtype).numpy()

    def f(x):
        return A @ net(x / scale).tanh()

    found = pf.propagate(f, torch.tensor(X), 0, method="ekf").mean
    expected = torch.tensor(A) @ net(torch.tensor(X / scale, dtype=dtype)).tanh().double()
    close(found, expected, 1e-6)
    close(*(torch.autograd.grad(y.sum(), net.bias)[0] for y in (found, expected)), 0, 100 * torch.finfo(dtype).eps)
    assert_lasts(f, 3, tmp_path / "model")


@pytest.mark.parametrize("step", [1, -1])
def test_an_array_stays_live(step, engine):
    gains = GAINS.copy()[::step]
    transform = pf.Transform(lambda x: gains * x, engine=engine)
    transform(X, 0)
    gains[0] = 5
    close(transform(X, 0).mean, gains * X)
    gains = -GAINS
    close(transform(X, 0).mean, gains * X)


def test_filter_sees_an_array_that_is_an_attribute_or_computed():
    held = {"gains": GAINS.copy()}
    model = model_of(lambda x: x * held["gains"] + np.sqrt(held["gains"]), 3)
    for change in (lambda: None, lambda: held["gains"].fill(4), lambda: held.update(gains=GAINS)):
        change()
        close(pf.filter(model, [[np.nan]]).mean[0], model.x0.numpy() * held["gains"] + np.sqrt(held["gains"]))


def test_no_tensor_keeps_a_trace_of_the_capture():
    seen = []
    captured(lambda x: seen.extend([x, 2 * x]) or GAINS * x, 3)
    assert not any(isinstance(tensor, numpy_operands._ArrayOperand) for tensor in seen)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: A @ x / x.std(),  # the tensor's method divides by n − 1
        lambda x: GAINS * x + 1e-9 * np.asarray(x),
        lambda x: np.cbrt(x) * GAINS,
        lambda x: np.array([x[0], np.sin(x[1])]),
        lambda x: np.add.accumulate(x * GAINS),
    ],
)
def test_what_needs_arrays_falls_back(fn):
    with pytest.warns(pf.FallbackWarning):
        transform = pf.Transform(fn)
        close([transform(x, 0).mean for x in (X, -2 * X)], [fn(X), fn(-2 * X)])


def test_a_fault_after_an_array_is_the_one_reported():
    with pytest.raises(ValueError, match="out of bounds"):
        pf.propagate(lambda x: (GAINS * x.tanh())[7], X, 0)


DISTRIBUTIONS = {
    "normal": lambda x: distributions.Normal(x.sin(), x.exp()),
    "independent": lambda x: distributions.Independent(distributions.Normal(x.sin(), 0.1), 1),
    "covariance": lambda x: distributions.MultivariateNormal(x.sin(), x.exp().diag_embed()),
    "factor": lambda x: distributions.MultivariateNormal(x.sin(), scale_tril=x.exp().diag_embed()),
    "log-normal": lambda x: distributions.LogNormal(x, x.sigmoid()),
    "mixture": lambda x: distributions.MixtureSameFamily(
        distributions.Categorical(logits=x), distributions.Normal(x.sin(), 1.0)
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_stands_for_its_mean(name):
    make = DISTRIBUTIONS[name]
    for fn in (make, lambda x: make(x).mean):
        assert_exact(fn, 3, lambda x: make(x).mean)
    for draw in ("sample", "rsample")[: 1 + (name != "mixture")]:
        with pytest.raises(ValueError, match="random"):
            pf.propagate(lambda x, draw=draw: getattr(make(x), draw)(), X, 0)


def test_a_distribution_in_a_model(tmp_path):
    net = nn.Linear(3, 6)
    assert_lasts(lambda x: distributions.Normal(net(x)[..., :3], net(x)[..., 3:].exp()), 3, tmp_path / "model")


def test_validation_still_refuses_a_bad_argument():
    with pytest.raises(ValueError, match="Expected parameter scale"):
        pf.propagate(lambda x: distributions.Normal(x, -x.exp()), X, 0)


@pytest.mark.parametrize("fn", [lambda x: A @ np.sin(x) * GAINS, DISTRIBUTIONS["covariance"]])
def test_they_are_not_recorded_again(fn, monkeypatch):
    function = captured(fn, 3)
    monkeypatch.delattr(probing, "Recorder")
    assert function.is_unchanged()


def test_a_fallback_inside_numpy_names_the_users_line():
    with pytest.warns(pf.FallbackWarning, match="test_constants.py, line"):
        pf.propagate(lambda x: x / np.linalg.norm(x), [1, 2], 0.01)
