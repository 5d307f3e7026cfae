"""Variational networks, against sampled weights and exact Bayesian regression."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import invgamma, multivariate_normal

import ptpe_filter as pf
from ptpe_filter.variational import Network, train
from ptpe_filter.variational.layers import ACTIVATIONS


def doubtful(inputs=2, outputs=2, *, std=0.25, **options):
    """A network whose weights are far from certain, with scales that are not 1."""
    net = Network(inputs, outputs, **options).double()
    with torch.no_grad():
        net.layers[-1].weight *= 10
        for layer in net.layers:
            layer.weight_log_std.copy_(
                (std * (0.5 + torch.rand_like(layer.weight)) / layer.weight.shape[1] ** 0.5).log()
            )
            layer.bias_log_std.fill_(np.log(std / 2))
        net.centre += 0.3
        net.spread *= 1.5
        net.y_centre -= 0.2
        net.y_spread *= torch.linspace(0.5, 2, outputs)
    return net


@torch.no_grad()
def draw(net, features, count):
    """The mean and the noise's variance (count, rows, outputs) of sampled networks. `features` may have that axis."""
    h = ((features - net.centre) / net.spread).expand(count, -1, -1).float()
    for i, layer in enumerate(net.layers):
        weight = layer.weight.float() + layer.weight_log_std.exp().float() * torch.randn(count, *layer.weight.shape)
        bias = layer.bias.float() + layer.bias_log_std.exp().float() * torch.randn(count, 1, len(layer.bias))
        h = (getattr(torch.nn.functional, net.activation)(h) if i else h) @ weight.mT + bias
    mean = net.y_centre + net.y_spread * h[..., : net.outputs]
    level = h[..., net.outputs :] if net.log_variance is None else net.log_variance
    return mean + (features[..., : net.inputs] if net.residual else 0), level.exp() * net.y_spread**2


def assert_moments(mean, cov, samples, tolerance):
    """In units of the samples' standard deviations."""
    truth, std = samples.T.cov(), samples.std(0)
    assert ((torch.as_tensor(mean) - samples.mean(0)) / std).abs().max() < tolerance
    assert ((torch.as_tensor(cov) - truth) / torch.outer(std, std)).abs().max() < tolerance


@pytest.mark.parametrize("hidden", [(8,), (12, 10)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_moments_match_sampled_weights(activation, hidden):
    net, x = doubtful(hidden=hidden, activation=activation, std=0.6), torch.tensor([[0.1, 0.5], [3.0, -2.0]]).double()
    samples = draw(net, x, 20_000)[0]
    for row in range(2):
        assert_moments(net(x)[row], net.doubt(x)[row], samples[:, row], 0.04 if len(hidden) == 1 else 0.08)


def test_correlated_units_match_sampling():
    """One uncertain input feeds ReLUs of both signs, so their linear parts cancel and the higher orders are all."""
    net = doubtful(1, 1, hidden=(1, 2), activation="leaky_relu", std=1e-4)
    with torch.no_grad():
        first, second, last = net.layers
        first.weight.zero_(), first.bias.fill_(10), first.bias_log_std.zero_()
        second.weight.copy_(torch.tensor([[1.0], [-1.0]])), second.bias.copy_(torch.tensor([-10.0, 10.0]))
        last.weight.fill_(1)
    assert net.doubt([0.0]).item() == pytest.approx((0.5 * 0.99) ** 2 * (1 - 2 / np.pi), rel=1e-3)  # of |ξ|


@pytest.mark.parametrize("heteroscedastic", [False, True])
@pytest.mark.parametrize("hidden", [(), (16,), (12, 10, 8)])
def test_elbo_and_noise_match_sampled_weights(hidden, heteroscedastic):
    net = doubtful(hidden=hidden, activation="gelu", heteroscedastic=heteroscedastic, prior=0.7, controls=1)
    x, y, u = torch.randn(3, 6, 2).double()
    mean, variance = draw(net, torch.cat([x, u[:, :1]], 1), 10_000)
    fit = torch.distributions.Normal(mean, variance.sqrt()).log_prob(y).sum((1, 2))
    normal = torch.distributions.Normal
    divergence = sum(
        torch.distributions.kl_divergence(normal(centre, log_std.exp()), normal(0, 0.7**0.5)).sum()
        for layer in net.layers
        for centre, log_std in ((layer.weight, layer.weight_log_std), (layer.bias, layer.bias_log_std))
    )
    assert abs(net.elbo(x, y, u[:, :1]) + divergence - fit.mean()) < 0.05 * fit.std()
    assert abs(net.elbo(x, y, u[:, :1], total=60) + divergence - 10 * fit.mean()) < 0.5 * fit.std()
    samples = mean + variance.sqrt() * torch.randn_like(mean)
    assert_moments(net(x[0], u[0, :1]), net.noise(x[0], u[0, :1]), samples[:, 0], 0.06)


def test_elbo_counts_the_covariance_of_an_output_and_its_noise():
    net = doubtful(1, 1, hidden=(1,), heteroscedastic=True, std=1e-4)
    with torch.no_grad():
        first, last = net.layers
        first.weight.zero_(), first.bias.fill_(10), first.bias_log_std.fill_(-0.5)
        last.weight.fill_(1), last.bias.fill_(-10)
    mean, variance = draw(net, torch.zeros(1, 1), 50_000)
    fit = torch.distributions.Normal(mean, variance.sqrt()).log_prob(torch.tensor(0.5)).mean().item()
    assert net.elbo([0.0], [0.5], total=2) - net.elbo([0.0], [0.5]) == pytest.approx(fit, rel=0.02)


def test_fitted_prior_is_the_best_one():
    """With the inverse gamma density of its variance, no fixed prior gives a higher bound."""
    net, (x, y) = doubtful(3, 4, hidden=()), (torch.randn(5, 3).double(), torch.randn(5, 4).double())
    fitted = net.elbo(x, y).item()

    def bound(prior):
        net.layers[0].prior = prior
        return net.elbo(x, y).item()

    best = minimize_scalar(lambda prior: -bound(prior) - invgamma(1, scale=10).logpdf(prior), bounds=(0.01, 100))
    assert fitted == pytest.approx(bound(best.x), abs=1e-3)


def test_linear_case_is_exact_bayesian_regression():
    """With orthogonal columns the posterior's weights are independent, so the bound is the evidence itself."""
    design = np.linalg.qr(np.column_stack([np.ones(20), np.random.randn(20, 2)]))[0][:, 1:] * 19**0.5
    y = design @ [1.0, -0.5] + 0.5 * np.random.randn(20)
    y = (y - y.mean()) / y.std(ddof=1)
    net = Network(2, 1, hidden=(), prior=0.5).double()
    net.log_variance.requires_grad_(False).fill_(np.log(0.3))
    train(net, design, y, updates=300, learning_rate=0.15)
    columns = np.column_stack([design, np.ones(20)])
    posterior = np.linalg.inv(columns.T @ columns / 0.3 + np.eye(3) / 0.5)
    far = np.array([4.0, -3.0, 1.0])
    assert net(far[:2]).item() == pytest.approx(far @ posterior @ columns.T @ y / 0.3, rel=1e-4)
    assert net.noise(far[:2]).item() == pytest.approx(far @ posterior @ far + 0.3, rel=1e-3)
    evidence = multivariate_normal(cov=0.5 * columns @ columns.T + 0.3 * np.eye(20)).logpdf(y)
    assert net.elbo(design, y) == pytest.approx(evidence, abs=1e-4)


@pytest.fixture(scope="module")
def learned():
    """Dynamics learned for x in [−1, 1], with noise of deviation 0.05."""
    torch.manual_seed(0)
    x = 2 * torch.rand(100, 1) - 1
    net = Network(1, 1, hidden=(10,), residual=True)
    train(net, x, x - 0.3 * (2 * x).sin() + 0.05 * torch.randn(100, 1), updates=300, learning_rate=0.08)
    return net


def test_filter_covariance_grows_away_from_the_data(learned, engine):
    kf = pf.KalmanFilter(pf.StateSpaceModel(learned, [[1]], Q=1e-4, R=1, x0=[0], P0=1), engine=engine)
    found = []
    for start in (0.3, 20.0):
        kf.x, kf.P = [start], 1e-3
        kf.predict()
        mean, variance = draw(learned, start + 1e-3**0.5 * torch.randn(20_000, 1, 1), 20_000)
        assert_moments(kf.x, kf.P, (mean + (variance + 1e-4).sqrt() * torch.randn_like(mean))[:, 0], 0.04)
        found.append(kf.P.item())
    assert kf.engine == engine
    assert found[0] < 0.08**2 and found[1] > 10 * found[0]
    assert learned([0.3]).item() == pytest.approx(0.3 - 0.3 * np.sin(0.6), abs=0.04)


@pytest.mark.parametrize(("activation", "hidden"), [*((name, (6,)) for name in ACTIVATIONS), ("relu", (6, 5))])
def test_native_predict_is_the_network_and_matches_sampling(activation, hidden):
    net, u = doubtful(hidden=hidden, activation=activation, controls=1, heteroscedastic=True), np.array([0.7])
    with torch.no_grad():
        net.layers[-1].bias[2:] = -6
    x, Q = np.array([1.0, -0.5]), np.array([[2e-3, 1e-3], [1e-3, 3e-3]])
    kf = pf.KalmanFilter(pf.StateSpaceModel(net, np.eye(2), Q=Q, R=1, x0=x, P0=0), engine="native")
    kf.predict(u)
    np.testing.assert_allclose(kf.x, net(x, u), atol=1e-8)
    np.testing.assert_allclose(kf.P, net.noise(x, u) + Q, atol=1e-8)
    kf.x, kf.P = x, 0.1
    kf.predict(u)
    states = torch.tensor([*x, *u]) + torch.tensor([1, 1, 0]) * 0.1**0.5 * torch.randn(20_000, 1, 3)
    mean, variance = draw(net, states, 20_000)
    assert_moments(kf.x, kf.P - Q, (mean + variance.sqrt() * torch.randn_like(mean))[:, 0], 0.1)


def test_doubt_is_counted_once_and_follows_the_model(learned):
    def variance(model):
        return pf.filter(model, [[np.nan]]).cov.item()

    own = learned.noise([5.0]).item()
    model = pf.StateSpaceModel(learned, [[1]], Q=learned.noise, R=1, x0=[5], P0=0)
    assert variance(model) == pytest.approx(own, rel=1e-3)
    model.Q = 0.5
    assert variance(model) == pytest.approx(own + 0.5, rel=1e-3)
    model.Q[0, 0] = 2.0
    assert variance(pickle.loads(pickle.dumps(model))) == pytest.approx(own + 2, rel=1e-3)
    model.f = [[1]]
    assert variance(model) == pytest.approx(2)


def test_as_a_sensor_its_doubt_is_measurement_noise_and_is_saved(learned, tmp_path):
    model = pf.StateSpaceModel([[1]], {"net": learned, "plain": [[1]]}, Q=0, R=0.01, x0=[8], P0=0)
    z = {"net": [[7.0]], "plain": [[np.nan]]}
    truth = multivariate_normal(learned([8.0]), learned.noise([8.0]) + 0.01).logpdf(7.0)
    assert pf.filter(model, z).log_likelihood == pytest.approx(truth, rel=1e-3)
    pf.save(model, tmp_path / "model.safetensors")
    assert pf.filter(pf.load(tmp_path / "model.safetensors"), z).log_likelihood == pytest.approx(truth, rel=1e-3)


def test_a_heteroscedastic_network_is_saved(tmp_path):
    net = pf.variational.Network(1, 1, hidden=(3, 2), activation="gelu", controls=1, heteroscedastic=True)
    model = pf.StateSpaceModel(net, [[1]], Q=0, R=1, x0=[0.5], P0=0)
    pf.save(model, tmp_path / "model.safetensors", u=[1.0])
    track = pf.filter(pf.load(tmp_path / "model.safetensors"), [[np.nan]], [[1.0]])
    assert track.cov.item() == pytest.approx(net.noise([0.5], [1.0]).item(), rel=1e-4)


def test_losing_the_doubt_is_never_silent(learned, recwarn):
    def run(f, noise, **options):
        pf.filter(pf.StateSpaceModel(f, [[1]], Q=noise, R=1, x0=[0], P0=1), [[0.0]], **options)

    run(lambda x: 2 * learned(x), lambda x: 4 * learned.doubt(x))
    assert not recwarn.list
    with pytest.warns(UserWarning, match="Q leaves out its doubt"):
        run(lambda x: 2 * learned(x), 0.1)
    with pytest.warns(UserWarning, match="Q leaves out its doubt"):
        run(learned, 0.1, Q=0.2)


def test_noise_stays_finite_far_from_the_data():
    assert np.isfinite(doubtful(heteroscedastic=True).noise([1e4, -1e4])).all()


def test_divergence_leaves_the_network_as_it_was():
    net = Network(1, 1, hidden=(4,))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match="diverged"):
        train(net, np.arange(9.0), np.arange(9.0), learning_rate=1e6)
    torch.testing.assert_close(net.state_dict(), before)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Network(1, 1, activation="step"), "activation must be one of"),
        (lambda: Network(1, 1, hidden=50), "hidden must list"),
        (lambda: Network(1, 1, hidden=(0,)), "each hidden width"),
        (lambda: Network(2, 1, residual=True), "as many outputs"),
        (lambda: Network(1, 1, prior=0), "prior must be"),
        (lambda: Network(2, 1)(np.ones(3)), r"x must have shape \(..., 2\)"),
        (lambda: Network(2, 1, controls=1)(np.ones(2)), "needs u"),
        (lambda: train(Network(1, 1), [1, 2], [1, np.nan]), "y must be finite"),
        (lambda: train(Network(1, 1), [1, 2], [1, 2, 3]), "same rows"),
        (lambda: train(Network(1, 1), [1, 2], [1, 2], [1, 2]), "controls="),
        (lambda: train(torch.nn.Linear(1, 1), [1, 2], [1, 2]), "variational Network"),
    ],
)
def test_bad_arguments_are_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
