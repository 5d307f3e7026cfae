"""A float64 filter may linearise in float32, but only where that cannot matter."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ptpe_filter as pf
from ptpe_filter.native.kernels import core
from tests.support.oracles import Stepping, mlp

pytestmark = pytest.mark.skipif(len(core.kernels()) == 1, reason="the plain build takes no shortcuts")
EXACT = pf.PTPE(shortcuts=False)


def departure(model, z, call=pf.filter):
    """The most that shortcuts move a mean, in standard deviations, or a deviation, as a share of itself."""
    quick, exact = call(model, z), call(model, z, method=EXACT)
    return max(np.max(np.abs(quick.mean - exact.mean) / exact.std), np.max(np.abs(quick.std / exact.std - 1)))


def problem(f, *, noise=0.1, x0=(0.3, -0.2), **given):
    settings = {"Q": noise**2, "R": noise**2, "P0": noise**2} | given
    model = pf.StateSpaceModel(f, [[1.0, 0]], x0=np.array(x0), **settings)
    return model, pf.simulate(model, 40, seed=0).z


def settling(net):
    return lambda x: 0.7 * x + 0.3 * net(x)


@pytest.mark.parametrize("build", [name for name in core.kernels() if name != "scalar"])
@pytest.mark.parametrize("call", [pf.filter, pf.smooth])
@pytest.mark.parametrize("kind", [nn.Tanh, nn.ReLU, nn.SiLU, nn.LSTM, nn.GRU])
def test_ordinary_models_take_them_to_no_harm(monkeypatch, build, call, kind):
    monkeypatch.setenv("PTPE_FILTER_BUILD", build)
    recurrent = kind in (nn.LSTM, nn.GRU)
    f = pf.Recurrent(Stepping(2, 20, kind)) if recurrent else settling(mlp(2, 40, 40, 2, unit=kind, gain=2))
    assert 0 < departure(*problem(f), call) < 0.01


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 999), st.sampled_from([nn.Tanh, nn.ReLU, nn.GELU]), st.floats(-9, 0), st.floats(-2, 9))
def test_they_stay_within_a_hundredth_of_a_deviation(seed, unit, log_noise, log_offset):
    torch.manual_seed(seed)
    step, offset = settling(mlp(2, 40, 40, 2, unit=unit, gain=2)), 10**log_offset
    model, z = problem(lambda x: offset + step(x - offset), noise=10**log_noise, x0=(offset + 0.3, offset))
    assert departure(model, z) < 0.01


def scaled_up(net):
    """Its units see variances that float32 cannot hold."""
    return lambda x: 0.7 * x + 0.3e13 * net(1e-13 * x)


def without_biases(net):
    for layer in net[::2]:
        layer.bias.data.zero_()
    return net


DELICATE = {
    "a narrow belief": lambda net: problem(settling(net), noise=2e-7),
    "a state without noise": lambda net: problem(settling(net), Q=np.diag([0.01, 0])),
    "a sum without noise": lambda net: problem(settling(net), Q=0.01 * np.array([[1.0, -1], [-1, 1]])),
    "tiny values inside": lambda net: problem(scaled_up(without_biases(net))),
    "huge values inside": lambda net: problem(lambda x: 0.7 * x + (net(x) + 1e7).relu() - 1e7),
    "weights beyond float32": lambda net: problem(lambda x: 0.7 * x + 1e-50 * net(1e50 * x)),
    "a jump": lambda net: problem(lambda x: settling(net)(x) + 0.1 * x.floor()),
    "a difference of large states": lambda net: problem(lambda x: x + net(x - x.flip(-1)), x0=(1e6, 1e6)),
}


@pytest.mark.parametrize("name", DELICATE)
def test_they_switch_themselves_off(name):
    assert departure(*DELICATE[name](mlp(2, 40, 40, 2, unit=nn.ReLU, gain=2))) == 0


def test_a_vague_start_is_taken_in_full_precision():
    model, z = problem(settling(mlp(2, 40, 40, 2, gain=2)))
    model.P0 = 1e12
    assert departure(model, z[:1]) == 0 < departure(model, z) < 0.01


def test_a_sampled_step_is_taken_in_full_precision():
    step = settling(mlp(2, 40, 40, 2, gain=2))
    model, z = problem(lambda x: step(x) + (3 * (3 * x).sin()).sin() ** 2, P0=4)
    assert pf.filter(model, z[:1]).sampled.all() and departure(model, z[:1]) < 1e-12


def test_rounding_does_not_build_up_in_a_state_that_is_never_read():
    net = mlp(2, 40, 40, 2, gain=2)
    model = pf.StateSpaceModel(lambda x: x + 2e-5 * net(x / 50), [[1.0, 0]], Q=1e-4, R=1, x0=[0, 40], P0=1e-4)
    assert departure(model, np.zeros((20_000, 1))) < 0.01


@pytest.mark.parametrize(("option", "keeps"), [({}, False), ({"gate": 0.99}, True), ({"components": 2}, True)])
def test_a_gate_or_a_mixture_keeps_every_order(option, keeps):
    model = pf.StateSpaceModel(np.eye(6), mlp(6, 300, 6, gain=3), Q=1e-3, R=0.1, x0=np.zeros(6), P0=0.03)
    z = pf.simulate(model, 1, seed=0).z
    assert (departure(model, z, functools.partial(pf.filter, **option)) < 1e-5) == keeps


def test_fitting_takes_none():
    f = settling(mlp(2, 40, 40, 2, gain=2))
    quick, exact = (pf.fit(*problem(f), learn="R", method=method) for method in ("ptpe", EXACT))
    assert np.array_equal(quick, exact)


def test_a_checkpoint_keeps_the_choice(tmp_path):
    model, z = problem(settling(mlp(2, 40, 40, 2, gain=2)))
    pf.save(pf.KalmanFilter(model, method=EXACT), tmp_path / "filter.safetensors")
    kf = pf.load(tmp_path / "filter.safetensors")
    kf.predict(), kf.update(z[0])
    assert np.array_equal(kf.x, pf.filter(model, z[:1], method=EXACT).mean[0])


@pytest.mark.parametrize("spread", np.geomspace(0.003, 0.5, 8))
@pytest.mark.parametrize("is_aligned", [False, True])
def test_high_orders_are_left_out_only_where_the_noise_hides_them(spread, is_aligned):
    """With one direction and weights of one sign, the units' residuals add up to far more than they do alone."""
    net = mlp(6, 300, 6, gain=3)
    if is_aligned:
        net[0].weight.data[:], net[0].bias.data[:], net[2].weight.data[:] = 1, 0, 1 / 300
    model = pf.StateSpaceModel(net, np.eye(6), Q=1e-3, R=1, x0=np.zeros(6), P0=spread**2)
    quick, exact = (pf.filter(model, np.full((1, 6), np.nan), method=method).cov[0] for method in ("ptpe", EXACT))
    assert np.linalg.norm(quick - exact, 2) < 0.025 * 1e-3
