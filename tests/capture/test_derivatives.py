"""Functions that take derivatives themselves, as Hamiltonian and Lagrangian networks do, are captured."""

import importlib
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, functional

import ptpe_filter as pf
from tests.support.captures import assert_exact, assert_lasts, captured, model_of
from tests.support.oracles import close, mlp, sampled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # forward mode loads TorchScript

X = np.array([0.3, -0.4])


def gradient(energy, x, create_graph=True):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy(x).sum(), x, create_graph=create_graph)[0]


def hessian(energy, x):
    return functional.hessian(lambda z: energy(z).sum(), x.flatten()).flatten()


def flow(energy, x):
    by_q, by_p = gradient(energy, x).unbind(-1)
    return torch.stack([by_p, -by_q], -1)


UNITS = [
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.SiLU, nn.GELU, nn.ELU, nn.SELU, nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Mish),
    *(nn.LogSigmoid, nn.Hardtanh, nn.Hardswish, partial(nn.LayerNorm, 4), partial(nn.Softmax, -1)),
    *(partial(nn.LogSoftmax, -1), partial(nn.Softplus, 3), partial(nn.GELU, "tanh"), partial(nn.ELU, 0.5, True)),
    lambda: pf.elementwise(nn.Tanh()),
]


@pytest.mark.parametrize("unit", UNITS)
def test_first_and_second_derivatives_of_each_unit(unit):
    energy = nn.Sequential(mlp(2, 4, 1, unit=unit, gain=3), nn.Softplus())
    assert_exact(lambda x: torch.cat([gradient(energy, x, False).flatten(), hessian(energy, x)]), 2)


def by_backward(energy, x):
    x = x.clone().requires_grad_()
    energy(x).sum().backward()
    return x.grad


def by_setting_the_flag(energy, x):
    x.requires_grad = True
    return torch.autograd.grad(energy(x), x, torch.ones(len(x), 1).to(x))[0]


def by_dual_numbers(energy, x):
    with forward_ad.dual_level():
        slopes = [
            forward_ad.unpack_dual(energy(forward_ad.make_dual(x, d.expand_as(x).clone()))) for d in torch.eye(2).to(x)
        ]
    return torch.cat([slope.tangent for slope in slopes], -1)


def forgiving(energy, x):
    try:
        return gradient(energy, x)
    except Exception:
        return torch.zeros_like(x)


def by_a_hook(energy, x):
    found = [torch.zeros_like(x)]
    with torch.enable_grad(), suppress(RuntimeError):
        z = x.clone().requires_grad_() * 1
        z.register_hook(found.append)
        energy(z).sum().backward()
    return found[-1]


def if_it_has_a_graph(energy, x):
    y = energy(x := x.clone().requires_grad_()).sum()
    return torch.zeros_like(x) if y.grad_fn is None else torch.autograd.grad(y, x)[0]


GRADIENTS = {
    "hook": by_a_hook,
    "if it has a graph": if_it_has_a_graph,
    "grad": gradient,
    "backward": by_backward,
    "flag": by_setting_the_flag,
    "dual": by_dual_numbers,
    "forgiving": forgiving,
    "expects a tracked input": lambda energy, x: torch.autograd.grad(energy(x).sum(), x, create_graph=True)[0],
    "jacobian": functional.jacobian,
    "vectorised jacobian": partial(functional.jacobian, vectorize=True),
    "vmap of grad": lambda energy, x: func.vmap(func.grad(lambda z: energy(z)[0]))(x),
    "jacrev": lambda energy, x: func.jacrev(energy)(x),
    "jacfwd": lambda energy, x: func.jacfwd(energy)(x),
}


@pytest.mark.parametrize("way", GRADIENTS)
def test_each_way_to_a_gradient(way):
    energy = mlp(2, 4, 4, 1, unit=nn.Softplus, gain=2)
    assert_exact(partial(GRADIENTS[way], energy), 2, partial(gradient, energy))
    assert all(weight.grad is None for weight in energy.parameters())


@pytest.mark.parametrize(
    "way",
    [
        func.hessian,
        lambda scalar: func.jacrev(func.grad(scalar)),
        lambda scalar: func.jacfwd(func.jacfwd(scalar)),
        lambda scalar: partial(functional.hessian, scalar, vectorize=True, create_graph=True),
    ],
)
def test_each_way_to_a_hessian(way):
    net = mlp(2, 4, 4, 1, unit=nn.SiLU, gain=2)

    def lagrangian(x):
        return net(x)[0] + x[0].cos() * x[1] ** 2

    assert_exact(lambda x: way(lagrangian)(x.flatten()), 2, lambda x: hessian(lagrangian, x))


@pytest.mark.parametrize(
    "energy",
    [
        lambda x: x[..., [0, 2, 2]].sin() * x[..., 1:2],
        lambda x: x.index_select(-1, torch.tensor([1, 1])).exp() / (2 + x[..., 0, None].cos()),
        lambda x: x.gather(-1, torch.tensor([2, 0, 2]).expand_as(x)).cos() * x.abs(),
        lambda x: (x[..., None] * x[..., None, :]).diagonal(1, -2, -1).square(),
        lambda x: x * x.detach().sin(),
    ],
)
def test_an_energy_written_by_hand(energy):
    assert_exact(partial(gradient, energy), 3)


@pytest.mark.parametrize("unit", [nn.Tanh, nn.Sigmoid, nn.Softplus, nn.SiLU, nn.GELU, nn.ELU])
def test_a_slope_is_one_unit_with_true_moments(unit):
    f = partial(gradient, mlp(2, 8, 1, unit=unit, gain=2))
    program, out = captured(f, 2).program, pf.propagate(f, X, 0.25)
    assert (program.unit_count, program.product_count) == (8, 0)
    mean, cov, _ = sampled(f, X, 0.25 * np.eye(2))
    close(out.mean, mean, 0, 0.01 * np.sqrt(cov.max()))
    close(out.cov, cov, 0, 0.02 * cov.max())


def test_a_repeated_pass_adds_no_units():
    energy = mlp(2, 4, 4, 1, unit=nn.Softplus)
    once, twice = (captured(lambda x, n=n: sum(gradient(energy, x) for _ in range(n)), 2).program for n in (1, 2))
    assert once.unit_count == twice.unit_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_hamiltonian_network_in_continuous_time(dtype, tmp_path):
    f = pf.Continuous(partial(flow, mlp(2, 4, 1, gain=2).to(dtype)))
    model = model_of(f, 2)
    expected = f(model.x0.to(dtype)[None], dt=0.3)
    close(pf.filter(model, [[np.nan]], dt=0.3, method="ekf").mean, expected, 1e-5)
    assert_lasts(f, 2, tmp_path / "model", dt=0.3)


def test_weights_stay_live_and_get_gradients():
    energy = mlp(2, 4, 4, 1, gain=2)
    transform, weight = pf.Transform(partial(gradient, energy, create_graph=False)), energy[0].weight
    transform(X, 0)
    weight.data.mul_(2)
    found, expected = transform(torch.tensor(X), 0).mean, gradient(energy, torch.tensor(X))
    close(found, expected)
    close(*(torch.autograd.grad(y.sum(), weight)[0] for y in (found, expected)), 1e-5, 1e-7)


def test_a_changed_attribute_is_seen_even_if_it_starts_a_derivative():
    settings = {"differentiates": False, "gain": 1.0}

    def f(x):
        return func.grad(lambda z: settings["gain"] * z.sin().sum())(x) if settings["differentiates"] else 0 * x

    for key, value in (("differentiates", True), ("gain", 2.0)):
        function = captured(f, 2)
        assert function.is_unchanged()
        settings[key] = value
        assert not function.is_unchanged()


def test_a_derivative_without_a_rule_falls_back():
    f = partial(gradient, lambda x: torch.fft.fft(x).abs() ** 2)
    with pytest.warns(pf.FallbackWarning, match="fft"):
        close(pf.propagate(f, X, 0.1).mean, 4 * X)


def test_an_operation_that_only_the_compiler_takes_apart_does_not_crash():
    importlib.import_module("torch._decomp")  # as the first step of an optimiser does
    with pytest.warns(pf.FallbackWarning, match="upsample"):
        out = pf.propagate(lambda x: nn.functional.interpolate(x[:, None], scale_factor=2)[:, 0], X, 0.1)
    close(out.mean, X.repeat(2))


@pytest.mark.parametrize(
    "layer", [partial(nn.Conv1d, 2, 3, 1), partial(nn.BatchNorm1d, 2), partial(nn.LSTM, 1, 3, batch_first=True)]
)
def test_asking_for_gradients_without_taking_any_changes_nothing(layer):
    net = layer().eval()
    plain, asking = (captured(lambda x, on=on: net(x.requires_grad_(on)[..., None]), 2) for on in (False, True))
    assert asking.program == plain.program and asking.is_unchanged()
