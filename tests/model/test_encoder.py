"""A hidden state that starts as a function of x0, against models that are given that function's result."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.compat import UnscentedKalmanFilter
from tests.support.oracles import close

RANDOM = np.random.default_rng(0)
Z, U = RANDOM.normal(size=(6, 1)), RANDOM.normal(size=(6, 1))
X0, OTHER = np.array([0.5, -1.0]), np.array([-2.0, 0.3])


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x, u, hidden):
        out, hidden = self.lstm(torch.cat([x, u], -1)[:, None], hidden)
        return x + self.head(out[:, 0]), hidden


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 6)

    def forward(self, x):
        return self.layer(x).tanh()[None].chunk(2, -1)


@pytest.fixture
def parts():
    torch.manual_seed(0)
    return Dynamics().double(), Encoder().double()


def model(net, hidden, x0=X0):
    return pf.StateSpaceModel(pf.Recurrent(net, hidden), [[1, 0]], Q=0.01, R=0.1, x0=x0, P0=0.2)


def fixed(net, encoder, x0=X0):
    with torch.no_grad():
        return model(net, encoder(torch.tensor(x0)[None]), x0)


def online(kf):
    for u, z in zip(U, Z, strict=True):
        kf.update(z)  # before f has ever run
        kf.predict(u)
    return kf.x


@pytest.mark.parametrize("how", [{"engine": "native"}, {"engine": "torch"}, {"components": 2}])
def test_each_track_starts_from_its_own_mean(parts, how):
    for call in (pf.filter, pf.smooth):
        expected = [call(fixed(*parts, x0), Z, U, **how).mean for x0 in (X0, OTHER)]
        close(call(model(*parts, np.stack([X0, OTHER])), Z, U, **how).mean, np.stack(expected))
        close(call(model(*parts), Z, U, start=pf.Belief(OTHER, 0.2), **how).mean, expected[1])


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_an_online_filter_starts_and_restarts_there(parts, engine):
    kf = pf.KalmanFilter(model(*parts), engine=engine)
    close(online(kf), online(pf.KalmanFilter(fixed(*parts))))
    kf.belief = pf.Belief(OTHER, 0.2)
    close(online(kf), online(pf.KalmanFilter(fixed(*parts, OTHER))))


def test_a_checkpoint_keeps_a_hidden_state_that_has_only_started(parts, tmp_path):
    kf = pf.KalmanFilter(model(*parts), lag=1)
    kf.update(0.4)
    pf.save(kf, tmp_path / "kf", u=U)
    close(online(pf.load(tmp_path / "kf")), online(kf))


def test_forecasts_and_simulations_start_there(parts):
    start, expected = pf.Belief(OTHER, 0.2), fixed(*parts, OTHER)
    close(pf.forecast(model(*parts), start, u=U).mean, pf.forecast(expected, u=U).mean)
    close(pf.simulate(model(*parts), u=U, start=start, runs=2, seed=0).x, pf.simulate(expected, u=U, runs=2, seed=0).x)


@pytest.mark.parametrize("kind", ["closure", "numpy", "float32"])
def test_any_callable_serves(parts, kind):
    net, encoder = parts
    weight, bias = (tensor.detach().numpy() for tensor in encoder.parameters())
    given = {
        "closure": lambda x: encoder(x),
        "numpy": lambda x: tuple(np.split(np.tanh(np.asarray(x) @ weight.T + bias)[None], 2, -1)),
        "float32": copy.deepcopy(encoder).float(),
    }
    close(pf.filter(model(net, given[kind]), Z, U).mean, pf.filter(fixed(*parts), Z, U).mean, atol=1e-6)


def test_its_weights_are_the_models_and_stay_live(parts):
    net, encoder = parts
    built, other = model(*parts), model(Dynamics().double(), Encoder().double())
    assert any(weight is encoder.layer.weight for weight in built.parameters())
    pf.filter(other, Z, U)
    other.load_state_dict(built.state_dict())
    for each in (other, pickle.loads(pickle.dumps(other))):
        close(pf.filter(each, Z, U).mean, pf.filter(fixed(net, encoder), Z, U).mean)


def test_gradients_reach_the_encoder_and_x0_through_it(parts, engine):
    def log_likelihood(x0, bias):
        built = model(parts[0], lambda x: parts[1](x + bias), x0)
        return pf.filter(built, Z[:2], U[:2], differentiable=True, engine=engine).log_likelihood

    assert torch.autograd.gradcheck(log_likelihood, [torch.tensor(x, requires_grad=True) for x in (X0, OTHER)])


@pytest.mark.parametrize("optimiser", ["scoring", "lbfgs"])
def test_fit_learns_the_encoder(optimiser):
    gain, x0 = torch.tensor(0.0, dtype=torch.float64, requires_grad=True), np.array([[1.0], [-2.0]])
    drift = pf.Recurrent(lambda x, hidden: (x + hidden, hidden), hidden=lambda x: gain * x)
    z = x0[:, None] * (1 + 0.7 * np.arange(1, 6)[:, None])
    pf.fit(pf.StateSpaceModel(drift, 1, Q=0.01, R=0.01, x0=x0, P0=0), z, learn="f", optimiser=optimiser)
    close(gain.item(), 0.7, atol=1e-4)


def test_a_file_keeps_the_function(parts, tmp_path):
    pf.save(model(*parts), tmp_path / "once", u=U)
    pf.save(pf.load(tmp_path / "once"), tmp_path / "twice")
    loaded = pf.load(tmp_path / "twice")
    loaded.x0 = OTHER
    close(pf.filter(loaded, Z, U).mean, pf.filter(fixed(*parts, OTHER), Z, U).mean)


def test_faults_name_the_encoder(parts):
    net, encoder = parts
    with pytest.raises(ValueError, match=r"hidden= of f failed.*must return a tensor"):
        pf.filter(model(net, lambda x: None), Z, U)
    with pytest.raises(ValueError, match="result of hidden= of f"):
        pf.filter(model(net, lambda x: encoder(x.log())), Z, U)
    kf = UnscentedKalmanFilter(2, 1, 0.1, None, pf.Recurrent(lambda x, dt, hidden: (x, hidden), lambda x: x))
    with pytest.raises(ValueError, match="hidden="):
        kf.predict()
