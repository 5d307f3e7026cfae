"""Whole functions through `propagate` and `Transform`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import ptpe_filter as pf
from tests.support.oracles import close, divergence, mlp, normal_points, random_cov, sampled


def test_a_linear_map_is_exact_for_every_method(method, engine):
    layer, mean, cov = nn.Linear(3, 2).double(), np.random.randn(3), random_cov(3)
    weight, out = layer.weight.detach().numpy(), pf.propagate(layer, mean, cov, method=method, engine=engine)
    close(out.mean, layer(torch.tensor(mean)))
    close(out.cov, weight @ cov @ weight.T)
    close(out.cross_cov, cov @ weight.T)
    close(out.jacobian, weight)
    assert not out.residual_cov.any() and out.input_jacobian is None


def test_quadratics_are_exact(engine):
    A, B, mean, cov = *np.random.randn(2, 3, 4), np.random.randn(4), random_cov(4)
    forms = [(np.outer(a, b) + np.outer(b, a)) / 2 for a, b in zip(A, B, strict=True)]
    out = pf.propagate(lambda x: (torch.tensor(A) @ x) * (torch.tensor(B) @ x), mean, cov, engine=engine)
    close(out.mean, [mean @ S @ mean + np.trace(S @ cov) for S in forms])
    close(out.cov, [[4 * mean @ S @ cov @ T @ mean + 2 * np.trace(S @ cov @ T @ cov) for T in forms] for S in forms])


@pytest.mark.parametrize("unit", [nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU])
def test_one_hidden_layer_matches_sampling(unit, engine):
    net, mean, cov = mlp(3, 40, 3, unit=unit, gain=2), np.random.randn(3), random_cov(3, 0.6)
    truth, out = sampled(net, mean, cov, 2**16), pf.propagate(net, mean, cov, engine=engine)
    close(out.mean, truth[0], 0, 3e-4)
    close(out.cross_cov, truth[2], 0, 3e-4)
    assert divergence(truth, out.mean, out.cov) < (1e-2 if unit is nn.ReLU else 5e-4)  # a kink has a long tail


def test_two_hidden_layers_beat_sigma_points_and_the_jacobian():
    net, found = mlp(4, 48, 48, 4, gain=3), {"ptpe": [], "ukf": [], "ekf": []}
    transforms = {method: pf.Transform(net, method) for method in found}
    for _ in range(9):
        mean, cov = np.random.randn(4), random_cov(4, 0.25)
        truth = sampled(net, mean, cov, 2**13)
        for method, transform in transforms.items():
            out = transform(mean, cov)
            found[method].append(divergence(truth, out.mean, out.cov))
    assert 4 * np.median(found["ptpe"]) < np.median(found["ukf"]) < np.median(found["ekf"])


@pytest.mark.parametrize("settings", [(1, 2, 0), (1e-3, 2, 0), (0.5, 2, 1), (1, 0, 0)])
def test_sigma_points_match_the_textbook_sums(settings, engine):
    (alpha, beta, kappa), net, mean, cov = settings, mlp(3, 8, 2, gain=3), np.random.randn(3), random_cov(3)
    spread = alpha**2 * (3 + kappa)
    offsets = np.concatenate([np.zeros((1, 3)), *(sign * np.linalg.cholesky(spread * cov).T for sign in (1, -1))])
    weights = np.array([1 - 3 / spread] + [0.5 / spread] * 6)
    y = net(torch.tensor(mean + offsets)).detach().numpy()
    centred, cov_weights = y - weights @ y, weights + np.eye(7)[0] * (1 - alpha**2 + beta)
    out = pf.propagate(net, mean, cov, method=pf.UKF(alpha=alpha, beta=beta, kappa=kappa), engine=engine)
    close(out.mean, weights @ y, atol=1e-8)
    close(out.cov, cov_weights * centred.T @ centred, atol=1e-8)
    close(out.cross_cov, cov_weights * offsets.T @ centred)


def test_the_ekf_and_monte_carlo_are_what_they_say(engine):
    net, mean, cov = mlp(3, 8, 2, gain=3), np.random.randn(3), random_cov(3)
    ekf = pf.propagate(net, mean, cov, method="ekf", engine=engine)
    close(ekf.jacobian, torch.autograd.functional.jacobian(net, torch.tensor(mean)))
    assert not ekf.residual_cov.any()
    out = pf.propagate(net, mean, cov, method=pf.MonteCarlo(samples=8192, seed=3), engine=engine)
    for got, want in zip((out.mean, out.cov, out.cross_cov), sampled(net, mean, cov), strict=True):
        close(got, want, 0, 3e-3)


def test_a_singular_belief_keeps_the_gain_of_what_is_known(method, engine):
    out = pf.propagate(lambda x: torch.sin(x[:1]) + 3 * x[1:], [0.0, 1.0], [1e-6, 0], method=method, engine=engine)
    close(out.jacobian, [[1, 3]], 1e-5)


def test_the_input_gain_is_the_mean_slope(method, engine):
    net, mean, cov, u = mlp(4, 24, 2, gain=2), np.random.randn(2), random_cov(2, 0.4), np.array([0.3, 0.0])

    def f(x, u, dt):
        return x + dt * net(torch.cat([x, u], -1))

    points = mean if method == "ekf" else mean + normal_points(2) @ np.linalg.cholesky(cov).T
    points = torch.tensor(np.atleast_2d(points))
    truth = torch.autograd.functional.jacobian(
        lambda known: f(points, known[:2].expand(len(points), 2), known[2]).mean(0), torch.tensor([*u, 0.5])
    )
    out = pf.propagate(f, mean, cov, u, 0.5, method=method, engine=engine)
    close(out.input_jacobian, truth, 0, 1e-2 if method in ("ukf", "ckf") else 3e-4)


def test_the_input_gain_passes_through_operations_left_to_pytorch(engine):
    def f(x, u):
        return x * torch.lgamma(u) + torch.where(u > 0, u.sqrt(), -u)

    out = pf.propagate(f, [2.0], 1, [[4.0], [-0.5]], engine=engine)
    slopes = 2 * torch.digamma(torch.tensor([4.0, -0.5], dtype=torch.float64)) + torch.tensor([0.25, -1])
    close(out.input_jacobian, slopes[:, None, None], 1e-6)


def test_values_without_slope_stay_uncertain(engine):
    closed = {"method": pf.PTPE(check=False), "engine": engine}
    close(pf.propagate(lambda x: 0.5 * x * x * x, [0.0], 1, **closed).cov, [[15 / 4]])
    close(pf.propagate(lambda x: x[:1] ** 2 * x[1:] ** 2, [0.0, 0], 1, **closed).cov, [[8]])
    close(pf.propagate(lambda x: torch.sigmoid(10 * (x * x - 1)), [0.0], 1, **closed).cov, [[0.19]], 0, 0.04)


@pytest.mark.parametrize("spread", [0.1, 1, 30])
def test_softmax_stays_a_distribution_under_wide_beliefs(spread, engine):
    mean, cov = np.random.randn(5), random_cov(5, spread)
    out = pf.propagate(nn.Softmax(-1), mean, cov, engine=engine)
    close(out.mean.sum(), 1.0)
    close(out.cov.sum(0), np.zeros(5))
    assert divergence(sampled(nn.Softmax(-1), mean, cov), out.mean, out.cov) < 0.15


def test_layer_norm_adds_no_noise_outside_the_span_of_its_input(engine):
    net, mean, cov = nn.Sequential(nn.Linear(3, 32), nn.LayerNorm(32)).double(), np.ones(3), random_cov(3, 0.2)
    out = pf.propagate(net, mean, cov, engine=engine)
    assert np.linalg.matrix_rank(out.cov, 1e-10) == 4  # three directions, and the mean's
    close(out.cov, sampled(net, mean, cov)[1], 0, 0.1 * out.cov.max())


def test_a_bearing_tends_to_a_uniform_angle_at_the_origin(engine):
    transform = pf.Transform(lambda p: torch.atan2(p[..., 1:], p[..., :1]), engine=engine)
    for distance in (0, 0.5, 1, 2, 4, 10):
        points = normal_points(2) + np.array([distance, 0])
        close(transform([0, -distance], 1).cov, [[np.mean(np.arctan2(*points.T[::-1]) ** 2)]], 0.5)
    close(transform([-3, 1e-9], 1e-4).cov, [[1e-4 / 9]], 1e-3)  # on the cut
    close(transform([0, 0], 0).mean, [0])


def test_leading_axes_broadcast(method, engine):
    net = mlp(3, 6, 2)
    transform = pf.Transform(lambda x, u: net(torch.cat([x, u], -1)), method, engine)
    mean, cov, u = np.random.randn(4, 1, 2), np.stack([random_cov(2) for _ in range(3)]), np.random.randn(3, 1)
    out = transform(mean, cov, u)
    assert out.cross_cov.shape == (4, 3, 2, 2)
    close(out.cov[2, 1], transform(mean[2, 0], cov[1], u[1]).cov)


def test_results_follow_the_type_of_the_mean():
    net = mlp(2, 4, 2).float()
    assert pf.propagate(net, [1, 2], 1).mean.dtype == np.float64
    out = pf.propagate(net, torch.ones(2), np.eye(2))
    assert out.cov.dtype == torch.float32 and out.cov.requires_grad
    with torch.inference_mode():
        close(pf.propagate(net, torch.ones(2), 1).cov, out.cov, 1e-4, 1e-6)


def test_gradients_reach_weights_and_closures(engine):
    net, scale = mlp(2, 5, 5, 2), torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    transform, mean = (
        pf.Transform(lambda x: scale.exp() * net(x) * x, engine=engine),
        torch.ones(2, dtype=torch.float64),
    )
    assert torch.autograd.gradcheck(lambda *_: transform(mean, 0.3).cov, (scale, net[0].weight), fast_mode=True)


def test_a_transform_can_be_copied():
    transform = pf.Transform(mlp(2, 4, 2))
    expected = transform([1, 2], 1).cov
    for twin in (copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))):
        close(twin([1, 2], 1).cov, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pf.propagate(torch.tanh, [1, np.nan], 1), "mean must be finite"),
        (lambda: pf.propagate(torch.tanh, [1, 2], [1, 2, 3]), r"cov must .* \(2,\) .* got \(3,\)"),
        (lambda: pf.propagate(torch.tanh, [1, 2], [[1, 2], [2, 1]]), "cov must be positive semi-definite"),
        (lambda: pf.propagate(torch.tanh, np.ones((3, 1)), np.ones((2, 1, 1))), "must broadcast"),
        (lambda: pf.propagate(torch.tanh, ["a"], 1), "mean must be a regular array"),
        (lambda: pf.propagate(torch.tanh, torch.ones(1).half(), 1), "float32 or float64"),
        (lambda: pf.propagate(torch.tanh, [1], 1, method="pf"), "method must be one of"),
        (lambda: pf.propagate(torch.tanh, [1], 1, engine="gpu"), "engine must be"),
        (lambda: pf.propagate(torch.tanh, [1], 1, method=pf.UKF(kappa=-1)), "negative variances"),
        (lambda: pf.propagate(torch.tanh, np.ones(9), 1, method=pf.MonteCarlo(samples=8)), "at least twice"),
        (lambda: pf.PTPE(order=0), "order must be from 1"),
        (lambda: pf.propagate(np.eye(2), [1, 2], 1), "fn must be"),
        (lambda: pf.propagate(nn.Linear(3, 1), [1, 2], 1), r"fn failed on an input of shape \(2,\).*shapes cannot"),
        (lambda: pf.propagate(torch.log, [[1.0], [-9.0]], 1), "NaN.*entry 1"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


@pytest.mark.parametrize("var", [0.01, 1, 9])
def test_an_exponential_of_minus_a_square_stays_bounded(var, engine):
    centres, mean = torch.randn(6, 2, dtype=torch.float64), np.array([0.2, 0])

    def basis(x):
        return torch.exp(-((x[..., None, :] - centres) ** 2).sum(-1) / torch.tensor(2.0))

    out, truth = pf.propagate(basis, mean, var, engine=engine), sampled(basis, mean, var * np.eye(2))
    close(out.mean, truth[0], 0, 0.1 * min(1, var**0.5))
    close(np.diag(out.cov) ** 0.5, np.diag(truth[1]) ** 0.5, 0, 0.2 * min(1, var**0.5))


def test_an_exponential_follows_a_weight_that_changes_sign(engine):
    scale = torch.tensor(-1.0)
    transform = pf.Transform(lambda x: torch.exp(scale * x * x), engine=engine)
    close(transform([2.0], 0).mean, [np.exp(-4)])
    scale.neg_()
    close(transform([2.0], 0).mean, [np.exp(4)])


def test_spelled_out_activations_are_single_units():
    spelled = pf.propagate(lambda x: 1 / (1 + torch.exp(-x)) + torch.log(torch.exp(2 * x) + 1), [0.5], 9)
    close(spelled.cov, pf.propagate(lambda x: x.sigmoid() + nn.functional.softplus(2 * x), [0.5], 9).cov)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3)])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.tensor, lambda x: torch.tensor(x).float()])
def test_a_repeated_transform_gives_what_the_first_call_gave(shape, convert, method):
    net = mlp(3, 5, 2).requires_grad_(False)

    def fn(x, u, dt):
        return dt * net(torch.cat([x, u], -1))

    transform = pf.Transform(fn, method)
    for cov in (
        random_cov(2),
        np.array([0.3, 0]),
        np.array(0.2),
        np.broadcast_to(random_cov(2), (*shape, 2, 2)).copy(),
    ):
        given = [convert(x) for x in (np.random.randn(*shape, 2), cov, np.random.randn(*shape, 1))]
        net[0].bias += 0.1
        first, again = (transform(*given, 0.5) for _ in range(2))
        for field, value in vars(pf.propagate(fn, *given, 0.5, method=method, engine="torch")).items():
            assert type(getattr(again, field)) is type(value)
            close(getattr(again, field), getattr(first, field), 0, 0)
            close(getattr(again, field), value, *((1e-6, 1e-8) if value.itemsize == 8 else (0.02, 2e-3)))


def test_a_repeated_transform_still_refuses_bad_input_and_follows_autograd():
    transform, mean = pf.Transform(lambda x, u: x.tanh() * u.sqrt()), torch.zeros(2, dtype=torch.float64)
    for _ in range(2):
        transform(mean, 1.0, [4.0])
    for cov, u, words in (
        ([[1, 2], [2, 1]], [4.0], "positive semi-definite"),
        (1.0, [np.nan], "finite"),
        (1.0, [-1.0], "NaN"),
    ):
        with pytest.raises(ValueError, match=words):
            transform(mean, cov, u)
    close(torch.autograd.grad(transform(mean.requires_grad_(), 0.0, [4.0]).mean.sum(), mean)[0], [2, 2])
