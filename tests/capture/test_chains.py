"""A chain of operations on one value has the moments of one unit, and keeps its own values, slopes and weights."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import atan, cos, exp, nn, sigmoid, sin, tanh

import ptpe_filter as pf
from tests.support.oracles import close


def drag(v):
    return -0.3 * v * v.abs()


def sinc(w):
    return 10 * sin(w) / w


# For each: the function, a belief's mean and deviation, and the places where it bends sharply.
CHAINS = {
    "drag": (drag, 0.2, 1, [0]),
    "cancelled pole": (sinc, 1e-3, 0.5, [0]),
    "cancelled pole, shifted": (lambda w: (1 - cos(w - 3.3)) / (w - 3.3), 3, 2, [3.3]),
    "cancelled pole, fast": (lambda t: sin(3000 * t) / t, 1.3e-4, 1e-3, [0]),
    "logistic": (lambda x: x.exp() / (1 + x.exp()), 0.5, 2.5, []),
    "ratio of exponentials": (lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)), 0.5, 2.5, []),
    "saturation": (lambda x: x * x / (1 + x * x), 0.5, 3, []),
    "bounded exponent": (lambda v: exp(3 * tanh(v)), 0.2, 3, []),
    "gate on a square": (lambda x: sigmoid(10 * (x * x - 1)), 0, 1, []),
    "tyre": (lambda s: sin(1.9 * atan(10 * s - 0.97 * (10 * s - atan(10 * s)))), 0.06, 0.12, []),
    "Horner": (lambda s: ((2 * s - 1) * s + 3) * s + 1, 0.5, 2, []),
    "contact": (lambda x: torch.where(x < 0, -100 * x, 0.0), 0.02, 0.02, [0]),
    "jump": (lambda x: torch.where(x < 0.3, 1 - 4 * x, x * x), 0.02, 0.5, [0.3]),
    "interpolation": (lambda x: 5 * x.clamp(0, 0.1) + 0.7 * x.clamp(0.1, 1), 0.15, 0.3, [0, 0.1, 1]),
    "swish": (lambda x: x * sigmoid(x), 0.3, 3, []),
    "narrow bump": (lambda x: x * exp(-(((x - 3.3) / 1e-3) ** 2)), 3.3, 1e-2, [3.3]),
    "maximum": (lambda x: torch.maximum(x * x, x), 0.3, 1, [0, 1]),
}


def exact_moments(function, mean, s, bends):
    cuts = np.union1d(np.linspace(-9, 9, 181), np.clip((np.array(bends) - mean) / s, -9, 9))

    def average(of):
        def integrand(share):
            xi = cuts[:-1, None] + np.diff(cuts)[:, None] * share
            return np.diff(cuts) @ (of(function(torch.tensor(mean + s * xi)).numpy(), xi) * stats.norm.pdf(xi))

        return integrate.fixed_quad(integrand, 0, 1, n=20)[0]

    centre = average(lambda y, _: y)
    return centre, average(lambda y, xi: y * xi) / s, average(lambda y, _: (y - centre) ** 2)


def captured(function, size=1):
    model = pf.StateSpaceModel(function, np.eye(size), Q=1, R=1, x0=np.full(size, 0.3), P0=1)
    return next(line for line in pf.summary(model).splitlines() if "captured" in line)


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_has_exact_moments(name, engine):
    function, mean, s, bends = CHAINS[name]
    centre, gain, var = exact_moments(function, mean, s, bends)
    transform = pf.Transform(function, engine=engine)
    for dtype, tolerance in ((torch.float64, 1e-6), (torch.float32, 1e-3)):
        out = transform(torch.tensor([mean], dtype=dtype), s * s)
        close(out.mean, [centre], 0, tolerance * var**0.5)
        close(out.jacobian, [[gain]], 0, tolerance * var**0.5 / s)
        close(out.cov, [[var]], tolerance, 0)


@pytest.mark.parametrize("name", ["drag", "cancelled pole", "saturation", "tyre", "jump", "Horner"])
def test_values_and_slopes_stay_the_functions_own_at_any_distance(name, engine):
    function, z = CHAINS[name][0], torch.tensor([1e-3, -0.7, 2, 123.4, -5e4, 3e9], dtype=torch.float64)
    slope = torch.autograd.functional.jacobian(function, z)
    for method, variance in (("ekf", 1), ("ptpe", 0)):
        out = pf.propagate(function, z, variance, method=method, engine=engine)
        close(out.mean, function(z), 1e-12, 0)
        close(out.jacobian, slope, 1e-7, 1e-15)


def test_beyond_its_table_a_chain_runs_step_by_step(engine):
    out = pf.propagate(sinc, [[0.1], [5000.0]], 0.01, engine=engine)
    close(out.mean[:, 0], [exact_moments(sinc, mean, 0.1, [])[0] for mean in (0.1, 5000)], 1e-6)
    assert np.isfinite(pf.propagate(sinc, [3e4], 1e6, engine=engine).cov).all()


def test_the_root_may_be_any_value_and_chains_stay_correlated(engine):
    def function(x):
        return torch.stack([drag(x[0] - 2 * x[1]), 3 * drag(x[0] - 2 * x[1]), x[1]])

    out = pf.propagate(function, [0.4, 0.1], [[0.2, 0], [0, 0.2]], engine=engine)
    _, gain, var = exact_moments(drag, 0.2, 1, [0])
    close(out.cov[0], [var, 3 * var, -0.4 * gain], 1e-6)


def test_each_element_may_have_numbers_of_its_own(engine):
    rates = torch.tensor([0.5, 2.0, 0.5]).double()
    out = pf.propagate(lambda v: exp(rates * tanh(v)), [0.1, 0.2, 0.3], 4.0, engine=engine)
    cases = zip(rates.tolist(), [0.1, 0.2, 0.3], strict=True)
    close(np.diag(out.cov), [exact_moments(lambda v, r=r: exp(r * tanh(v)), m, 2, [])[2] for r, m in cases], 1e-7)


@pytest.mark.parametrize(
    "function", [lambda x: x / (1 + x), lambda x: x * x.log(), torch.tan, lambda x: x - x**3 + x**5]
)
def test_true_poles_and_exact_sums_are_left_alone(function):
    assert "table" not in captured(function)


def test_an_angle_keeps_its_bearing(engine):
    out = pf.propagate(lambda a: torch.atan2(sin(a), cos(a)), [3.1], 0.01, engine=engine)
    close(out.jacobian, [[1]], 0.02)


def test_a_wide_layer_gets_a_closed_form_but_never_a_table():
    assert captured(lambda x: x * sigmoid(x), 256).endswith("maps, 256 silu")
    assert "table" not in captured(drag, 256)
    assert "3 table" in captured(drag, 3)


def test_a_near_miss_is_not_taken_for_a_closed_form():
    assert "silu" not in captured(lambda x: x * sigmoid(x + exp(-(((x - 3.3) / 1e-3) ** 2))))


def test_a_tensor_inside_a_chain_stays_live_and_gets_gradients_once_it_wants_them(engine):
    rate, mean = torch.tensor([3.0]).double(), torch.tensor([0.2]).double()

    def function(v):
        return exp(rate * tanh(v))

    transform = pf.Transform(function, engine=engine)
    for _ in range(2):
        close(transform(mean, 4.0).cov, [[exact_moments(function, 0.2, 2, [])[2]]], 1e-7)
        rate.sub_(1)
    if engine == "torch":
        rate.requires_grad_()
        transform(mean, 1e-10).mean.backward()
        close(rate.grad, tanh(mean) * exp(tanh(mean)), 1e-6)


def test_a_registered_module_inside_a_chain_stays_live(engine):
    slope = pf.elementwise(nn.PReLU().double())
    transform = pf.Transform(lambda x: tanh(slope(x)), engine=engine)
    for leak in (0.25, 0.5):
        slope.weight.data.fill_(leak)
        close(transform([-1.0], 1e-10).mean, [np.tanh(-leak)], 1e-8)


def test_gradients_pass_through_a_chain_with_its_pole_at_the_mean(engine):
    transform = pf.Transform(sinc, engine=engine)
    mean = torch.tensor([[0.0], [0.7]], dtype=torch.float64, requires_grad=True)
    s = torch.tensor([[[0.3]], [[1.5]]], dtype=torch.float64, requires_grad=True)

    def moments(mean, s):
        out = transform(mean, s * s)
        return out.mean.sum() + out.cov.sum() + out.jacobian.sum()

    assert torch.autograd.gradcheck(moments, (mean, s))


def test_a_loaded_model_gives_the_same_results_whether_its_chains_were_fused_or_not(tmp_path, engine):
    rate = nn.Parameter(torch.tensor(0.5).double())

    def f(x):
        return torch.stack([x[0] + 0.1 * drag(x[0]), exp(rate * tanh(x[1])) + 0.01 * sinc(x[0])])

    model, z = pf.StateSpaceModel(f, np.eye(2), Q=0.3, R=1, x0=[0.1, 0.2], P0=1), np.cos(np.arange(20.0)).reshape(10, 2)
    pf.save(model, tmp_path / "model.safetensors")
    found, expected = (pf.filter(m, z, engine=engine) for m in (pf.load(tmp_path / "model.safetensors"), model))
    close(found.mean, expected.mean, 1e-12, 1e-12)
    close(found.cov, expected.cov, 1e-12, 1e-12)
